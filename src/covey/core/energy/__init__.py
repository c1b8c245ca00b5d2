"""The settings of energy jobs. Each task has a section of its own name."""

from collections.abc import Iterator
from typing import Any, ClassVar

from covey.core.values import Section

ENERGY_TASKS = ("forecast", "baseline", "anomalies", "dispatch")


class EnergySection(Section):
    """What a `Job` asks of its energy task."""

    # Settings of the sections on training that the task reads. Any other is refused.
    uses: ClassVar[tuple[str, ...]] = ()
    # Whether every sum waits for every home. If not, the sums named `TRAIN` may lose pairs.
    counts_everyone: ClassVar[bool] = True
    # What each home learns, for `covey check`.
    tells: ClassVar[str] = "The questions, which carry what earlier totals showed, and the result."

    def most_rounds(self, job: Any) -> int:
        """No query may have a later round, though one outside training may always have 8."""
        return 1

    def misfits(self, job: Any) -> Iterator[str]:
        """Each setting of the job that cannot go with this task, with its remedy."""
        if job.privacy.min_nodes < 3:
            yield "no total over fewer than three homes is released; remove privacy.min_nodes"
