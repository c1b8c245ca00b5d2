"""A job on a PyTorch module, whose nodes are pairs `(x, y)` or data sets."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from covey.aggregate.sum import Sum
from covey.api.nodes import average
from covey.api.parts import Joined, keep
from covey.api.run import Run, finish
from covey.core.errors import UserError, listing
from covey.core.job import Job
from covey.core.sections import PRIVATE_LAYERS
from covey.core.task import Block, Follower, Watcher
from covey.core.weighting import public_weights
from covey.core.wire import Arrays
from covey.data.fleet import Fleet
from covey.horizontal.averaging.lead import ending_of
from covey.horizontal.averaging.nodes import AveragingNodes
from covey.horizontal.averaging.personal import OwnModels, terms_of
from covey.horizontal.private.nodes import private_nodes, trainable
from covey.learn import modules, networks
from covey.learn.failures import tell_locally
from covey.learn.scoring import Scorer
from covey.learn.streams import Rows, Stream, sample_of, size_of
from covey.learn.table_model import read_saved
from covey.learn.validation import Validator
from covey.runtime.deployment.attendant import Summing
from covey.runtime.deployment.enlistment import NO_ROWS
from covey.runtime.run_folder import Record

SENT_BYTES = 4 << 20  # of frozen tensors; a larger base is each site's to bring
FINGERPRINT = ".fingerprint"  # of such a base


class TensorTask:
    def __init__(self, job: Job, test: Any) -> None:
        if job.kind != "module":
            raise UserError("A job without `data` needs a torch.nn.Module as its model.")
        for part in (job.model, job.loss):
            if isinstance(part, type):
                raise UserError(f"{part.__name__} is a class. Give the job {part.__name__}(...).")
        if job.private:
            trainable(job.model)  # it refuses what could not be private
        # The user's module is only ever read, so a large one is copied as late as possible.
        self.job, self.module = job, modules.check_module(job.model)
        if job.training.start_from or not all(p.is_cpu for p in job.model.parameters()):
            self.module = modules.adopt(job.model)
        if job.training.start_from:
            networks.load_state(self.module, read_saved(Path(job.training.start_from)))
        self._test = None if test is None else self.rows("test", test)
        if self._test is not None and not size_of(self._test):
            raise UserError("The test set has no rows. Pass some, or leave `test` out.")
        self._sends_frozen = sum(t.nbytes for t in self.frozen().values()) <= SENT_BYTES

    def rows(self, owner: str, given: Any) -> Rows:
        if isinstance(given, DataLoader):
            raise UserError(f"{owner} is a DataLoader. Pass its `dataset`, and set training.batch.")
        if isinstance(given, Dataset) or hasattr(given, "__getitems__"):
            return Stream(owner, given, partial(networks.as_tensors, self.module))
        try:
            x, y = networks.as_tensors(self.module, *given)
            if len(x) == len(y):
                return x, y
        except (TypeError, ValueError, RuntimeError):
            raise UserError(
                f"{owner} must be a pair (x, y) of tensors or arrays, or a Dataset. Clients that "
                "bring their own loop need a job with no model."
            ) from None
        raise UserError(f"{owner} has {len(x):,} rows in x and {len(y):,} in y. They must match.")

    def admit(self, nodes: Sequence[Any], watcher: Watcher) -> dict[str, Rows]:
        found = {str(n): self.rows(f"Node {n}", node) for n, node in enumerate(nodes)}
        if not (filled := {name: rows for name, rows in found.items() if size_of(rows)}):
            raise UserError("No node has any rows, so there is nothing to train on.")
        if empty := [name for name in found if name not in filled]:
            watcher.notice(f"Nodes {listing(empty)} have no rows, and are left out.")
        return filled

    def fleet(self, nodes: Fleet) -> Fleet:
        if self.job.private and self.job.unit != "node":
            raise UserError("A Fleet is too large to count its records. Set privacy.unit = 'node'.")
        return Fleet(len(nodes), lambda node: self.rows(f"Node {node}", nodes[node]))

    def follower(self, names: Sequence[str], nodes: Mapping[int, Rows]) -> Follower:
        job, module = self.job, self.module
        if job.private:
            return private_nodes(module, job, len(names), nodes)
        trainer = networks.trainer(module, job, nodes)
        return AveragingNodes(terms_of(job, module), trainer, public_weights(job.training, names))

    def lead(self, sums: Sum, record: Record, watcher: Watcher) -> None:
        terms = terms_of(self.job, self.module)
        if terms.private and self._test is not None:
            raise UserError(
                "With private layers there is no whole global model for `test` to score. Leave it "
                "out, and score each node's own model."
            )
        if self.job.trust.contributions:
            if self._test is None:
                raise UserError("trust.contributions needs rows to be scored against. Pass `test`.")
            loss = networks.loss_of(self.job, sample_of(self._test)[1])
            sums.validation = Validator(self.module, loss, self._test)
        average(
            sums, terms, None if self._test is None else self.scorer(self._test), record, watcher
        )

    def first(self) -> Arrays:
        return terms_of(self.job, self.module).start

    def begin_with(self, weights: Arrays) -> None:
        self.module = modules.clone(self.module, modules.read_weights(self.module) | weights)

    def scorer(self, rows: Rows) -> Scorer:
        return Scorer(self.module, networks.loss_of(self.job, sample_of(rows)[1]), rows)

    def finish(self, record: Record, sites: int) -> tuple[Run, bytes]:
        weights = modules.read_weights(self.module) | record.checkpoint.arrays["kept"]
        self.module, saved = modules.clone(self.module, weights), b""
        if record.durable:
            incomplete = self.job.personal.method in PRIVATE_LAYERS
            saved = networks.save_state(self.module, self.job.kind, None, incomplete)
        run = Run(finish(self.job, record, sites, saved), record.history, None, self.module.eval)
        if self._sends_frozen:
            return run, saved
        return run, _saved(modules.travelling(self.module))

    def own_model(self, node: int, own: Rows, record: Record) -> nn.Module:
        return self.personalised(node, own, record.states, ending_of(record.checkpoint.notes))

    def personalised(self, node: int, own: Rows, states: Any, ending: Any) -> nn.Module:
        weights = OwnModels(self.job, self.module, {node: own}).final(node, states, ending)
        return modules.clone(self.module, {n: a.copy() for n, a in weights.items()}).eval()

    def frozen(self) -> dict[str, Tensor]:
        """The tensors that no round carries, which every site must nonetheless hold alike."""
        moving = set(map(id, modules.travelling(self.module).values()))
        state = self.module.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if id(tensor) not in moving}

    def fingerprint(self) -> Tensor:
        return torch.tensor(list(bytes.fromhex(_hash(self.frozen().values()))), dtype=torch.uint8)

    def describe(self, known: str | None) -> bytes:
        brief = b"" if self._sends_frozen else _saved({FINGERPRINT: self.fingerprint()})
        if brief and known in (None, hashlib.sha256(brief).hexdigest()):
            return brief
        self._sends_frozen = True  # a run that began by sending them goes on so
        return _saved(self.frozen())

    def hash_inputs(self, nodes: Iterable[Rows] | None = None) -> dict[str, str]:
        start, test = self.module.state_dict().values(), () if self._test is None else [self._test]
        hashes = {"initial weights": _hash(start), "test": _hash_rows(test)}
        return hashes if nodes is None else hashes | {"nodes": _hash_rows(nodes)}


class TensorPart(Summing):
    """One deployed site's tensors."""

    def __init__(
        self, job: Job, frozen: bytes, data: Any, test: Any, done: Callable[[Joined], None]
    ) -> None:
        self.job, self._task, self._done = job, TensorTask(job, None), done
        self._task.module, self.served = modules.adopt(job.model), self._task
        networks.load_state(self._task.module, frozen, strict=False)
        self._rows = self._task.rows("data", data)
        self._test = None if test is None else self._task.rows("test", test)
        sent = safetensors.torch.load(frozen)
        self.own_base = (base := sent.pop(FINGERPRINT, None)) is not None
        if base is not None and not torch.equal(base, self._task.fingerprint()):
            raise UserError(
                "The frozen tensors of this site's model are not the coordinator's, and they are "
                "too large to send. Load the same pretrained weights, in the same precision.",
                "its frozen weights are not the job's",
            )
        self.attachment = f"the coordinator's values of {listing(list(sent))}" if sent else ""

    @cached_property
    def data_digest(self) -> str:
        if not size_of(self._rows):
            if not self.job.private:
                raise UserError("This site's data has no rows.", NO_ROWS)
            tell_locally("This site's data has no rows, so it adds only noise.")
        return _hash_rows([self._rows])

    def follower(self, names: Sequence[str], node: int) -> Follower:
        return self._task.follower(names, {node: self._rows})

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        networks.load_state(self._task.module, model, strict=not self.own_base)
        self._keep(self._task.module, model, summary, folder)

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        task, rows = self._task, self._rows if self._test is None else self._test
        module, scores = task.module, None
        if self.job.personal.method:
            module = task.personalised(
                own.nodes[0], self._rows, own.states, summary.get("personal")
            )
        try:
            if size_of(rows):
                scores = task.scorer(rows)(modules.read_weights(module), 0)
        finally:  # a personal model is worth keeping without its scores
            held_out = self._test is not None
            self._keep(
                module, model, summary, folder, scores=scores, rows=size_of(rows), held_out=held_out
            )

    def _keep(
        self, module: nn.Module, sent: bytes, summary: dict[str, Any], folder: Path, **scored: Any
    ) -> None:
        shared = sent if self.own_base or self.job.personal.method else None
        model = networks.save_state(module, self.job.kind, None) if shared else sent
        kept = keep(folder, model, summary, shared=shared, **scored)
        self._done(replace(kept, model=module.eval()))


def _saved(tensors: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save({n: t.detach().contiguous().clone() for n, t in tensors.items()})


def _hash_rows(nodes: Iterable[Rows]) -> str:
    """A data set counts by its length alone: it may be too large to read, and random."""
    return _hash(
        tensor
        for rows in nodes
        for tensor in ([torch.tensor(len(rows))] if isinstance(rows, Stream) else rows)
    )


def _hash(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr((list(tensor.shape), tensor.dtype)).encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
