"""Writes that leave either the old file or the new one, whenever the process dies."""

import os
from pathlib import Path

PARTIAL = ".partial"


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(path.name + PARTIAL)
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
