"""The one table of protections and algorithms that do not compose, each with its reason."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from covey.core.composition.protections import COMPRESSION, PRIVACY
from covey.core.composition.topologies import TOPOLOGIES
from covey.core.composition.training import ALGORITHMS, TREES
from covey.core.composition.trust import TRUST

if TYPE_CHECKING:
    from covey.core.job import Job

# The user hears of the first that applies.
CLASHES = (*PRIVACY, *COMPRESSION, *ALGORITHMS, *TOPOLOGIES, *TREES, *TRUST)


def clashes(job: "Job") -> Iterator[str]:
    for applies, what, why, remedy in CLASHES:
        if applies(job):
            yield f"{what} cannot work: {why}. To go on, {remedy}"
