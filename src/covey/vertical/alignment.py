"""Private set intersection (Kolesnikov et al. 2016), between the label holder and each host.

The label holder puts each id in one of three bins and learns that bin's pseudorandom value of it.
The host sends the values of its own ids in all three of their bins, in a secret order, and is told
which places in that order are common to all parties. No id travels, nor any hash that could be
tested against a guess.
"""

from typing import Annotated, NamedTuple

import numpy as np
import polars as pl
from pydantic import Field

from covey.core.errors import require
from covey.core.values import Section
from covey.core.wire import Array, pack_rows, parsed, unpack_rows
from covey.crypto import cuckoo, oblivious, oprf
from covey.crypto.blocks import mac_texts
from covey.crypto.keys import KEY_BYTES, derive, new_secret
from covey.crypto.masks import random_words
from covey.data.ids import shape_of
from covey.vertical.holding import MAX_IDS
from covey.vertical.seat import Seat

CHUNK = 1 << 15  # bins in a letter; a multiple of `oprf.WORD`
SUSPICIOUS = 0.05  # of the smallest file


class Aligned(NamedTuple):
    rows: Array  # of this party's ids, in its own order
    sizes: dict[str, int]  # the counts of ids that this party has learnt


class _Count(Section):
    ids: Annotated[int, Field(ge=1, le=MAX_IDS)]


async def align(seat: Seat, keys: pl.Series) -> Aligned:
    return await (_lead if seat.leads else _follow)(seat, keys)


def overlap_warning(aligned: Aligned, keys: pl.Series, party: str) -> str | None:
    if len(aligned.rows) >= SUSPICIOUS * min(aligned.sizes.values()):
        return None
    found = f"Only {len(aligned.rows):,} ids are" if len(aligned.rows) else "No id is"
    sizes = ", ".join(f"{count:,} at {name!r}" for name, count in aligned.sizes.items())
    return (
        f"{found} common to all parties, of {sizes}. At {party!r} they look like {shape_of(keys)}. "
        "Check that data.id names the same kind of id in every file, "
        "with the same prefix and leading zeros."
    )


def digests(key: bytes, texts: pl.Series) -> Array:
    return mac_texts(
        key, texts.str.join("").cast(pl.Binary).item(), texts.str.len_bytes().to_numpy()
    )


async def _lead(seat: Seat, keys: pl.Series) -> Aligned:
    tables = None
    while tables is None:
        salt = new_secret()
        items = digests(derive(salt, b"covey ids"), keys)
        tables = cuckoo.place(items, cuckoo.table_size(len(keys)))
    sizes, places = {seat.name: len(keys)}, {}
    for host in seat.cast.hosts:
        sizes[host], places[host] = await _match(seat, host, salt, items, tables)
    common = np.flatnonzero(np.all([found >= 0 for found in places.values()], axis=0))
    for host, found in places.items():
        flags = np.zeros(sizes[host], bool)
        flags[found[common]] = True
        await seat.post.send(host, "common", flags=np.packbits(flags))
    return Aligned(common, sizes)


async def _match(
    seat: Seat, host: str, salt: bytes, items: Array, tables: Array
) -> tuple[int, Array]:
    """The host's count of ids, and each own id's place in the host's order; -1 if it has none."""
    post, offer = seat.post, oblivious.Offer()
    await post.send(host, "align", {"ids": len(items)}, keys=pack_rows([salt, offer.point]))
    reply = await post.receive(host, "choices")
    count = parsed(_Count, reply.header).ids
    answers = reply.array("answers", "|u1", oprf.WIDTH, oblivious.POINT_BYTES)
    asker = oprf.Asker(salt, offer.keys(unpack_rows(answers)))
    values = np.empty((*tables.shape, 2), "<u8")
    for index, table in enumerate(tables):
        for start in range(0, len(table), CHUNK):
            # An empty bin asks about the last item, and its value is never used.
            sent, own = asker.ask(items.take(table[start : start + CHUNK], axis=0))
            values[index, start : start + CHUNK] = own
            await post.send(host, "bins", rows=sent)
            seat.watcher.progress(
                f"aligning with {host}", index * len(table) + start + len(own), tables.size
            )
    places = np.full(len(items), -1)
    for table, own in zip(tables, values, strict=True):
        reply, filled = await post.receive(host, "values"), table != cuckoo.EMPTY
        theirs = {
            "low": reply.array("low", "<u8", count),
            "high": reply.array("high", "<u4", count),
        }
        ours = pl.DataFrame(_shortened(own[filled]) | {"row": table[filled]})
        pairs = pl.DataFrame(theirs).with_row_index("place").join(ours, on="low")
        pairs = pairs.filter(pl.col("high") == pl.col("high_right"))
        places[pairs["row"].to_numpy()] = pairs["place"].to_numpy()
    return count, places


async def _follow(seat: Seat, keys: pl.Series) -> Aligned:
    post, holder = seat.post, seat.cast.holder
    request = await post.receive(holder, "align")
    count = parsed(_Count, request.header).ids
    salt, point = unpack_rows(request.array("keys", "|u1", 2, KEY_BYTES))
    choices = random_words(oprf.WIDTH, np.uint8) & 1
    answers, chosen = oblivious.choose(point, choices.tolist())
    await post.send(holder, "choices", {"ids": len(keys)}, answers=pack_rows(answers))
    await post.flush()
    order = random_words(len(keys), np.uint64).argsort()
    items = digests(derive(salt, b"covey ids"), keys).take(order, axis=0)
    owner, size = oprf.Owner(salt, choices, chosen), cuckoo.table_size(count)
    bin_keys = np.empty((oprf.PLANES, size, 2), "<u8")
    for table in range(cuckoo.TABLES):
        for start in range(0, size, CHUNK):
            part = bin_keys[:, start : start + CHUNK]
            part[:] = owner.receive(
                (await post.receive(holder, "bins")).array("rows", "<u8", *part.shape)
            )
        values = owner.evaluate(bin_keys, table * size, cuckoo.bins_of(items, table, size), items)
        await post.send(holder, "values", **_shortened(values))
    flags = (await post.receive(holder, "common")).array("flags", "|u1", -(-len(keys) // 8))
    rows = np.sort(order[np.unpackbits(flags, count=len(keys)).view(bool)])
    require(len(rows) <= count, "more ids are said to be common than the label holder has")
    return Aligned(rows, {holder: count, seat.name: len(keys)})


def _shortened(values: Array) -> dict[str, Array]:
    """96 bits: with the most ids allowed, a false match has probability 2^-44."""
    return {"low": values[:, 0].copy(), "high": values[:, 1].astype("<u4")}
