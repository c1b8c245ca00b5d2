"""Who takes part in a vertical job, and what each party's program has to work with."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from covey.core.checkpoint import Line, Scratch, Store
from covey.core.crew import Crew, Result
from covey.core.job import Job
from covey.core.post import Post
from covey.core.task import Watcher
from covey.core.values import NAME, Section

Name = Annotated[str, Field(pattern=NAME)]


class Cast(Section):
    holder: Name  # of the labels; it leads, and serves
    hosts: tuple[Name, ...]  # the other parties with data
    collaborator: Name | None = None

    @property
    def parties(self) -> tuple[str, ...]:
        return (self.holder, *self.hosts)

    @property
    def members(self) -> tuple[str, ...]:
        """Those who dial the label holder."""
        return (*self.hosts, *filter(None, [self.collaborator]))


@dataclass
class Seat:
    name: str
    cast: Cast
    job: Job
    post: Post
    watcher: Watcher
    crew: Crew
    store: Store = field(default_factory=Scratch)
    _started: float = field(default_factory=time.perf_counter)

    @property
    def leads(self) -> bool:
        return self.name == self.cast.holder

    @property
    def others(self) -> list[str]:
        """The other parties with data."""
        return [party for party in self.cast.parties if party != self.name]

    @property
    def collaborator(self) -> str:
        assert self.cast.collaborator
        return self.cast.collaborator

    def alone(self) -> "Seat":
        """For work on this party's own columns, which no one else hears of."""
        cast = Cast(holder=self.name, hosts=())
        return replace(self, cast=cast, watcher=Watcher(), store=Scratch())

    async def work(
        self, title: str, function: Callable[..., Result], tasks: Sequence[Any], seconds: float
    ) -> list[Result]:
        """Runs the tasks on every core. `seconds` is a rough guess at their time on one."""
        results = []
        for result in self.crew.map(function, tasks, seconds):
            results.append(result)
            self.watcher.progress(f"{self.name}: {title}", len(results), len(tasks))
            await self.post.breathe()
        return results

    async def commit(self, line: Line | None = None) -> None:
        """Ends a round. The label holder commits last, so every party can resume where it does."""
        self.store.checkpoint.round += 1
        for host in self.cast.hosts if self.leads else ():
            await self.post.receive(host, "kept")
        usual: Line = {"round": self.store.checkpoint.round, "nodes": len(self.cast.parties)}
        line = usual | (line or {})
        line["seconds"] = time.perf_counter() - self._started
        self._started += line["seconds"]
        self.store.commit(line)
        self.watcher.round(line, self.job.rounds)
        if not self.leads:
            await self.post.send(self.cast.holder, "kept")
