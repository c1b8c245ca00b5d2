"""The file that lets one member enrol once. It pins the authority, and holds a one-time key."""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from covey.core.errors import UserError
from covey.runtime.network.dialer import Credentials

FORMAT = 1
MAX_BYTES = 1 << 16
Role = Literal["site", "collaborator"]
NAME = r"^\w(?:[\w .&-]{0,98}\w)?$"
HOST = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,252})"


class Invitation(BaseModel):
    format: Annotated[int, Field(le=FORMAT)] = FORMAT
    name: Annotated[str, Field(pattern=NAME)]
    role: Role
    address: str
    expires: AwareDatetime
    authority: str
    certificate: str
    key: str

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                return cls.model_validate_json(file.read(MAX_BYTES))
        except OSError as error:
            raise UserError(f"Cannot read the invitation {path}: {error.strerror}.") from None
        except ValidationError as error:
            if error.errors()[0]["loc"] == ("format",):
                raise UserError(f"{path} comes from a newer Covey. Upgrade to use it.") from None
            raise UserError(f"{path} is not a whole invitation. Copy it again.") from None

    @property
    def credentials(self) -> Credentials:
        return Credentials(self.authority, self.certificate, self.key.encode())


def expired_text(when: datetime) -> str:
    return f"the invitation expired on {when:%Y-%m-%d at %H:%M} UTC. Ask for a new one"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def checked_address(address: str) -> str:
    found = re.fullmatch(rf"(?:{HOST}|\[[0-9A-Fa-f:.]+\]):(\d{{1,5}})", address)
    if not found or not 0 < int(found[1]) < 1 << 16:
        raise UserError(f"{address!r} is not an address. Write HOST:PORT, or [IPV6]:PORT.")
    return address
