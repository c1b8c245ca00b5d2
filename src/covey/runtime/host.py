"""Runs one node: hands each request to the exchange in progress, or starts a new one."""

from covey.aggregate import shared_key
from covey.aggregate.member import Member
from covey.aggregate.ways import WAYS
from covey.core.errors import ProtocolError
from covey.core.link import Exchange
from covey.core.wire import Message, decode
from covey.runtime.policy import Policy


class Host:
    def __init__(self, member: Member, policy: Policy) -> None:
        manifest = member.plan.manifest
        policy.check(manifest.names[member.node], manifest.job.privacy)
        way = manifest.job.privacy.aggregation
        self.member = member
        self._openers = {
            way: WAYS[way].follow,
            "deal key": shared_key.deal,
            "take key": shared_key.take,
        }
        self._exchange: Exchange | None = None
        self._last = (b"", b"")

    def handle(self, request: bytes) -> bytes:
        """The reply. A request that is sent again gets the same bytes again."""
        if request != self._last[0]:
            try:
                reply = self._answer(decode(request))
            except ProtocolError as error:
                self._exchange = None
                reply = Message("refused", {"reason": str(error)})
            self._last = (request, reply.encode())
        return self._last[1]

    def rest(self) -> None:
        """Drops the exchange in progress, with its secrets and its memory."""
        self._exchange, self._last = None, (b"", b"")

    def _answer(self, request: Message) -> Message:
        if opener := self._openers.get(request.kind):
            self._exchange = opener(self.member, request)
            return next(self._exchange)
        try:
            if self._exchange is not None:
                return self._exchange.send(request)
        except StopIteration:
            pass
        raise ProtocolError("it is in no exchange that has such a step")
