"""All that the rest of Covey knows of one way to hide a sum."""

from collections.abc import Callable
from dataclasses import dataclass

from covey.aggregate.attempt import Attempt
from covey.aggregate.encoding import Ring
from covey.aggregate.member import Opener
from covey.aggregate.plan import Manifest
from covey.core.job import Job
from covey.core.link import Link, Traffic


@dataclass(frozen=True, kw_only=True)
class Way:
    lead: Callable[[Link, Manifest, Attempt], Ring]
    follow: Opener
    assist: Callable[[], dict[str, Opener]] = dict  # the requests that a collaborator answers

    # For a simulation that skips the hiding, or drops nodes from it.
    upload: str  # the request that a node answers with its values
    round_trips: int  # of one attempt
    overhead: Callable[[Job, Attempt, int], Traffic] = lambda job, attempt, invited: Traffic()

    # For users.
    does: str  # ends "Sums were ..."
    skips: str = ""  # begins "... skipped"
    collaborator_gets: str = ""  # a sentence
