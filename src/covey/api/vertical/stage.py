"""Runs one program from every party's seat, on this machine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from covey.core.checkpoint import Scratch, Store
from covey.core.crew import Crew
from covey.core.errors import UserError
from covey.core.job import Job
from covey.core.post import Post, Program, Result
from covey.core.task import Watcher
from covey.data import ids
from covey.runtime.checkpoints import MemberStore
from covey.runtime.letters.correspondent import Begin
from covey.runtime.letters.simulator import simulate_sitting
from covey.runtime.run_folder import PARTIES, Record
from covey.vertical import programs
from covey.vertical.alignment import SUSPICIOUS
from covey.vertical.holding import Holding
from covey.vertical.rows import OverlapError
from covey.vertical.seat import Cast, Seat


@dataclass(frozen=True)
class Stage:
    job: Job
    cast: Cast
    holdings: Mapping[str, Holding]
    watcher: Watcher

    def play(
        self,
        program: Callable[[Seat, Holding], Program[Result]],
        collaborator: str | None = None,
        record: Record | None = None,
        out: Path | None = None,
    ) -> dict[str, Result]:
        """Runs the program from every party's seat, and returns each one's result."""
        cast = self.cast.model_copy(update={"collaborator": collaborator})
        results = dict[str, Result]()
        record, quiet = record or Record(), _Quiet(self.watcher)

        def begin(name: str) -> Begin:
            async def run(post: Post, resume: int) -> None:
                if name == collaborator:
                    return await programs.collaborate(Seat(name, cast, self.job, post, quiet, crew))
                store: Store = MemberStore(out / PARTIES / name, resume) if out else Scratch()
                results[name] = await program(
                    Seat(name, cast, self.job, post, quiet, crew, store), self.holdings[name]
                )
                return None

            return run

        def lead(post: Post) -> Program[Result]:
            return program(
                Seat(cast.holder, cast, self.job, post, self.watcher, crew, record),
                self.holdings[cast.holder],
            )

        with closing(Crew(self.job.simulation.workers)) as crew, self._explaining():
            members = {name: begin(name) for name in cast.members}
            own = simulate_sitting(
                cast.holder, lead, members, record.traffic, record.checkpoint.round
            )
        return {party: results.get(party, own) for party in cast.parties}

    def explain(self, found: int) -> None:
        for cause in self._causes(found):
            self.watcher.notice(cause)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OverlapError as error:
            raise UserError(" ".join([str(error), *self._causes(error.found)])) from None

    def _causes(self, found: int) -> list[str]:
        keys = [holding.keys for holding in self.holdings.values()]
        if found >= SUSPICIOUS * min(map(len, keys)):
            return []
        shapes = "; ".join(
            f"{party!r}: {ids.shape_of(h.keys)}" for party, h in self.holdings.items()
        )
        return [next(ids.slips(keys, found), f"The parties' ids look like this: {shapes}.")]


@dataclass(frozen=True)
class _Quiet(Watcher):
    """A simulated host's notices and progress are shown, and its rounds are the label holder's."""

    watcher: Watcher

    def notice(self, text: str) -> None:
        self.watcher.notice(text)

    def progress(self, work: str, done: int, total: int) -> None:
        self.watcher.progress(work, done, total)
