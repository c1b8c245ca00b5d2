"""`aggregation = "paillier"`: uploads are packed ciphertexts under the collaborator's key.

The coordinator multiplies them and blinds the product with uniform plaintexts. The collaborator
decrypts that, adds its share, and learns nothing.

Encryption alone would not do. The collaborator cannot be shown the ciphertexts, which it could
read, so it cannot see what a blinded product is made of; and a colluder could submit the inverse
of other nodes' ciphertexts as its own. So a node encrypts its ring less its ticket's stream. The
streams cancel only in the product of exactly the signed inputs, and anything else decrypts to
noise. They also make every slot uniform, so its carries say nothing about the values.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from covey.aggregate.aided.gathering import Gathering, ticket_traffic, with_ticket
from covey.aggregate.aided.release import release
from covey.aggregate.aided.slots import Slots
from covey.aggregate.aided.tickets import Terms, split
from covey.aggregate.attempt import Attempt
from covey.aggregate.encoding import Ring
from covey.aggregate.member import Member, Opener, Turn
from covey.aggregate.plan import Manifest
from covey.aggregate.way import Way
from covey.core.job import Job
from covey.core.link import Exchange, Link, Traffic
from covey.core.task import Query
from covey.core.wire import Message, decode, parsed
from covey.crypto import integers
from covey.crypto.identity import SIGNATURE_BYTES, verify
from covey.crypto.keys import digest
from covey.crypto.paillier import PublicKey, SecretKey

KEY = "(the collaborator's key)"  # an array of the opening, beside the query's own
BATCH = 256  # ciphertexts that a worker takes at a time
FEWEST_USES = 1000  # so that one table of noise serves all of a job's small sums
ENCRYPT_SECONDS, DECRYPT_SECONDS = 6e-4, 3e-3  # each, roughly, at 2048 bits


def lead(link: Link, manifest: Manifest, attempt: Attempt) -> Ring:
    gathering, bits = Gathering(link, manifest, attempt), manifest.job.privacy.key_bits
    # Asked each time, since a collaborator that restarts has a new key.
    key, signed = gathering.consult(Message("key"), "key", lambda m: (_read_key(manifest, m), m))
    gathering.key, slots = _key_hash(key), _slots(manifest.job, attempt)
    count = slots.count

    def numbers(name: str, width: int) -> Callable[[Message], list[integers.Big]]:
        return lambda message: integers.from_rows(message.array(name, "|u1", count, width))

    blinds = integers.random_below(key.n, count)
    total = [1 + blind * key.n for blind in blinds]
    opening = attempt.opening("paillier")
    opening = replace(opening, arrays=opening.arrays | {KEY: np.frombuffer(signed.encode(), "u1")})
    for upload in gathering.uploads(opening, count * key.width, numbers("ciphertexts", key.width)):
        total = [a * b % key.modulus for a, b in zip(total, upload, strict=True)]
    blinded = integers.to_rows(total, key.width)
    opened = gathering.present(count * bits // 8, numbers("plaintexts", bits // 8), total=blinded)
    return slots.unpack([(m - blind) % key.n for m, blind in zip(opened, blinds, strict=True)])


def follow(member: Member, opening: Message) -> Exchange:
    manifest = member.plan.manifest
    key = _read_key(manifest, decode(opening.array(KEY, "|u1", -1).tobytes()))
    own = {name: array for name, array in opening.arrays.items() if name != KEY}
    turn = Turn(member, replace(opening, arrays=own))
    ring, ticket = split(member, turn, _key_hash(key))
    plaintexts = _slots(manifest.job, turn).pack(ring)
    uses = max(len(plaintexts), FEWEST_USES)
    batches = _spread(member, "Encrypting", ENCRYPT_SECONDS, key.encrypt, plaintexts, uses)
    rows = np.vstack([np.empty((0, key.width), np.uint8), *batches])  # a sum may have no values
    yield with_ticket(Message("upload", arrays={"ciphertexts": rows}), ticket)


def assist() -> dict[str, Opener]:
    """The secret key is never on disk. A sum under a lost key is simply redone."""
    key_of = cache(SecretKey.generate)

    def give_key(collaborator: Member, _: Message) -> Exchange:
        manifest = collaborator.plan.manifest
        key = key_of(manifest.job.privacy.key_bits).public
        signature = collaborator.identity.sign(_key_statement(manifest, key))
        signed = {"key": key.rows(), "signature": np.frombuffer(signature, np.uint8)}
        yield Message("key", arrays=signed)

    def decrypt(collaborator: Member, request: Message) -> Exchange:
        bits, terms = collaborator.plan.manifest.job.privacy.key_bits, parsed(Terms, request.header)
        key = key_of(bits)
        share = release(collaborator, request, _key_hash(key.public))
        collaborator.journal.use(terms.attempt)  # one decryption for each set of tickets
        (group,) = collaborator.plan.groups(Query(terms.name, terms.round))
        own = Slots(terms.shape, len(group.members), bits).pack(share)
        total = request.array("total", "|u1", len(own), key.public.width)
        batches = _spread(collaborator, "Decrypting", DECRYPT_SECONDS, key.decrypt, total)
        opened = (number for batch in batches for number in batch)
        sums = [(a + b) % key.public.n for a, b in zip(opened, own, strict=True)]
        yield Message("released", arrays={"plaintexts": integers.to_rows(sums, bits // 8)})

    return {"key": give_key, "release": decrypt}


def overhead(job: Job, attempt: Attempt, invited: int) -> Traffic:
    """Ciphertexts travel in place of the rings."""
    traffic, width = ticket_traffic(attempt), job.privacy.key_bits // 4
    size = _slots(job, attempt).count * width
    ring = sum(array.nbytes for array in attempt.encoding.zeros().message().arrays.values())
    key = 2 * width + SIGNATURE_BYTES
    traffic.up += len(attempt.present) * (size - ring) + size // 2 + key
    traffic.down += size + invited * key
    return traffic


def _slots(job: Job, attempt: Attempt | Turn) -> Slots:
    return Slots(attempt.encoding.shape, len(attempt.group.members), job.privacy.key_bits)


def _spread(
    member: Member, work: str, seconds: float, function: Callable[..., Any], items: Any, *more: int
) -> Iterator[Any]:
    """`function` of each batch of `items`, on every core."""
    spans = member.crew.spans(len(items), BATCH)
    results = member.crew.map(function, ((items[s], *more) for s in spans), seconds * len(items))
    for span, result in zip(spans, results, strict=True):
        member.watcher.progress(work, span.stop, len(items))
        yield result


def _read_key(manifest: Manifest, signed: Message) -> PublicKey:
    key = PublicKey.read(signed, manifest.job.privacy.key_bits)
    signature = signed.array("signature", "|u1", SIGNATURE_BYTES).tobytes()
    verify(manifest.collaborator_key, _key_statement(manifest, key), signature)
    return key


def _key_hash(key: PublicKey) -> str:
    return digest(key.rows().tobytes()).hex()


def _key_statement(manifest: Manifest, key: PublicKey) -> bytes:
    return b"covey paillier key" + digest(manifest.digest, key.rows().tobytes())


WAY = Way(
    lead=lead,
    follow=follow,
    assist=assist,
    upload="paillier",
    round_trips=2,
    overhead=overhead,
    does="encrypted under the collaborator's key",
    skips="the encryption, which is exact, was",
    collaborator_gets="It gets a random seed from each site, and decrypts only blinded totals.",
)
