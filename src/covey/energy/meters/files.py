"""Tells each file's format from its first bytes, unpacks archives, and calls the right reader."""

import codecs
import gzip
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO

from covey.core.errors import UserError
from covey.core.sections import Data
from covey.data.files import DAMAGE
from covey.data.lines import UTF16_MARKS
from covey.data.sheet import MAX_BYTES, check_size
from covey.data.text import Notice
from covey.energy.meters import nem
from covey.energy.meters.channel import Channel, Source, setting
from covey.energy.meters.green_button import read_green_button
from covey.energy.meters.opening import WORKBOOKS
from covey.energy.meters.stored import read_stored, stored_header
from covey.energy.meters.tables import read_table

MAX_MEMBERS, MAX_DEPTH = 10_000, 2
MAX_RATIO, SMALL = 500, 16 << 20  # how far an archive may expand, once it is past this size
ENCLOSURES = (".pdf", ".xsl", ".xslt", ".xsd", ".html", ".md", ".png", ".jpg", ".doc", ".docx")
WARNINGS = {
    "revised": "{count:,} readings have a later one for the same time, which is kept.",
    "resets": "a register starts again {count:,} times. Those intervals are gaps.",
    "in a repeated hour": "an hour is repeated where clocks go back, and both are counted. To "
    f"place them, name the zone with {setting('timezone', 'Europe/Berlin')}.",
    "in a skipped hour": "{count:,} readings lie in an hour that the clocks skip, and are added to "
    f"the next. If the file keeps another clock, name it with {setting('clock', 'UTC')}.",
}


def read_channels(paths: Sequence[Path], data: Data, notice: Notice) -> list[Channel]:
    stems, channels = Counter(map(_stem, paths)), []
    for path in paths:
        meter = _stem(path)
        if stems[meter] > 1:  # as in home1/export.csv and home2/export.csv
            meter = f"{path.resolve().parent.name}/{meter}"
        source = Source(str(path), meter, data, notice)
        own = _read(path, source, 0)
        if not any(len(channel.values) for channel in own):
            raise source.fault("it holds no readings. Export it again, or leave it out.")
        faults = sum((channel.faults for channel in own if channel.faults), Counter[str]())
        for fault in filter(faults.get, WARNINGS):
            notice(f"{path}: {WARNINGS[fault].format(count=faults[fault])}")
        channels += [replace(c, file=str(path)) if c.file != str(path) else c for c in own]
    return channels


def _stem(path: Path | PurePosixPath) -> str:
    return PurePosixPath(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def _read(path: Path, source: Source, depth: int) -> list[Channel]:
    try:
        if not path.is_file() and path.exists():
            raise source.fault(f"it is not a file. For a folder, write {path}/*.csv.")
        check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            head = file.read(4096)
        if head.startswith((b"PK", b"\x1f\x8b")) and path.suffix.lower() not in WORKBOOKS:
            return list(_unpacked(path, head, source, depth))
        if head.startswith(b"PAR1") and (header := stored_header(path)):
            return read_stored(path, header, source)
        encoding = "utf-16" if head.startswith(UTF16_MARKS) else "utf-8-sig"
        text = codecs.decode(head, encoding, "replace")
        if text.lstrip().startswith("<"):
            return read_green_button(path, source)
        if opening := nem.OPENING.search(text):
            return nem.read_nem(path, encoding, next(filter(None, opening.groups())), source)
        return read_table(path, source)
    except DAMAGE as error:
        cause = str(error).partition("\n")[0][:200]
        raise source.fault(f"it is damaged or locked ({cause}). Export it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {source.name}: {error.strerror}. Check the path.") from None
    except UserError as error:
        # The readers of tables name the unpacked copy, and the options of `covey predict`.
        text = str(error).replace(str(path), source.name) if depth else str(error)
        raise UserError(text.replace("to predict: ", "to import: ")) from None


def _unpacked(path: Path, head: bytes, source: Source, depth: int) -> Iterator[Channel]:
    if depth >= MAX_DEPTH:
        raise source.fault(f"archives are nested over {MAX_DEPTH} deep. Unpack them first.")
    # An inner archive may not multiply the outer one's allowance.
    most = min(MAX_BYTES, max(SMALL, MAX_RATIO * path.stat().st_size)) if not depth else SMALL

    def check(size: int) -> None:
        if size > most:
            raise source.fault(f"it expands to over {most >> 20:,} MB. Unpack it first.")

    def read(member: IO[bytes] | gzip.GzipFile, name: str, own: Source) -> list[Channel]:
        with tempfile.TemporaryDirectory() as folder:  # a member's own path is never used
            copy = Path(folder) / f"member{PurePosixPath(name).suffix[:10]}"
            with copy.open("wb") as file:
                shutil.copyfileobj(member, file)
            return _read(copy, own, depth + 1)

    if not head.startswith(b"PK"):
        with gzip.open(path) as stream:
            check(stream.seek(most + 1))
            stream.seek(0)
            yield from read(stream, path.stem, source)
        return
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if _is_export(member)]
        if len(members) > MAX_MEMBERS:
            raise source.fault(f"it holds over {MAX_MEMBERS:,} files. Split it.")
        check(sum(member.file_size for member in members))  # zipfile reads no more than is declared
        for member in members:
            inner = PurePosixPath(member.filename)
            meter = str(inner.with_name(_stem(inner))) if len(members) > 1 else source.meter
            with archive.open(member) as file:
                own = replace(source, name=f"{source.name}/{inner}", meter=meter)
                yield from read(file, inner.name, own)


def _is_export(member: zipfile.ZipInfo) -> bool:
    path = PurePosixPath(member.filename.lower())
    hidden = any(part.startswith(("__macosx", "._", ".ds_", "readme")) for part in path.parts)
    return bool(member.file_size and path.name) and not hidden and path.suffix not in ENCLOSURES
