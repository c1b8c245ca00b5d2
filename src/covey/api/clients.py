"""A job whose nodes bring their own loop, over lists of NumPy arrays."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from pydantic import Field, RootModel

from covey.aggregate.sum import Sum
from covey.api.nodes import average
from covey.api.parts import Joined, keep
from covey.api.run import Run, finish
from covey.core.errors import ProtocolError, UserError
from covey.core.job import Job
from covey.core.task import Block, Follower, Watcher
from covey.core.weighting import public_weights
from covey.core.wire import Array, Arrays, Message, decode, parsed
from covey.data.fleet import Fleet
from covey.horizontal.averaging.nodes import AveragingNodes
from covey.horizontal.averaging.terms import Terms
from covey.horizontal.client_scores import ClientScores, ScoredClients
from covey.horizontal.private.clipped import ClippedNodes
from covey.horizontal.rounds import LINE, Evaluate
from covey.learn.clients import (
    Clients,
    as_parameters,
    first_parameters,
    is_client,
    is_float,
    widened,
)
from covey.learn.table_model import model_metadata, read_saved
from covey.runtime.deployment.attendant import Summing
from covey.runtime.run_folder import Record

TypeName = Annotated[str, Field(pattern=r"^(bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16)$")]


class _Layout(RootModel[list[tuple[list[Annotated[int, Field(ge=0)]], TypeName]]]):
    """Each array's shape and type."""


class ClientTask:
    def __init__(self, job: Job, test: Any, start: Any) -> None:
        if test is not None and not callable(test):
            raise UserError(
                "A job with no model takes clients, and `test` is a function of their parameters. "
                "For tensors, give the job a torch.nn.Module."
            )
        if test is not None and not _takes_one_argument(test):
            raise UserError(
                "`test` is called with the parameters alone. "
                "For Flower's evaluate_fn, pass lambda parameters: evaluate_fn(0, parameters, {})."
            )
        # Clients often share one global model, so they take turns unless the job says otherwise.
        simulation = job.simulation.model_copy(update={"workers": job.simulation.workers or 1})
        self.job, self._test = job.model_copy(update={"simulation": simulation}), test
        self._terms: Terms | None = None
        if start is not None:
            self._begin(first_parameters(start))

    @property
    def terms(self) -> Terms:
        if not self._terms:
            raise UserError(
                "The job has neither `data` nor a model. For clients that bring their own loop, "
                "pass their first parameters as `start`."
            )
        return self._terms

    def admit(self, nodes: Sequence[Any], watcher: Watcher) -> dict[str, Any]:
        if not nodes or not all(map(is_client, nodes)):
            raise UserError(
                "A job without `data` needs a torch.nn.Module as its model, or nodes that all have "
                "get_parameters, fit and evaluate."
            )
        if not self._terms:
            self._begin(first_parameters(nodes[0]))
        return {str(node): client for node, client in enumerate(nodes)}

    def fleet(self, nodes: Fleet) -> Fleet:
        raise UserError(
            "A Fleet loads rows for a torch.nn.Module. Clients can load their own in `fit`."
        )

    def adopt(
        self, layout: Iterable[tuple[Sequence[int], Any]], start: Arrays | None = None
    ) -> None:
        """A site is told only the shapes and types; the values come with each round."""
        empty = [np.zeros(shape, dtype) for shape, dtype in layout]
        self.dtypes = [array.dtype for array in empty]
        floats = tuple(str(place) for place, array in enumerate(empty) if is_float(array))
        self._terms = Terms(self.job, start or _named(empty), floats)

    def follower(self, names: Sequence[str], nodes: Mapping[int, Any]) -> Follower:
        clients = Clients(self.job, nodes, self.dtypes)
        if self.job.private:
            return ClippedNodes(self.terms, clients)
        training = AveragingNodes(self.terms, clients, public_weights(self.job.training, names))
        return ScoredClients(self.terms, clients, training, len(names))

    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        """Under noise, clients' own scores stay with them."""
        source = self._tested if self._test else ClientScores(sums, self.terms, watcher)

        def scores(weights: Arrays, round: int) -> dict[str, float]:
            found = source(weights, round)
            return {f"client_{n}" if n in LINE else n: value for n, value in found.items()}

        evaluate: Evaluate | None = scores if self._test or not self.job.private else None
        average(sums, self.terms, evaluate, record, watcher)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        kept = {
            name: np.asarray(a, order="C") for name, a in record.checkpoint.arrays["kept"].items()
        }
        saved = safetensors.numpy.save(kept, model_metadata(self.job.kind, None))
        summary = finish(self.job, record, sites, saved)
        return Run(summary, record.history, None, lambda: as_parameters(kept, self.dtypes)), saved

    def first(self) -> Arrays:
        return self.terms.start

    def begin_with(self, weights: Arrays) -> None:
        self._terms = replace(self.terms, start=weights)

    def own_model(self, node: int, own: Any, record: Record) -> Any:
        return own

    def describe(self, known: str | None) -> bytes:
        shapes = (array.shape for array in self.terms.start.values())
        layout = [[shape, dtype.name] for shape, dtype in zip(shapes, self.dtypes, strict=True)]
        return Message("layout", {"arrays": layout}).encode()

    def hash_inputs(self, nodes: Iterable[Any] | None = None) -> dict[str, str]:
        """Not the first values: clients often draw those afresh each time that they are built."""
        hashes = {"arrays": hashlib.sha256(self.describe(None)).hexdigest()}
        return hashes if nodes is None else hashes | {"nodes": str(len(list(nodes)))}

    def _begin(self, arrays: list[Array]) -> None:
        start = _named(arrays)
        if path := self.job.training.start_from:
            saved = safetensors.numpy.load(read_saved(Path(path)))
            if {n: a.shape for n, a in saved.items()} != {n: a.shape for n, a in start.items()}:
                raise UserError("training.start_from holds other arrays than the clients have.")
            start = {name: saved[name] for name in start}
        self.adopt([(array.shape, array.dtype) for array in arrays], start)

    def _tested(self, weights: Arrays, round: int) -> dict[str, float]:
        answer = self._test(as_parameters(weights, self.dtypes))
        try:
            found = answer if isinstance(answer, Mapping) else {"loss": answer[0], **answer[1]}
            scores = {str(name): float(value) for name, value in found.items()}
        except (TypeError, ValueError, IndexError):
            raise UserError(
                "`test` must return a dict of numbers, or (loss, such a dict)."
            ) from None
        if self.job.patience and "loss" not in scores:
            raise UserError("training.patience needs `test` to return a 'loss'.")
        return scores


class ClientPart(Summing):
    """One deployed client. Covey cannot see its data, and so cannot tell if that changes."""

    attachment = ""

    def __init__(
        self, job: Job, layout: bytes, client: Any, done: Callable[[Joined], None]
    ) -> None:
        if not is_client(client):
            raise UserError(
                "The job is for clients that bring their own loop. Pass one as `data=`.",
                "it has no client",
            )
        self.job, self._client, self._done = job, client, done
        self._task = self.served = ClientTask(job, None, None)
        try:
            self._task.adopt(parsed(_Layout, decode(layout).header.get("arrays")).root)
        except (TypeError, ValueError, MemoryError):
            raise ProtocolError("it cannot hold the job's arrays") from None

    @property
    def data_digest(self) -> str:
        return ""

    def follower(self, names: Sequence[str], node: int) -> Follower:
        return self._task.follower(names, {node: self._client})

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        parameters = as_parameters(self._weights(model), self._task.dtypes)
        self._done(replace(keep(folder, model, summary), model=parameters))

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        dtypes, weights, (node,) = self._task.dtypes, self._weights(model), own.nodes
        clients = Clients(self.job, {node: self._client}, dtypes)
        rows, scores = clients.evaluate(node, weights, self.job.rounds)
        kept = keep(folder, model, summary, scores, rows, held_out=True)
        self._done(replace(kept, model=as_parameters(weights, dtypes)))

    def _weights(self, model: bytes) -> Arrays:
        return self._task.terms.unpacked(safetensors.numpy.load(model))


def _named(arrays: Iterable[Array]) -> Arrays:
    return {str(place): widened(array) for place, array in enumerate(arrays)}


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None)
    except TypeError:
        return False
    except ValueError:  # compiled code may have no signature
        pass
    return True
