"""`aggregation = "plain"`: the same encoding with nothing hidden. The coordinator sees it all.

Under top-k, an upload lists the places and values of its words that are not zero.
"""

import numpy as np

from covey.aggregate import sparse
from covey.aggregate.attempt import Attempt
from covey.aggregate.encoding import Ring
from covey.aggregate.member import Member, Turn
from covey.aggregate.plan import Manifest
from covey.aggregate.way import Way
from covey.core.errors import require
from covey.core.job import Job
from covey.core.link import Exchange, Link, Traffic
from covey.core.wire import Message

PLACE_BYTES = 4


def lead(link: Link, manifest: Manifest, attempt: Attempt) -> Ring:
    requests = dict.fromkeys(attempt.present, attempt.opening("plain"))
    if _is_sparse(manifest.job, attempt):
        total = attempt.encoding.zeros()
        most = 2 * total.message().size() + 1024
        for ring in attempt.uploads(link, requests, most, lambda _, up: _filled(attempt, up)):
            total += ring
    else:
        total = attempt.add_uploads(link, requests)
    attempt.counted = attempt.countable()
    return total


def follow(member: Member, opening: Message) -> Exchange:
    upload = (turn := Turn(member, opening)).encode().message()
    for name, words in list(upload.arrays.items()) if turn.sparse else ():
        places = np.flatnonzero(words).astype("<u4")
        upload.arrays.update({name: words[places], f"{name} places": places})
    yield upload


def overhead(job: Job, attempt: Attempt, invited: int) -> Traffic:
    """Over whole uploads, so it is negative under top-k."""
    extra, encoding = 0, attempt.encoding
    for name, part in encoding.parts.items() if _is_sparse(job, attempt) else ():
        if word := encoding.scales[name].bits // 8:
            size = int(np.prod(part.shape))
            kept = sparse.kept_of(size, job.compression) or size
            extra += kept * (word + PLACE_BYTES) - size * word
    return Traffic(up=len(attempt.present) * extra)


def _is_sparse(job: Job, attempt: Attempt) -> bool:
    return attempt.query.sampled and job.compression.support == "top"


def _filled(attempt: Attempt, upload: Message) -> Ring:
    ring = attempt.encoding.zeros()
    for name, words in ring.message().arrays.items():
        places = upload.array(f"{name} places", "<u4", -1)
        require(np.all(places < len(words)), "a place is outside the upload")
        words[places] = upload.array(name, words.dtype.str, len(places))
    return ring


WAY = Way(
    lead=lead,
    follow=follow,
    upload="plain",
    round_trips=1,
    overhead=overhead,
    does="plain: the coordinator would see each site's update",
)
