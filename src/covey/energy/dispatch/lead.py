"""The operator's side: sum the load, then quote prices and sum the changes until they settle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum, added
from covey.core.checkpoint import Checkpoint, Line, Store
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.task import TRAIN, Query, Watcher
from covey.core.wire import Array, Arrays
from covey.energy.calendar import Grid, agree_grid
from covey.energy.dispatch.goals import goal_of
from covey.energy.dispatch.pricing import Pricing
from covey.energy.dispatch.terms import HISTORY, LOAD, READY, Day, Outcome
from covey.energy.presence import FEWEST, covered_total
from covey.horizontal.averaging.turnout import Turnout
from covey.horizontal.rounds import run_rounds

PATIENCE, PROGRESS = 5, 1e-4  # settled rounds that each add less than this share to the saving


def survey(sums: Sum) -> tuple[Day, Arrays]:
    """The day, its `load` with every device left alone, and the devices' `reach`."""
    job = sums.plan.manifest.job
    day = Day.chosen(agree_grid(sums), job.table.test_from, job.dispatch)
    if not covered_total(sums, Query(READY, 0, day.grid.header()), 1)[0].all():
        raise UserError(
            f"Fewer than {FEWEST} nodes of a group have a reading on {day.date} or in the "
            f"{HISTORY} days before. Set data.test_from to a day that the readings cover."
        )
    parts = dict.fromkeys(("load", "reach"), Part("statistic", (day.horizon.steps,)))
    found = sums.total(Query(LOAD, 0, day.grid.header()), parts).parts
    if found["reach"].max() < 1e-6:
        raise UserError("No home has a device that can move. Add one, such as [dispatch.battery].")
    return day, found


def lead(sums: Sum, store: Store, watcher: Watcher) -> None:
    state = store.checkpoint
    if "survey" not in state.arrays:
        day, state.arrays["survey"] = survey(sums)
        state.notes["grid"] = day.grid.model_dump(mode="json")
    planner = Planner(sums.plan.manifest.job, state)
    run_rounds(lambda state: planner.step(sums), sums, store, watcher)


@dataclass
class Planner:
    """All that it knows is in the checkpoint."""

    job: Job
    state: Checkpoint

    def __post_init__(self) -> None:
        arrays, settings = self.state.arrays, self.job.dispatch
        self.day = Day(Grid.model_validate(self.state.notes["grid"]), settings)
        self.before, reach = arrays["survey"]["load"], arrays["survey"]["reach"]
        self.goal = goal_of(settings, self.day.horizon, self.before, reach)
        alone = {"load": self.before, "wear": np.zeros(())}
        arrays.setdefault("held", alone)
        arrays.setdefault("best", alone)
        arrays.setdefault("pricing", Pricing.opening(self.goal, self.before, reach).saved())
        self.state.notes.setdefault("best", {"round": 0, "absent": 0})

    def step(self, sums: Sum) -> Line:
        state, goal, nodes = self.state, self.goal, len(sums.plan.manifest.names)
        pricing, held = Pricing.restored(state.arrays["pricing"]), state.arrays["held"]
        price, stride = pricing.quote(goal, held["load"]), float(pricing.stride)
        query = self._offer(nodes, price, stride)
        parts = {"change": Part("statistic", price.shape), "wear": Part("statistic")}
        total = added(sums.by_group(query, parts))
        counted, settled, saved = total.counted if total else (), False, self._saving("best")
        if total:
            Turnout(state, nodes).count(counted)
            change, wear = total.parts["change"], total.parts["wear"]
            held = {"load": held["load"] + change, "wear": np.asarray(held["wear"] + wear)}
            state.arrays["held"], settled = held, pricing.learn(price, change)
            gain, last = -float(price @ change + wear), self.job.dispatch.most_rounds(self.job)
            pricing.tune(goal, held["load"], gain, state.round, last)
            state.arrays["pricing"] = pricing.saved()
        if (saving := self._saving("held")) > saved:
            state.arrays["best"] = held
            state.notes["best"] = {"round": state.round, "absent": nodes - len(counted)}
        calm = settled and saving - saved <= PROGRESS * saved
        state.notes["calm"] = state.notes.get("calm", 0) + 1 if calm else 0
        if not self.job.training.rounds:
            state.done |= state.notes["calm"] >= PATIENCE
        if state.done:
            state.notes["ending"] = self._progress(nodes)
        peak = float(held["load"].max())
        return {"nodes": len(counted), "saving": saving, "peak_kw": peak, "rho": 1 / stride}

    @property
    def outcome(self) -> Outcome:
        return Outcome(grid=self.day.grid, last=self.state.round, **self.state.notes["ending"])

    @property
    def figures(self) -> dict[str, float]:
        best = self.state.arrays["best"]
        return {
            "peak_before_kw": float(self.before.max()),
            "peak_kw": float(best["load"].max()),
            **self.goal.figures(self.before, best["load"]),
            "wear": float(best["wear"]),
            "saving": self._saving("best"),
        }

    @property
    def table(self) -> pl.DataFrame:
        after = self.state.arrays["best"]["load"]
        columns = {"before_kw": self.before, "after_kw": after, **self.goal.columns(after)}
        return pl.DataFrame({"timestamp": self.day.timestamps, **columns}).fill_nan(None)

    def _saving(self, plan: str) -> float:
        totals = self.state.arrays[plan]
        return self.goal.cost(self.before) - self.goal.cost(totals["load"]) - float(totals["wear"])

    def _offer(self, nodes: int, price: Array, stride: float) -> Query:
        state, progress = self.state, self._progress(nodes)
        bases = sorted({state.round - 1, *progress["lost"].values()} - {0})
        earlier = {str(round): state.notes["offers"][str(round)] for round in bases}
        header = self.day.grid.header() | progress | {"stride": stride, "earlier": earlier}
        query = Query(TRAIN, state.round, header, {"price": price})
        state.notes["offers"] = earlier | {str(state.round): query.digest.hex()}
        return query

    def _progress(self, nodes: int) -> dict[str, Any]:
        standing = Turnout(self.state, nodes).ask(range(nodes))
        return standing | {"kept": self.state.notes["best"]["round"]}
