"""A finished run, and the steps around training that every kind of job shares."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from covey.api.page import course_of, write_page
from covey.core.attackers import attackers_among
from covey.core.checkpoint import Line
from covey.core.errors import DivergedError, UserError, listing, suggest
from covey.core.job import Job
from covey.core.logbook import Phase
from covey.core.task import Watcher
from covey.data.schema import Schema
from covey.horizontal.averaging.lead import ending_of
from covey.horizontal.rounds import LINE
from covey.learn.table_model import MODEL_FILE
from covey.report.listeners import Relay
from covey.runtime.run_folder import CHECKPOINT, FORMAT, Record, open_run

SUMMARY = "summary.json"
ONE_ROUND = ("describe", "anomalies", "baseline")
SCORES = ("loss", "accuracy", "auc", "f1", "rmse", "mae", "r2")


@dataclass(frozen=True)
class Run:
    summary: dict[str, Any]
    history: list[Line] = field(repr=False)
    schema: Schema | None = field(repr=False)  # of a job on tables
    _build_model: Callable[[], Any] = field(repr=False)
    _build_own: Callable[[str], Any] | None = field(default=None, repr=False)

    def personal(self, site: str | int) -> Any:
        """A simulated site's own module."""
        if not self._build_own:
            raise UserError("Only a simulation with personal.method has the sites' own models.")
        return self._build_own(str(site))

    @cached_property
    def model(self) -> Any:
        """The trained module, whose inputs are `schema.inputs`; or each vertical party's part.

        Trees are no module: they are an object with `predict(file)`.
        """
        return self._build_model()

    @property
    def metrics(self) -> dict[str, float]:
        """The scores of the model that was kept."""
        return dict(self.summary["metrics"])


@contextmanager
def recording(
    job: Job,
    out: Path | None,
    inputs: Callable[[], dict[str, str]],
    full_protocol: bool,
    watcher: Watcher,
) -> Iterator[Record]:
    """`inputs` hashes what the job reads, so that changed data never resumes an old run."""
    first: Phase = "measuring" if job.task in ONE_ROUND else "agreeing"
    if out is None:
        with _watched(Record(), first, full_protocol, watcher) as record:
            yield record
        return
    with open_run(out, {"settings": job.settings(), "inputs": inputs()}) as folder:
        resumed = folder.checkpoint.round
        if folder.checkpoint.done:
            watcher.notice(f"The run in {out} has already finished.")
        elif resumed:
            watcher.notice(f"Resuming the run in {out} after round {resumed}.")
        if isinstance(watcher, Relay):
            watcher.course = partial(course_of, job, folder)
        try:
            with _watched(folder, first, full_protocol, watcher):
                yield folder
        except BaseException as error:
            if isinstance(error, DivergedError) and not resumed:
                folder.discard()  # it could never finish, and the corrected job needs the folder
            elif folder.history and (out / CHECKPOINT).exists():
                with suppress(Exception):  # a full disk, say, must not hide the first error
                    write_page(job, folder, error)
            raise
        if (out / SUMMARY).exists():
            write_page(job, folder)


@contextmanager
def _watched(
    record: Record, first: Phase, full_protocol: bool, watcher: Watcher
) -> Iterator[Record]:
    try:
        with record.logging(first):
            yield _noting_protocol(record, full_protocol)
    finally:
        watcher.rest()


def _noting_protocol(record: Record, full_protocol: bool) -> Record:
    """A run counts as the full protocol only if all of its rounds were."""
    if not record.checkpoint.done:
        notes = record.checkpoint.notes
        notes["full_protocol"] = notes.get("full_protocol", True) and full_protocol
    return record


def finish(job: Job, record: Record, sites: int, model: bytes | None) -> dict[str, Any]:
    """Writes the model and then the summary, whose presence marks the run as complete."""
    notes = record.checkpoint.notes
    scores = [n for n in notes["kept"] if n not in LINE] if job.kind == "client" else SCORES
    summary = {
        "format": FORMAT,
        "task": job.task,
        "rounds": record.checkpoint.round,
        "kept_round": notes["kept"]["round"],
        "sites": sites,
        **({"rows": notes["rows"]} if "rows" in notes else {}),
        "seconds": notes["seconds"],
        "bytes_up": notes["traffic"]["up"],
        "bytes_down": notes["traffic"]["down"],
        "metrics": {name: notes["kept"][name] for name in scores if name in notes["kept"]},
        "privacy": {
            "aggregation": job.aggregation,
            "full_protocol": notes["full_protocol"],
            "epsilon": None,
            "delta": None,
            "unit": None,
            **({"preset": job.preset} if job.preset else {}),
            **notes.get("protection", {}),
        },
        **notes.get("facts", {}),
    }
    summary |= {
        name: notes[name]
        for name in ("phases", "clock", "root_bytes", "contributions", "refused")
        if name in notes
    }
    if "wrecks" in notes:
        summary["rolled_back"] = notes["wrecks"]
    if job.simulation.attackers:
        summary["attackers"] = sorted(attackers_among(job, sites))
    if job.personal.method:
        summary["personal"] = ending_of(notes) | {"metrics": notes.get("personal", {})}
    if model:
        record.write(MODEL_FILE, model)
    record.write(SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")
    return summary


def place_of(site: str, names: Sequence[str]) -> int:
    if site not in names:
        raise UserError(f"There is no site {site!r} among {listing(names)}.{suggest(site, names)}")
    return names.index(site)
