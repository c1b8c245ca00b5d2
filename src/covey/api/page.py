"""Gathers what a run's page shows. Only the coordinator's own record goes into it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.aggregate.plan import Manifest, Plan, needs_collaborator
from covey.aggregate.topologies.tree import even_tree
from covey.core.checkpoint import Checkpoint
from covey.core.errors import DivergedError, StoppedError
from covey.core.files import write_atomically
from covey.core.job import Job
from covey.data.schema import Schema
from covey.report.course import Course, State
from covey.runtime.run_folder import Record, RunFolder
from covey.runtime.simulator import COLLABORATOR
from covey.trust.ledger.book import HISTORY, SUMMARY

PAGE = "report.html"


def write_page(job: Job, folder: RunFolder, error: BaseException | None = None) -> None:
    from covey.report.run_page import run_page  # only a run with a folder draws charts

    if folder.vouches_for(PAGE):
        return
    course = course_of(job, folder)
    if error and not course.summary:
        state: State = (
            "stopped" if isinstance(error, KeyboardInterrupt | StoppedError) else "failed"
        )
        # Any other error may quote a simulated site's data.
        reason = str(error) if isinstance(error, StoppedError | DivergedError) else ""
        course = replace(course, state=state, reason=reason)
    folder.write(PAGE, run_page(course).encode())


def course_of(job: Job, folder: RunFolder) -> Course:
    """As the run now stands. The live page calls it from a thread of its own."""
    state, logbook, stored = folder.checkpoint, folder.logbook, folder.path / SUMMARY
    summary = json.loads(stored.read_bytes()) if stored.exists() else {}
    seen = state.notes if summary or not logbook else logbook.notes()
    sites, disclosure = (_of_parties if job.vertical else _of_sums)(job, folder, summary)
    course = Course(
        job,
        folder.path,
        "running",
        bool(folder.scribe and folder.scribe.manifest),
        list(folder.history),
        sites,
        disclosure,
        seen.get("phases", {}),
        seen.get("dropouts", {}),
    )
    return _finished(course, summary, state) if summary else course


def write_peer_page(plan: Plan, record: Record, summary: dict[str, Any], folder: Path) -> None:
    """In gossip no one leads throughout, so no one knows each phase's cost or every dropout."""
    from covey.report.run_page import run_page

    history = list(map(json.loads, (folder / HISTORY).read_bytes().splitlines()))
    course = Course(plan.manifest.job, folder, "finished", True, history, *_of_plan(plan), {}, {})
    page = run_page(_finished(course, summary, record.checkpoint))
    write_atomically(folder / PAGE, page.encode())


def _finished(course: Course, summary: dict[str, Any], state: Checkpoint) -> Course:
    return replace(
        course,
        state="finished",
        summary=summary,
        schema=Schema.model_validate(state.notes["schema"]) if "schema" in state.notes else None,
        weights=state.arrays.get("kept", {}),
        commonest=state.notes.get("commonest"),
    )


Known = tuple[int, dict[str, list[str]]]  # the number of sites, and who learns what


def _of_sums(job: Job, folder: RunFolder, summary: dict[str, Any]) -> Known:
    if plan := folder.logbook and folder.logbook.plan:
        return _of_plan(plan)
    return _of_plan(_plan_like(job, summary["sites"])) if summary else (0, {})


def _of_plan(plan: Plan) -> Known:
    from covey.api.tasks import task_named  # tasks import this module
    from covey.report.disclosure import who_learns_what

    job = plan.manifest.job
    task = task_named(job.task)
    return len(plan.manifest.names), who_learns_what(plan, task.totals(job) if task else None)


def _plan_like(job: Job, sites: int) -> Plan:
    """For a simulation that had finished already, and so made no sum."""
    tree = even_tree(job, sites) if job.training.topology == "tree" else ()
    helper, names = COLLABORATOR if needs_collaborator(job) else None, map(str, range(sites))
    return Plan(Manifest(job, tuple(names), b"", collaborator=helper, branches=tree))


def _of_parties(job: Job, folder: RunFolder, summary: dict[str, Any]) -> Known:
    from covey.report.parties import what_parties_learn
    from covey.vertical.programs import needs_collaborator
    from covey.vertical.seat import Cast

    met = folder.logbook.parties if folder.logbook else ()
    if not (holder := summary.get("label_holder") or next(iter(met), None)):
        return len(job.parties), {}
    manifest = folder.scribe and folder.scribe.manifest
    others = (name for name in (manifest.names if manifest else met) if name not in job.parties)
    cast = Cast(
        holder=holder,
        hosts=tuple(sorted(set(job.parties) - {holder})),
        collaborator=next(others, "collaborator") if needs_collaborator(job) else None,
    )
    return len(job.parties), what_parties_learn(job, cast, "train", summary.get("privacy"))
