"""A site's part in gossip, from its introduction to the final model."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from covey.aggregate.plan import Plan
from covey.api.nodes import NodeTask
from covey.api.page import write_peer_page
from covey.api.sides import Served
from covey.api.tasks import task_named
from covey.core.errors import require
from covey.core.task import Watcher
from covey.core.wire import Message, parsed
from covey.learn.table_model import MODEL_FILE
from covey.runtime.deployment.attendant import OFFER, Attendant, Summing
from covey.runtime.deployment.home import Home
from covey.runtime.deployment.state import Log, Notes
from covey.runtime.gossip.cards import Cards, own_card
from covey.runtime.gossip.mesh import Mesh
from covey.runtime.gossip.peer import Peer
from covey.runtime.gossip.record import PeerRecord
from covey.runtime.run_folder import CHECKPOINT, COORDINATOR
from covey.runtime.scribe import write_own_ledger

GOSSIP = "gossip"  # the note of a run that goes on among peers
INTRODUCTIONS = ("card", "cards")


@dataclass(frozen=True)
class Gossip:
    home: Home
    attendant: Attendant
    listen: str | None
    bind: str | None
    watcher: Watcher

    def introduce(self, run: bytes, request: Message) -> Message:
        manifest = self.attendant.started(run)[1]
        require(manifest.job.training.topology == "gossip", "the job has no peers")
        own = own_card(self.home, manifest, self.listen)
        if request.kind == "card":
            return Message("agreed", own.model_dump())
        (cards := parsed(Cards, request.header)).check(manifest)
        PeerRecord(self.home.run_folder(run)).begin(dict(request.arrays))
        self.home.notes[GOSSIP] = {"run": run.hex()} | cards.model_dump()
        return Message("agreed")

    @property
    def unfinished(self) -> bool:
        """Without its checkpoint a run is given up, and the home is free for other jobs."""
        note = self.home.notes.get(GOSSIP)
        return (
            bool(note) and (self.home.run_folder(bytes.fromhex(note["run"])) / CHECKPOINT).exists()
        )

    def take_part(self, most: int, log: Log) -> None:
        """Ends with the model stored, as if a coordinator had sent it."""
        home, watcher, note = self.home, self.watcher, self.home.notes.get(GOSSIP)
        run, told = bytes.fromhex(note["run"]), Cards(**note)
        (part, manifest), folder = self.attendant.started(run), home.run_folder(run)
        manifest, cards = manifest.waiting(told.deadline), told.cards
        job, record = manifest.job, PeerRecord(folder)
        task = task_named(job.task)
        assert isinstance(part, Summing)
        served: Served = task.served(job, Path(), watcher) if task else part.served
        if start := record.start():  # or a leader that starts over would show its own weights
            cast(NodeTask, served).begin_with(start)
        mesh = Mesh(home, run, manifest.names, cards, self.bind, most, record.traffic, log, watcher)
        with closing(mesh), closing(Notes(folder / COORDINATOR)) as notes:
            watcher.inform(f"Going on among {len(cards)} peers, with no coordinator.")
            peer = Peer(home.name, manifest, mesh, self.attendant, record, notes, watcher)
            try:
                peer.run(served.lead)
            finally:
                if peer.halted:
                    home.notes[GOSSIP] = None
        record.checkpoint.notes["full_protocol"] = True
        finished, model = served.finish(record, len(cards))
        self.attendant.keep(run, model, finished.summary)
        write_peer_page(Plan(manifest), record, finished.summary, folder)
        write_own_ledger(folder, run, manifest, OFFER, MODEL_FILE)
        self.attendant.close()
        self.attendant.show(state="finished", run=run.hex())
        home.notes[GOSSIP] = None
