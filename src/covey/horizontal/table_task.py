"""The coordinator's side of a job on tables, from the schema to the model that is kept."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.core.checkpoint import Checkpoint, Line, Store
from covey.core.errors import UserError, listing
from covey.core.job import Data, Job, Reading
from covey.core.task import Query, Watcher
from covey.core.wire import Arrays
from covey.data.column import FEWEST_ROWS
from covey.data.schema import Schema
from covey.data.text import column_key
from covey.horizontal.exact import Exact
from covey.horizontal.rounds import run_rounds
from covey.horizontal.schema.lead import Agreement, Rows
from covey.horizontal.table_nodes import count_scores
from covey.learn import metrics
from covey.learn.table_model import TableModel


@dataclass(frozen=True)
class TableTask:
    job: Job
    data: Data
    sums: Sum
    watcher: Watcher
    earlier: TableModel | None = None  # the model to go on from

    def agree(self, state: Checkpoint) -> tuple[Schema, Rows]:
        """Agrees the schema, or recalls it, and has every site prepare its rows."""
        if "schema" not in state.notes:
            agreement = Agreement(self.sums, self.data, self.watcher.notice)
            schema, rows = (
                self._inherit(self.earlier, agreement) if self.earlier else agreement.agree()
            )
            state.notes |= {"schema": schema.model_dump(mode="json"), "rows": rows._asdict()}
        self.sums.total(Query("adopt", header=state.notes["schema"]), {"sites": Part("count")})
        return Schema.model_validate(state.notes["schema"]), Rows(**state.notes["rows"])

    def train(self, store: Store) -> None:
        schema, rows = self.agree(store.checkpoint)
        run_rounds(self.algorithm(schema, rows), self.sums, store, self.watcher)

    def algorithm(self, schema: Schema, rows: Rows) -> Callable[[Checkpoint], Line]:
        classes = len(schema.target.classes)
        nothing = np.zeros(0, np.int64) if classes else np.zeros((0, 1))
        parts = {
            name: Part("statistic" if counts.dtype.kind == "f" else "count", counts.shape)
            for name, counts in count_scores(np.zeros((0, classes or 1)), nothing).items()
        }

        def evaluate(weights: Arrays, round: int) -> dict[str, float]:
            query = Query("evaluate", round, {"held_out": rows.held_out > 0}, weights)
            return metrics.scores(self.sums.total(query, parts).parts, schema.target.std)

        if self.job.exact:
            start = np.zeros((classes if classes > 2 else 1, len(schema.inputs) + 1))
            if self.earlier:
                start = self.earlier.linear_coefficients(len(start))
            penalty = self.job.model.penalty
            penalty = float(classes > 0) if penalty is None else penalty
            return Exact(
                self.sums, start, rows.training, penalty, classes > 0, evaluate, self.watcher
            ).step

        from covey.horizontal.fedavg import FedAvg  # only these jobs need PyTorch
        from covey.learn import modules, networks

        module = networks.build(self.job.model, schema, self.job.training.seed)
        if self.earlier:
            networks.restore(module, self.earlier)
        guessing_loss = None if self.job.loss else math.log(classes) if classes else 1.0
        weights = modules.read_weights(module)
        return FedAvg(self.sums, weights, evaluate, self.watcher, guessing_loss).step

    def _inherit(self, earlier: TableModel, agreement: Agreement) -> tuple[Schema, Rows]:
        """Weights mean something only under the schema that they were trained with."""
        target = earlier.schema.target
        if column_key(target.name) != column_key(self.data.target) or earlier.kind != self.job.kind:
            raise UserError(
                f"training.start_from holds a {earlier.kind!r} model of {target.name!r}. "
                "Set model.kind and data.target to match, or remove start_from."
            )
        rows = agreement.count_rows(target.classes)
        if rows.other_label >= FEWEST_ROWS and not self.data.classes:
            raise UserError(
                f"{rows.other_label:,} rows have a label that the model in training.start_from "
                f"lacks; it knows {listing(target.classes)}. Train afresh, or set data.classes "
                "to those to leave the rows out."
            )
        agreement.check_held([feature.name for feature in earlier.schema.features])
        reading = self.data.model_dump(include=set(Reading.model_fields))
        reading["match_case"] = earlier.schema.reading.match_case
        return earlier.schema.model_copy(update={"reading": Reading(**reading)}), rows
