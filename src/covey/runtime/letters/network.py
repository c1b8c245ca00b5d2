"""Sittings over the switchboard. If a member is lost, the next begins once it is back."""

from collections.abc import Callable, Sequence

from covey.aggregate.attempt import reason_in
from covey.core.errors import StoppedError, listing
from covey.core.logbook import open_logbook
from covey.core.post import Post, Program, Result
from covey.core.task import Watcher
from covey.core.wire import Message
from covey.runtime.deployment.enlistment import DeclinedError
from covey.runtime.letters.office import Office
from covey.runtime.letters.parcel import MOST_BYTES, NO_SITTING
from covey.runtime.network.switchboard import Switchboard
from covey.runtime.run_folder import Record

FRUITLESS = 5  # sittings in a row that may end before they commit a round


class _LostError(StoppedError):
    pass


def hold_sittings(
    board: Switchboard,
    holder: str,
    members: Sequence[str],
    lead: Callable[[Post], Program[Result]],
    record: Record,
    deadline: float,
    watcher: Watcher,
) -> Result:
    logbook = open_logbook()

    def ask(member: str, request: Message) -> Message:
        reply = dict(board.exchange({member: request}, deadline, MOST_BYTES)).get(member)
        if reply is None or (reply.kind == "refused" and reason_in(reply) == NO_SITTING):
            logbook.lose([member])
            raise _LostError(f"{member!r} dropped out.")
        if reply.kind == "refused":  # before the first round, it may come back with other data
            raise DeclinedError(
                f"{member!r} cannot go on: {reason_in(reply)}. Run this again once it can."
            )
        return reply

    fruitless = 0
    while True:
        logbook.switch("waiting")
        if absent := [member for member in members if member not in board.connected()]:
            watcher.inform(f"Waiting up to {deadline:g} s for {listing(absent)} to join again.")
        for member in members:
            if not board.wait_for([member], deadline):
                raise StoppedError(
                    f"{member!r} has been away for {deadline:g} s. Run this again when it is back."
                )
        committed = len(record.history)
        try:
            return Office(holder, members, ask, committed).run(lead)
        except _LostError as error:
            fruitless = 1 if len(record.history) > committed else fruitless + 1
            if fruitless >= FRUITLESS:
                raise StoppedError(
                    f"{error} Run this again once its connection is steady."
                ) from None
            watcher.notice(f"{error} The run goes on when it is back.")
            record.rewind()
