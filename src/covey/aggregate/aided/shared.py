"""`aggregation = "shared"`: two additive shares, one of them a seed, and two aggregators."""

from dataclasses import replace

from covey.aggregate.aided import proved, scoring
from covey.aggregate.aided.gathering import Gathering, ticket_traffic, with_ticket
from covey.aggregate.aided.release import release
from covey.aggregate.aided.tickets import split
from covey.aggregate.attempt import Attempt
from covey.aggregate.encoding import Ring
from covey.aggregate.member import Member, Opener, Turn
from covey.aggregate.plan import Manifest
from covey.aggregate.way import Way
from covey.core.job import Job
from covey.core.link import Exchange, Link, Traffic
from covey.core.wire import Message


def lead(link: Link, manifest: Manifest, attempt: Attempt) -> Ring:
    if attempt.claims:
        return proved.lead(link, manifest, attempt, attempt.claims)
    gathering, total = Gathering(link, manifest, attempt), attempt.encoding.zeros()
    size, read = total.message().size(), attempt.encoding.received
    for ring in gathering.uploads(attempt.opening("shared"), size, read):
        total += ring
    total += gathering.present(size, read)
    return total


def follow(member: Member, opening: Message) -> Exchange:
    turn = Turn(member, opening)
    if turn.claims:
        yield proved.upload(member, turn, turn.claims)
    else:
        ring, ticket = split(member, turn)
        yield with_ticket(ring.message(), ticket)


def assist() -> dict[str, Opener]:
    def give_share(collaborator: Member, request: Message) -> Exchange:
        yield replace(release(collaborator, request).message(), kind="released")

    return {
        "release": give_share,
        "verify": proved.judge,
        "release proved": proved.give_share,
        "ask": scoring.answer,
    }


def overhead(_: Job, attempt: Attempt, invited: int) -> Traffic:
    if attempt.claims:
        return proved.overhead(attempt, attempt.claims)
    traffic = ticket_traffic(attempt)
    traffic.up += attempt.encoding.zeros().message().size()
    return traffic


WAY = Way(
    lead=lead,
    follow=follow,
    assist=assist,
    upload="shared",
    round_trips=2,
    overhead=overhead,
    does="split between coordinator and collaborator",
    skips="the shares, which add up, were",
    collaborator_gets="It gets a random seed from each site, and no site's values.",
)
