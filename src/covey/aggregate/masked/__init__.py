"""Double masking with dropout recovery (Bonawitz et al. 2017, with its consistency check).

A node adds one mask of its own and one for each peer, which the peer subtracts. It shares the
secrets behind both among the group. For a counted node the group reveals the own mask's seed;
for any other, the key behind its pairwise masks; never both. The coordinator learns the total.

    request   reply    the node...
    masked    keys     computes its values and signs fresh public keys
    share     shares   checks everyone's keys and seals a share of its secrets to each
    mask      upload   opens its shares and sends its masked vector
    confirm   signed   checks and signs the set to be counted
    unmask    opened   checks a threshold of those signatures and gives one share a node

Unlike in the paper, a node that leaves between `keys` and `shares` restarts the attempt. Shares
open only between nodes that saw the same list of keys, so all mask with the same peers, and the
coordinator cannot show a victim fewer peers than it shows the rest.
"""

from covey.aggregate.masked import follow, lead
from covey.aggregate.way import Way

WAY = Way(
    lead=lead.lead,
    follow=follow.follow,
    upload="mask",
    round_trips=5,
    overhead=lead.overhead,
    does="masked",
    skips="the masks, which cancel, were",
)
