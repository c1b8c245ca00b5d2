"""A site's own limits. A job can ask for more protection than these, never for less."""

import json
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, ValidationError

from covey.core.errors import UserError, suggest
from covey.core.job import BUILT_IN_MODELS, Count, Job, Section
from covey.core.toml import read_toml

TEMPLATE = """\
# What this site agrees to. It is read again before every request.
format = 1
{data}
tasks = ["horizontal"]
models = ["linear", "mlp"]  # add "package.module:factory" to let a job run that installed code
aggregations = ["masked"]   # add "plain" to let the coordinator see this site's own updates
min_nodes = 3               # the fewest sites in a sum; with 2, each can work out the other's
pairs = true                # false lets changing cohorts isolate this site
max_message_mb = 4096
"""


class Policy(Section):
    format: Annotated[int, Field(le=1)] = 1
    data: str | None = None
    tasks: tuple[str, ...] = ("horizontal",)
    models: tuple[str, ...] = BUILT_IN_MODELS
    aggregations: tuple[str, ...] = ("masked",)
    min_nodes: Annotated[int, Field(ge=2)] = 3
    pairs: bool = True
    max_message_mb: Count = 4096

    @classmethod
    def consenting_to(cls, job: Job) -> Self:
        """Whoever simulates holds every site's data, so the job speaks for the sites."""
        limits = job.privacy.model_dump(include={"min_nodes", "pairs"})
        return cls(models=(job.kind,), aggregations=(job.privacy.aggregation,), **limits)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_toml(path))
        except ValidationError as error:
            fault = error.errors()[0]
            key = str(fault["loc"][0])
            hint = "" if key in cls.model_fields else suggest(key, cls.model_fields)
            raise UserError(
                f"{path}: {key} = {fault['input']!r} is not allowed. {fault['msg']}.{hint}",
                public="its policy file has a fault",
            ) from None

    def check(self, site: str, job: Job) -> None:
        """A `module` is code that the site's own program passed in, so it needs no consent."""
        privacy = job.privacy
        refusals = [
            (job.task not in self.tasks, f"task = {job.task!r}", "add it to tasks"),
            (
                job.kind not in (*self.models, "module"),
                f"model.kind = {job.kind!r}",
                "add it to models",
            ),
            (
                privacy.aggregation not in self.aggregations,
                f"privacy.aggregation = {privacy.aggregation!r}",
                "add it to aggregations",
            ),
            (
                privacy.min_nodes < self.min_nodes,
                f"privacy.min_nodes = {privacy.min_nodes}",
                f"set min_nodes = {privacy.min_nodes}",
            ),
            (self.pairs and not privacy.pairs, "privacy.pairs = false", "set pairs = false"),
        ]
        for refused, setting, remedy in refusals:
            if refused:
                raise UserError(
                    f"The policy of site {site!r} does not allow {setting}. To consent, {remedy} "
                    "in the site's policy.toml; otherwise the job must change.",
                    public=f"its policy does not allow {setting}",
                )


def default_policy(data: Path | None) -> str:
    line = f"data = {json.dumps(str(data), ensure_ascii=False)}" if data else '# data = "table.csv"'
    return TEMPLATE.format(data=line)
