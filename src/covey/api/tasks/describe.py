"""A description of the sites' tables, simulated or deployed."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from covey.aggregate.sum import Sum
from covey.api.parts import FilePart, file_digest, read_result
from covey.api.run import Run
from covey.api.sides import Lead, Simulation, commit_only_round
from covey.api.tables import files_of, hash_files, summing_sites
from covey.api.tasks import Task
from covey.core.errors import UserError, listing
from covey.core.job import Job
from covey.core.task import Block, Follower, Watcher
from covey.core.tracking import Tracked
from covey.data.sites import Site
from covey.horizontal.private.lead import guarantee
from covey.horizontal.statistics.description import Description
from covey.horizontal.statistics.lead import Describer
from covey.horizontal.statistics.nodes import DescribingNodes
from covey.horizontal.statistics.noisy_lead import NoisyDescriber
from covey.horizontal.statistics.sites import load_whole_site, load_whole_sites
from covey.privacy.spending import Spending
from covey.report import description as words
from covey.report.disclosure import in_words
from covey.runtime.deployment.enlistment import NO_ROWS
from covey.runtime.run_folder import Record

DESCRIPTION = "description.json"


def check(job: Job, folder: Path, watcher: Watcher) -> list[str]:
    with _Simulation(job, folder, watcher).summing(Record()) as sums:
        found = _describe(sums, watcher)
        return [
            f"Sites: {listing(sums.plan.manifest.names)}",
            f"Columns to describe: {listing(list(found.columns), 20)}",
            f"Aggregation: {job.aggregation}",
            *in_words(sums.plan, words.totals(job)),
        ]


def report(summary: Mapping[str, Any], folder: Path) -> Iterator[str]:
    found = Description.model_validate_json((folder / DESCRIPTION).read_bytes())
    yield from words.lines(found, summary)
    yield f"\nThe figures are in {folder / DESCRIPTION}"


def as_json(found: Description) -> bytes:
    return found.model_dump_json(indent=2).encode() + b"\n"


class _Lead(Lead):
    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        notes = {"description": _describe(sums, watcher).model_dump(mode="json")}
        if self.job.private:
            notes["protection"] = guarantee(sums.plan, Spending.read(self.job, 1, sums.preamble), 1)
        commit_only_round(record, **notes)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        found = Description.model_validate(record.checkpoint.notes["description"])
        record.write(DESCRIPTION, saved := as_json(found))
        return self.conclude(record, sites, found), saved


class _Part(FilePart[Site]):
    def load(self) -> tuple[Site, str]:
        site = load_whole_site(self.job, self.name, self.path, self.watcher.notice)
        if not len(site.table) and not self.job.private:
            raise UserError(f"{self.path} has no row to describe.", NO_ROWS)
        return site, file_digest(self.path)

    def follower(self, names: Sequence[str], node: int) -> Follower:
        return DescribingNodes(self.job, len(names), {node: self.held}, self.watcher.notice)

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        read_result(Description, model)
        self.keep(folder, summary, {DESCRIPTION: model})


class _Simulation(Simulation):
    def __init__(self, job: Job, folder: Path, watcher: Watcher) -> None:
        self._files = files_of(job, folder, watcher)
        files = Tracked(watcher, "reading the files", self._files)
        sites = self._sites = load_whole_sites(job, files, watcher.notice)
        nodes = DescribingNodes(job, len(sites), dict(enumerate(sites)), watcher.notice)
        super().__init__(_Lead(job, folder, watcher), [site.name for site in sites], nodes)

    def hash_inputs(self) -> dict[str, str]:
        return hash_files(self._files, self._sites)

    def summing(self, record: Record, full_protocol: bool = False) -> AbstractContextManager[Sum]:
        """It names the site and the column, where sites' tables disagree."""
        job, sites = self.job, self._sites
        return summing_sites(job, sites, self._nodes, record, full_protocol, self.watcher)


def _describe(sums: Sum, watcher: Watcher) -> Description:
    job = sums.plan.manifest.job
    describer = NoisyDescriber if job.private else Describer
    return describer(sums, job.table, watcher.notice).describe()


TASK = Task(_Lead, _Part, _Simulation, check, words.totals, report)
