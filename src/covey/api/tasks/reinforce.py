"""A reinforcement job: agents in their own environments, simulated or deployed."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.aggregate.plan import Manifest, Plan, needs_collaborator
from covey.api.nodes import simulate_nodes
from covey.api.parts import FilePart, keep
from covey.api.run import Run
from covey.api.tables import importable
from covey.api.tasks import Task
from covey.core.environment import checked_options
from covey.core.errors import UserError, require
from covey.core.job import Job
from covey.core.task import Block, Follower, Watcher
from covey.core.toml import read_toml
from covey.learn.agents.actor import Actor
from covey.learn.table_model import MODEL_FILE
from covey.report.disclosure import in_words
from covey.report.results import hiding, spent
from covey.runtime.simulator import COLLABORATOR

if TYPE_CHECKING:
    from covey.api.agent_task import AgentTask


def check(job: Job, folder: Path, watcher: Watcher) -> list[str]:
    with _agents(job, folder) as (task, environments):
        names = tuple(task.admit(environments, watcher))
    collaborator = COLLABORATOR if needs_collaborator(job) else None
    plan, spaces = Plan(Manifest(job, names, b"", collaborator=collaborator)), task.start.spaces
    acting = "one of {} actions" if spaces.choices else "an action of {} numbers"
    return [
        f"Agents: {len(names):,} in {_name(job)}",
        f"Policy: from {spaces.inputs} inputs to {acting.format(spaces.outputs)}",
        f"Training: PPO and {job.algorithm}, up to {job.rounds} rounds",
        f"Aggregation: {job.aggregation}",
        *in_words(plan, totals(job)),
    ]


def totals(job: Job) -> list[str]:
    return [
        "In each round, the update to the policy and its critic, and so both.",
        "In each round, the mean and mean square of each observed number and of the discounted "
        "return; the mean return of an episode; and the steps taken. No trajectory.",
    ]


def report(summary: Mapping[str, Any], folder: Path) -> Iterator[str]:
    metrics, privacy = summary["metrics"], summary["privacy"]
    yield (
        f"Trained a policy with {summary['sites']:,} agents in {summary['rounds']} rounds, "
        f"{summary['seconds']:.1f} s."
    )
    yield hiding(privacy)
    if privacy["epsilon"] is not None:
        yield spent(privacy | {"unit": "agent"}, "the policy")
    where = (
        f"after {metrics['steps']:,.0f} steps per agent"
        if "steps" in metrics
        else "in the coordinator's own environment"
    )
    yield f"Mean return in the last round: {metrics['return']:.5g}, {where}"
    if own := summary.get("own_metrics"):
        yield f"In {summary['own_rows']:,} new episodes at this site: {own['return']:.5g}"
    yield f"The policy is in {folder / MODEL_FILE}"


def _served(job: Job, folder: Path, watcher: Watcher) -> "AgentTask":
    with importable(_name(job), folder):
        task = _task(job, folder)
    if task.settings.each or task.settings.agents:
        watcher.notice(
            "environment.agents and environment.each are for simulations. Sites are sent them, "
            "but use their own options."
        )
    return task


@dataclass
class _Part(FilePart[Any]):
    """One deployed agent. Its file holds its own options, which replace the job's."""

    def __post_init__(self) -> None:
        from covey.api.agent_task import AgentTask

        self._task = AgentTask(self.job, Actor.parse(self.attached))
        require(self._task.start.hidden == self.job.model.hidden, "the policy is not the job's")
        start = hashlib.sha256(self.attached).hexdigest()
        self.attachment = f"a policy to start from (SHA-256 {start})"

    def load(self) -> tuple[Any, str]:
        """The environment is built now, so that a fault shows before the run begins."""
        options = read_toml(self.path)
        try:
            checked_options(options)
        except ValueError as error:
            raise UserError(f"{self.path}: {error}. Write each as name = value.") from None
        digest = hashlib.sha256(json.dumps(options, sort_keys=True).encode()).hexdigest()
        return self._task.environment(options), digest

    def follower(self, names: Sequence[str], node: int) -> Follower:
        return self._task.follower(names, {node: self.held})

    def finish(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        actor = Actor.parse(model)
        require(actor.spaces == self._task.start.spaces, "the policy is not the job's")
        self.done(replace(keep(folder, model, summary), model=actor))

    def make_own(self, model: bytes, summary: dict[str, Any], folder: Path, own: Block) -> None:
        actor = Actor.parse(model)
        with self.held as env:
            returns = self._task.returns(actor, env, own.nodes[0])
        scores = {"return": sum(returns) / len(returns)}
        kept = keep(folder, model, summary, scores, len(returns), held_out=True)
        self.done(replace(kept, model=actor))


@dataclass(frozen=True)
class _Simulation:
    job: Job
    folder: Path
    watcher: Watcher

    def simulate(self, out: Path | None, full_protocol: bool) -> Run:
        with _agents(self.job, self.folder) as (task, environments):
            return simulate_nodes(task, environments, out, full_protocol, self.watcher)


def _name(job: Job) -> str:
    assert job.environment
    return job.environment.name


def _task(job: Job, folder: Path) -> "AgentTask":
    from covey.api.agent_task import AgentTask  # a collaborator has no use for Gymnasium

    return AgentTask.beginning(job, folder)


@contextmanager
def _agents(job: Job, folder: Path) -> Iterator[tuple["AgentTask", Sequence[Any]]]:
    """The task, and an open environment for each simulated agent."""
    with importable(_name(job), folder), ExitStack() as stack:
        task = _task(job, folder)
        yield task, [stack.enter_context(task.environment(own)) for own in task.settings.simulated]


TASK = Task(_served, _Part, _Simulation, check, totals, report, hands_over_model=True)
