"""A job on tensors that the caller holds, a pair `(x, y)` for each node."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from covey.api.run import Run, finish, recording
from covey.core.errors import UserError, listing
from covey.core.job import Job
from covey.core.task import Watcher
from covey.horizontal.fedavg import FedAvg, FedAvgNodes
from covey.horizontal.rounds import public_weights, run_rounds
from covey.learn import modules, networks
from covey.learn.scoring import Scorer
from covey.learn.table_model import read_metadata
from covey.runtime.simulator import simulated_sum


class TensorJob:
    def __init__(
        self,
        job: Job,
        nodes: Iterable[tuple[Any, Any]],
        test: tuple[Any, Any] | None,
        watcher: Watcher,
    ) -> None:
        if job.kind != "module":
            raise UserError("With `nodes`, the job's model must be a torch.nn.Module.")
        if job.patience and test is None:
            raise UserError("training.patience needs a loss to watch. Pass test=(x, y).")
        self._job, self._watcher = job, watcher
        self._module = modules.adopt(job.model)
        if job.training.start_from:
            file, _ = read_metadata(Path(job.training.start_from))
            networks.load_state(self._module, file.read_bytes())
        self._test = test and self._rows("test", test)
        if self._test and not len(self._test[1]):
            raise UserError("The test set has no rows. Pass some, or leave `test` out.")
        found = {str(n): self._rows(f"Node {n}", node) for n, node in enumerate(nodes)}
        self._nodes = {name: rows for name, rows in found.items() if len(rows[1])}
        if not self._nodes:
            raise UserError("No node has any rows, so there is nothing to train on.")
        if empty := [name for name in found if name not in self._nodes]:
            watcher.notice(f"Nodes {listing(empty)} have no rows, and are left out.")

    def simulate(self, out: Path | None, full_protocol: bool) -> Run:
        job, module, watcher, names = self._job, self._module, self._watcher, list(self._nodes)
        trainer = networks.trainer(module, job, dict(enumerate(self._nodes.values())))
        nodes = FedAvgNodes(trainer, public_weights(job.training, names))
        scorer = self._test and Scorer(module, networks.loss_of(job, self._test[1]), *self._test)
        with (
            recording(job, out, self._hash_inputs, full_protocol, watcher) as record,
            simulated_sum(job, names, nodes, watcher, record.traffic, full_protocol) as sums,
        ):
            fedavg = FedAvg(sums, modules.read_weights(module), scorer, watcher)
            run_rounds(fedavg.step, sums, record, watcher)
            modules.write_weights(module, record.checkpoint.arrays["kept"])
            saved = networks.save_state(module, job.kind, None) if out else b""
            return Run(finish(job, record, len(names), saved), record.history, None, module.eval)

    def _rows(self, owner: str, pair: Sequence[Any]) -> tuple[Tensor, Tensor]:
        try:
            x, y = networks.as_tensors(self._module, *pair)
            if len(x) == len(y):
                return x, y
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{owner} must be a pair (x, y) of tensors or arrays.") from None
        raise UserError(f"{owner} has {len(x):,} rows in x and {len(y):,} in y. They must match.")

    def _hash_inputs(self) -> dict[str, str]:
        groups = {
            "initial weights": self._module.state_dict().values(),
            "nodes": (tensor for rows in self._nodes.values() for tensor in rows),
            "test": self._test or (),
        }
        return {name: _hash(tensors) for name, tensors in groups.items()}


def _hash(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr((list(tensor.shape), tensor.dtype)).encode())
        digest.update(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
