"""How peers find and recognise each other. Each signs its own card, so no one else is trusted."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from covey.aggregate.plan import Manifest
from covey.core.errors import ProtocolError, UserError, require
from covey.core.values import Positive
from covey.core.wire import Message
from covey.crypto.certificates import Authority, TlsKey, key_id
from covey.crypto.identity import verify
from covey.runtime.deployment.federation import CERTIFICATE_LIFE, SPARE_CONNECTIONS, addresses_for
from covey.runtime.deployment.home import Home
from covey.runtime.deployment.invitation import checked_address
from covey.runtime.network.dialer import Credentials
from covey.runtime.network.switchboard import Door

Text = Annotated[str, Field(max_length=4096)]


class Card(BaseModel):
    address: Text
    authority: Text  # its own, which signs the certificate that it serves under
    key: Text  # the id of the certificate that it dials with
    signature: Annotated[str, Field(pattern="^([0-9a-f]{128})?$")] = ""

    def statement(self, manifest: Manifest) -> bytes:
        fields = json.dumps([self.address, self.authority, self.key]).encode()
        return b"covey peer" + manifest.digest + fields


class Cards(BaseModel):
    cards: list[Card]
    deadline: Positive

    def check(self, manifest: Manifest) -> None:
        require(len(self.cards) == len(manifest.names), "a peer's card is missing")
        require(len({card.key for card in self.cards}) == len(self.cards), "two peers have one key")
        for card, public in zip(self.cards, manifest.public_keys, strict=True):
            verify(public, card.statement(manifest), bytes.fromhex(card.signature))


def own_card(home: Home, manifest: Manifest, listen: str | None) -> Card:
    if not listen:
        raise UserError(
            "In gossip the other peers dial this site. Say where, with --listen HOST:PORT.",
            "it was started without --listen",
        )
    key = key_id(home.credentials().certificate)
    card = Card(address=checked_address(listen), authority=_authority(home).certificate, key=key)
    return card.model_copy(update={"signature": home.identity.sign(card.statement(manifest)).hex()})


def door_for(home: Home, names: Sequence[str], cards: Sequence[Card], bind: str | None) -> Door:
    host, _, port = cards[names.index(home.name)].address.rpartition(":")
    hosts = [host.strip("[]")]
    key = TlsKey.generate()
    known = {c.key: n for n, c in zip(names, cards, strict=True)}

    def admit(certificate: str) -> str:
        require(key_id(certificate) in known, "this certificate belongs to no peer of the run")
        return known[key_id(certificate)]

    def certify(caller: str, petition: Message) -> Message:
        raise ProtocolError("a peer enrols no one")

    certificate = _authority(home).issue(key.request(), CERTIFICATE_LIFE, hosts)
    addresses, most = addresses_for(hosts, int(port), bind), 2 * len(cards) + SPARE_CONNECTIONS
    return Door(addresses, home.authority, certificate, key.pem, most, admit, certify)


@dataclass
class Calling:
    """A `Caller` of one peer."""

    home: Home
    address: str
    authority: str

    def credentials(self) -> Credentials:
        own = self.home.credentials()
        return Credentials(self.authority, own.certificate, own.key)

    def petition(self) -> Message | None:
        return None

    def granted(self, reply: Message) -> None:
        raise ProtocolError("a peer enrols no one")


def _authority(home: Home) -> Authority:
    if not home.notes.get("own authority"):
        made = Authority.create()
        home.notes["own authority"] = [made.key.pem.decode(), made.certificate]
    key, certificate = home.notes.get("own authority")
    return Authority(TlsKey(key.encode()), certificate)
