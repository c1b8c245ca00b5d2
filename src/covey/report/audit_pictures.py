"""A guess beside the truth: images for image data, and cells for a table's rows."""

import base64
import struct
import zlib

import numpy as np
from markupsafe import Markup

from covey.core.wire import Array
from covey.report.story import Table
from covey.trust.audit.findings import Picture

SIDES = ("Best guess", "Nearest true row", "The data's mean")


def figure(picture: Picture) -> Table:
    title = f"From {picture.title}: {'recovered' if picture.recovered else 'not recovered'}"
    sides = picture.guess, picture.truth, picture.mean
    if not picture.columns:
        return Table(title, SIDES, [list(map(_image, SIDES, sides))])
    rows = [
        (column, Markup("<mark>{}</mark>").format(guess) if guess == truth else guess, truth, mean)
        for column, guess, truth, mean in zip(picture.columns, *sides, strict=True)
    ]
    right, luck = (int((side == picture.truth).sum()) for side in (picture.guess, picture.mean))
    count = f"The guess has {right} of {len(rows)} cells right, as marked. The mean has {luck}."
    return Table(f"{title}. {count}", ("Column", *SIDES), rows)


def _image(label: str, values: Array) -> Markup:
    png = base64.b64encode(_png(values)).decode()
    return Markup('<img alt="{}" src="data:image/png;base64,{}">').format(label, png)


def _png(values: Array) -> bytes:
    """Eight-bit RGB, which takes too few lines to be worth an imaging library."""
    height, width = values.shape[:2]
    pixels = np.rint(255 * np.broadcast_to(values, (height, width, 3))).astype(np.uint8)
    chunks = (
        b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND",
    )
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
