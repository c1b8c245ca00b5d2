"""A site's own limits. A job can ask for more protection than these, never for less."""

from dataclasses import dataclass
from typing import Self

from covey.core.errors import UserError
from covey.core.job import Privacy


@dataclass(frozen=True)
class Policy:
    aggregations: tuple[str, ...] = ("masked",)
    min_nodes: int = 3
    pairs: bool = True

    @classmethod
    def consenting_to(cls, privacy: Privacy) -> Self:
        """Whoever simulates holds every site's data, so the job speaks for the sites."""
        return cls((privacy.aggregation,), privacy.min_nodes, privacy.pairs)

    def check(self, site: str, privacy: Privacy) -> None:
        refusals = {
            f"aggregation = {privacy.aggregation!r}": privacy.aggregation not in self.aggregations,
            f"min_nodes = {privacy.min_nodes}": privacy.min_nodes < self.min_nodes,
            "pairs = false": self.pairs and not privacy.pairs,
        }
        for setting, refused in refusals.items():
            if refused:
                raise UserError(
                    f"The policy of site {site!r} does not allow privacy.{setting}. "
                    "Change the job, or have the site consent in its policy."
                )
