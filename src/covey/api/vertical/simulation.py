"""Every party of a vertical job on this machine."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from covey.api.run import Run, recording
from covey.api.vertical.leading import (
    Leader,
    check_for_training,
    common_ids,
    file_hash,
    hosts_of,
    new_model_id,
    protection,
)
from covey.api.vertical.parts import load_new_rows, load_parts, part_path, party_files, with_modules
from covey.api.vertical.stage import Stage
from covey.core.errors import UserError, listing, suggest
from covey.core.files import write_atomically
from covey.core.job import Job
from covey.core.task import Watcher
from covey.core.tracking import Tracked
from covey.learn.table_model import TableModel
from covey.vertical import joint, programs
from covey.vertical.holding import Holding, load_holding
from covey.vertical.joint import Trained
from covey.vertical.labels import Labelling
from covey.vertical.part import Part
from covey.vertical.rows import Rows
from covey.vertical.seat import Cast, Seat

COLLABORATOR = "collaborator"


class CheckedParties(NamedTuple):
    job: Job
    cast: Cast
    rows: dict[str, Rows]  # by party
    labels: Labelling
    protection: dict[str, Any]


class VerticalJob:
    def __init__(self, job: Job, folder: Path, watcher: Watcher, only_ids: bool = False) -> None:
        self._job, self._watcher = job, watcher
        self._files = party_files(job, folder)
        if not only_ids:
            check_for_training(job, watcher)
        self._holdings = {
            party: load_holding(job, party, path, watcher.notice, only_ids)
            for party, path in Tracked(watcher, "reading the files", self._files.items())
        }
        holder = self._find_holder(only_ids)
        hosts = hosts_of(job, holder)
        self._stage = Stage(job, Cast(holder=holder, hosts=hosts), self._holdings, watcher)
        if not only_ids:
            self._check_names()

    def align(self) -> pl.DataFrame:
        async def program(seat: Seat, own: Holding) -> pl.DataFrame:
            return await common_ids(seat if seat.leads else replace(seat, watcher=Watcher()), own)

        common = self._stage.play(program)[self._stage.cast.holder]
        self._stage.explain(len(common))
        return common

    def check(self) -> CheckedParties:
        leader = self._leader()
        labels = leader.labels()

        async def program(seat: Seat, own: Holding) -> Rows:
            rows = await programs.prepare(seat, own, labels if seat.leads else None)
            if seat.job.aggregation == "split":
                from covey.vertical.split.piece import Piece  # other models need no PyTorch

                await Piece.build(seat, len(rows.inputs.inputs), labels.truth.outputs)
            return rows

        rows = self._stage.play(program)
        self._stage.explain(len(rows[leader.cast.holder].table))
        return CheckedParties(self._job, leader.cast, rows, labels, protection(labels))

    def simulate(self, out: Path | None) -> Run:
        job, leader, models = self._job, self._leader(), dict[str, bytes | None]()
        holder, learner = leader.cast.holder, leader.cast.hosts[0]

        def train() -> tuple[Trained, Labelling]:
            record.claim()
            labels, model = leader.labels(out), new_model_id()
            results = self._stage.play(
                lambda seat, own: programs.train(seat, own, labels if seat.leads else None, model),
                leader.cast.collaborator,
                record,
                out,
            )
            self._stage.explain(results[holder].facts["aligned_rows"])
            models.update({party: trained.model for party, trained in results.items()})
            if job.task == "transfer":  # the run's model is the one that predicts alone
                return Trained(models[learner], results[holder].facts), labels
            for host in leader.cast.hosts if out else ():
                write_atomically(part_path(out or Path(), holder, host), models[host] or b"")
            return results[holder], labels

        def open_model() -> Any:
            if job.task == "transfer":
                from covey.learn.networks import rebuild

                return rebuild(
                    TableModel.load(out) if out else TableModel.parse(models[learner] or b"")
                )
            return (
                load_parts(out)
                if out
                else {p: Part.parse(saved or b"", p) for p, saved in models.items()}
            )

        def hash_inputs() -> dict[str, str]:
            return {party: file_hash(path) for party, path in self._files.items()}

        with recording(job, out, hash_inputs, True, self._watcher) as record:
            return Run(leader.conclude(record, train), record.history, None, open_model)

    def _leader(self) -> Leader:
        cast, name = self._stage.cast, COLLABORATOR
        while name in self._job.parties:
            name += "_"
        cast = cast.model_copy(
            update={"collaborator": name if programs.needs_collaborator(self._job) else None}
        )
        return Leader(self._job, cast, self._holdings[cast.holder], self._watcher)

    def _find_holder(self, only_ids: bool) -> str:
        target = self._job.table.target
        found = [
            p for p, own in self._holdings.items() if own.target or (only_ids and own.has(target))
        ]
        if only_ids or len(found) == 1:
            return (found or list(self._holdings))[0]
        if found:
            raise UserError(
                f"{listing(found)} each have a column {target!r}, and only the label holder may. "
                f'Put "{found[-1]}.{target}" in data.ignore, or remove the column.'
            )
        raise UserError(
            f"No party's file has the column {target!r} (data.target).{self._hint(target)}"
        )

    def _check_names(self) -> None:
        """A name is a fault if every party that it could be meant for lacks it."""
        named = [entry for own in self._holdings.values() for entry in own.named(self._job)]
        for setting, name, _ in named:
            if (setting, name, True) not in named:
                raise UserError(
                    f"data.{setting} names {name!r}, which no party has.{self._hint(name)}"
                )

    def _hint(self, name: str) -> str:
        names = [column for own in self._holdings.values() for column in own.column_names]
        return suggest(name, names) or f" The columns are {listing(names, 20)}."


def predict_here(
    run: Path,
    files: Mapping[str, Path],
    modules: Mapping[str, Any],
    reading: Mapping[str, Any],
    watcher: Watcher,
) -> pl.DataFrame:
    parts = load_parts(run)
    own = next(iter(parts.values()))
    if set(files) != set(parts):
        wanted = " ".join(f"{party}=FILE" for party in parts)
        raise UserError(f"This model needs one file from each of its parties: {wanted}")
    holdings = {
        p: load_new_rows(part, files[p], watcher.notice, reading) for p, part in parts.items()
    }
    stage = Stage(with_modules(own.job, modules), own.about.cast, holdings, watcher)
    predictions = stage.play(lambda seat, holding: joint.predict(seat, holding, parts[seat.name]))[
        own.about.party
    ]
    assert predictions is not None
    stage.explain(len(predictions))
    return predictions
