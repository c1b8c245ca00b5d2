"""What a member brings to a job, and so which part it plays in one that it is offered."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from covey.aggregate.plan import needs_collaborator
from covey.api.offer import read_offer, stand_ins
from covey.api.parts import Joined, TablePart
from covey.api.tasks import task_named
from covey.api.vertical.member import VerticalPart
from covey.core.errors import UserError, require
from covey.core.job import Job
from covey.core.task import Watcher
from covey.core.wire import Message
from covey.runtime.deployment.attendant import AnyPart, Assisting
from covey.runtime.deployment.home import Home
from covey.runtime.policy import Policy


@dataclass(frozen=True)
class Holdings:
    """What the site's own program brings: a file, rows or a client, and a Python job's code."""

    data: Any
    model: Any = None
    loss: Any = None
    test: Any = None
    reading: dict[str, Any] = field(default_factory=dict)  # how a vertical host's file is saved

    def take_up(
        self,
        offer: Message,
        home: Home,
        policy: Policy,
        reread_policy: Callable[[], Policy],
        watcher: Watcher,
        done: Callable[[Joined], None],
    ) -> AnyPart:
        """Refuses a job that the policy forbids, or that is for other kinds of data."""
        is_site = home.role == "site"
        model, loss = (self.model, self.loss) if is_site else stand_ins(offer)
        job, attached = read_offer(offer, model, loss)
        assisting = not is_site and not job.vertical
        require(not assisting or needs_collaborator(job), "it is a collaborator, and holds no data")
        policy.check(home.name, job, assisting)  # before any code that the job names is imported
        if assisting:
            return Assisting(job)
        data = home.folder / (policy.data or "") if self.data is None else self.data
        if is_site and isinstance(data, Path) and data.is_dir() and not job.energy:
            raise UserError(f"{data} is a folder. Name the site's table with --data.")
        if not job.vertical and any(value is not None for value in self.reading.values()):
            watcher.notice("Only in a vertical job does a site say how its file is saved.")
        task = task_named(job.task)
        if bool(job.data or task) != isinstance(data, Path):
            wanted = "a file" if job.data or task else "tensors"
            raise UserError(f"The job is on {wanted}.", public=f"it does not hold {wanted}")
        if not isinstance(data, Path):
            return self._python_part(job, attached, done)
        if job.vertical:
            return VerticalPart(job, attached, home, data, self.model, watcher, self.reading)
        part = task.part if task else TablePart
        return part(job, attached, home.name, data, reread_policy, watcher, done)

    def _python_part(self, job: Job, attached: bytes, done: Callable[[Joined], None]) -> AnyPart:
        if job.kind == "client":
            from covey.api.clients import ClientPart

            return ClientPart(job, attached, self.data, done)
        from covey.api.tensors import TensorPart  # no other part need import PyTorch

        return TensorPart(job, attached, self.data, self.test, done)
