"""`aggregation = "plain"`: the same encoding with nothing hidden. The coordinator sees it all."""

from covey.aggregate.attempt import Attempt
from covey.aggregate.encoding import Ring
from covey.aggregate.member import Member, Turn
from covey.aggregate.plan import Manifest
from covey.core.link import Exchange, Link
from covey.core.wire import Message


def lead(link: Link, _: Manifest, attempt: Attempt) -> Ring:
    total = attempt.add_uploads(link, dict.fromkeys(attempt.present, attempt.opening("plain")))
    attempt.counted = attempt.countable()
    return total


def follow(member: Member, opening: Message) -> Exchange:
    yield Turn(member, opening).encode().message()
