"""A job on tables: its two sides, from the schema to the model that is kept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from covey.aggregate.encoding import Part
from covey.aggregate.sum import Sum
from covey.aggregate.trust import robust
from covey.core.checkpoint import Checkpoint, Line, Store
from covey.core.errors import UserError, listing
from covey.core.job import Job
from covey.core.states import NodeStates
from covey.core.task import Follower, Query, Watcher
from covey.core.wire import Arrays
from covey.data.rules import reading_of
from covey.data.schema import Schema
from covey.data.sites import Site
from covey.data.text import column_key
from covey.horizontal.boosting.lead import Boosting
from covey.horizontal.boosting.nodes import TreeNodes
from covey.horizontal.boosting.noisy import NoisyBoosting
from covey.horizontal.boosting.rows import site_rows
from covey.horizontal.exact import Exact
from covey.horizontal.private.agreement import agree_under_noise
from covey.horizontal.private.rows import encode
from covey.horizontal.private.survey import tell_of_ids
from covey.horizontal.rounds import run_rounds
from covey.horizontal.schema.lead import Agreement, Rows
from covey.horizontal.table_nodes import Prepared, TableNodes, prepare
from covey.learn import linear, metrics
from covey.learn.table_model import TableModel, model_metadata, no_rows

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class TableTask:
    job: Job
    watcher: Watcher
    earlier: TableModel | None = None  # the model to go on from
    validation: Site | None = None  # the coordinator's own rows

    def follower(
        self, names: Sequence[str], sites: Mapping[int, Site], merged: bool = False
    ) -> Follower:
        """`merged` says that only totals are used, as where masks are skipped."""
        notice = self.watcher.notice
        if self.job.private:
            tell_of_ids(sites.values(), self.job.table, notice)
        if self.job.boosts:
            return TreeNodes(self.job, names, sites, notice, merged)
        if self.job.private:
            from covey.horizontal.private.tables import PrivateTableNodes  # it needs PyTorch

            return PrivateTableNodes(self.job, len(names), sites, notice, self._module)
        return TableNodes(self.job, names, sites, self._inherited, notice, self._module)

    def lead(self, sums: Sum, store: Store, watcher: Watcher) -> None:
        """A resumed run agrees the schema again, from the same sums, unless they were noisy."""
        notes = store.checkpoint.notes
        if "preamble" in notes:
            sums.preamble = dict(notes["preamble"])
            schema, rows = Schema.model_validate(notes["schema"]), Rows(**notes["rows"])
        else:
            schema, rows = self.agree(sums)
            if "schema" in notes and store.checkpoint.round:
                # The weights belong to this one, even if a later release reads the files better.
                schema = Schema.model_validate(notes["schema"])
                sums.preamble["agreed"]["table"] = schema.model_dump(mode="json")
                sums.preamble["classes"] = list(schema.target.classes)
            notes |= {"schema": schema.model_dump(mode="json"), "rows": rows._asdict()}
            notes |= (
                {"preamble": dict(sums.preamble)}
                if self.job.private or self.job.training.topology == "gossip"
                else {}
            )
        run_rounds(self.algorithm(sums, schema, rows), sums, store, watcher)

    def agree(self, sums: Sum) -> tuple[Schema, Rows]:
        if self.job.private:
            return agree_under_noise(sums, self._inherited, self.watcher.notice)
        agreement = Agreement(sums, self.job.table, self.watcher.notice)
        schema, rows = agreement.inherit(self._inherited) if self._inherited else agreement.agree()
        sums.preamble["classes"] = list(schema.target.classes)
        sums.preamble["agreed"] = {
            "table": schema.model_dump(mode="json"),
            "proofs": sorted(agreement.proofs),
            "rows": rows.training,
            "held_out": rows.held_out > 0,
        }
        return schema, rows

    def algorithm(self, sums: Sum, schema: Schema, rows: Rows) -> Callable[[Checkpoint], Line]:
        job, classes = self.job, len(schema.target.classes)
        if job.trust.adversarial and all(f.kind != "number" for f in schema.features):
            raise UserError(
                "trust.adversarial nudges number columns, and there are none. Remove it."
            )
        if job.trust.contributions:
            sums.validation = self._validation(sums, schema)
        if job.private and job.boosts:
            return NoisyBoosting(sums, schema, rows.training).step
        if job.private:
            from covey.horizontal.private import tables

            return tables.algorithm(sums, schema, rows, self._module(schema), self.watcher)
        parts = {
            name: Part("statistic" if counts.dtype.kind == "f" else "count", counts.shape)
            for name, counts in metrics.count_scores(*no_rows(schema)).items()
        }

        def evaluate(query: Query) -> dict[str, float]:
            return metrics.scores(self._counts(sums, query, parts), schema.target.std)

        if job.boosts:
            return Boosting(sums, schema, rows, evaluate, self.watcher.notice).step
        if job.exact:
            start = np.zeros(linear.shape(schema))
            if self.earlier:
                start = self.earlier.linear_coefficients(len(start))
            penalty = float(classes > 0) if job.model.penalty is None else job.model.penalty
            return Exact(
                sums,
                start,
                rows.training,
                penalty,
                classes > 0,
                lambda weights, round: evaluate(Query("evaluate", round, arrays=weights)),
                self.watcher,
            ).step
        from covey.horizontal.averaging import tables as averaging  # it needs PyTorch

        return averaging.algorithm(sums, self._module(schema), classes, evaluate, self.watcher)

    def _counts(self, sums: Sum, query: Query, parts: Mapping[str, Part]) -> Arrays:
        """The scores choose the model and undo rounds, so a robust job guards them too."""
        if not sums.plan.guards(query):
            return sums.total(query, parts).parts
        totals = robust.sound_totals(sums, query, parts)
        kept = robust.plausible(totals, [metrics.rows_of(total.parts) for total in totals])
        if len(kept) < len(sums.plan.small) and not sums.memory.get("unscored", False):
            sums.memory["unscored"] = True
            self.watcher.notice("The scores leave out groups of sites whose loss is implausible.")
        factors = robust.damping(np.array([metrics.rows_of(total.parts) for total in kept]))
        return {n: np.tensordot(factors, [total.parts[n] for total in kept], 1) for n in parts}

    def _validation(self, sums: Sum, schema: Schema) -> Any:
        from covey.horizontal.averaging.validation import validation_for  # it needs PyTorch

        rows = None
        if self.validation:
            table = self.validation.table
            if lacking := [
                f.name
                for f in schema.features
                if not f.optional and column_key(f.name) not in table.columns
            ]:
                raise UserError(f"{table.source} lacks the columns {listing(lacking)}. Add them.")
            x, y = schema.encode(table, np.float32), schema.labels(table, np.float32)
            if not (known := y >= 0 if schema.target.classes else np.isfinite(y[:, 0])).any():
                raise UserError(f"No row of {table.source} has a label that the sites have.")
            rows = x[known], y[known]
        return validation_for(sums, self._module(schema), rows)

    def model(self, schema: Schema, weights: Arrays) -> TableModel:
        kind = self.job.kind
        if self.job.exact or self.job.boosts:
            return TableModel(
                kind, schema, safetensors.numpy.save(weights, model_metadata(kind, schema))
            )
        from covey.learn import modules, networks

        module = self._module(schema)
        initial = modules.read_weights(module)
        modules.write_weights(module, initial | weights)
        partial = len(weights) < len(initial)
        return TableModel(kind, schema, networks.save_state(module, kind, schema, partial), partial)

    def rows(self, site: Site, schema: Schema) -> Prepared:
        """As the model saw them."""
        if self.job.boosts:
            return site_rows(site, self.job, schema).prepared
        if not self.job.private:
            return prepare(site, self.job.table, schema, np.float64)
        x, y, usable = encode(site, self.job, schema)
        return Prepared.of(x, y, usable, site.held_out)

    def own_models(
        self, shared: TableModel, sites: Mapping[int, Site], states: NodeStates, ending: Any
    ) -> Iterator[TableModel]:
        """Of each site in turn. `ending` is the summary's entry on personal models."""
        from covey.horizontal.averaging.personal import OwnModels
        from covey.learn import evasion, networks

        module, movable = self._module(shared.schema), evasion.numbers_of(shared.schema)
        networks.restore(module, shared)
        for node, site in sites.items():
            rows = {node: self.rows(site, shared.schema).training}
            models = OwnModels(self.job, module, rows, movable)
            yield self.model(shared.schema, models.final(node, states, ending))

    def _module(self, schema: Schema) -> "nn.Module":
        """As training starts. Every party builds it, since frozen tensors never travel."""
        from covey.learn import networks

        module = networks.build(self.job.model, schema, self.job.training.seed)
        if self.earlier:
            networks.restore(module, self.earlier)
        return module

    @cached_property
    def _inherited(self) -> Schema | None:
        """Weights mean something only under the schema that they were trained with."""
        if not self.earlier:
            return None
        data, schema, kind = self.job.table, self.earlier.schema, self.earlier.kind
        if column_key(schema.target.name) != column_key(data.target) or kind != self.job.kind:
            raise UserError(
                f"training.start_from holds a {kind!r} model of {schema.target.name!r}. "
                "Set model.kind and data.target to match, or remove start_from."
            )
        reading = reading_of(data).model_copy(update={"match_case": schema.reading.match_case})
        return schema.model_copy(update={"reading": reading})
