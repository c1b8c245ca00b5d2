"""The `[anomalies]` section."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from covey.core.energy import EnergySection


class Anomalies(EnergySection):
    false_alarms: Annotated[float, Field(ge=0.001, le=0.1, strict=True)] = 0.018  # of meter-days
    alerts: bool = False

    def misfits(self, job: Any) -> Iterator[str]:
        if job.private:
            yield (
                'task = "anomalies" takes no privacy.epsilon: one home can have hundreds of '
                "flagged days, and noise that hid them would drown the counts and the rare scores "
                "that set the thresholds; remove it"
            )
        yield from super().misfits(job)
