from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import hospitals, summing, table_job

import covey
from covey.aggregate.tally import sketch
from covey.aggregate.tally.follow import Item, answer, answers
from covey.aggregate.tally.lead import Tally
from covey.core.errors import ProtocolError
from covey.core.task import Contribution, Query, chunks
from covey.runtime.host import Host

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=64)


class Texts:
    def __init__(self, counts):
        self.items = [{Item(0, "t", t.lower(), t): n for t, n in site.items()} for site in counts]

    def blocks(self, query, group):
        return chunks(group.nodes, 2)

    def contribute(self, query, block):
        key, nodes = block.shared_key, len(self.items)
        return Contribution.stack(
            [answer(query, self.items[n], 5, key, n, nodes) for n in block.nodes]
        )


@given(st.lists(st.dictionaries(TEXTS.map(str.lower), st.integers(1, 9)), min_size=3, max_size=9))
def test_common_texts_come_out_with_their_pooled_counts(sites):
    pooled = sum(map(Counter, sites), Counter())
    with summing(Texts(sites), len(sites), privacy={"group": 6}) as sums:
        sums.share_key()
        entries = (tally := Tally(sums, "t", {}, set())).count()
        common = [entry for entry in entries if entry.count >= 5]
        found = dict(zip(tally.reveal(common), (entry.count for entry in common), strict=True))
    assert sorted(entry.count for entry in entries) == sorted(pooled.values())
    assert found == {text: count for text, count in pooled.items() if count >= 5}


def test_the_table_grows_until_it_lists_everything():
    sites = [{f"{site}-{n}": 1 for n in range(900)} for site in range(3)]
    with summing(Texts(sites), 3) as sums:
        sums.share_key()
        assert len(Tally(sums, "t", {}, set()).count()) == 2700


def test_an_overfull_table_lists_nothing_rather_than_part():
    assert sketch.peel(sketch.build({(0, n, n, n): 1 for n in range(100)}, 8)) is None


@pytest.mark.parametrize("claim", [5, 6, 4 + 2**30])
def test_lying_about_a_rare_texts_count_reveals_noise(claim, monkeypatch):
    totals = []
    with summing(Texts([{"secret": 3}, {"secret": 1}, {}]), 3, full_protocol=True) as sums:
        sums.share_key()
        (entry,) = (tally := Tally(sums, "t", {}, set())).count()
        with pytest.raises(covey.StoppedError, match="rare text"):
            tally.reveal([entry])
        total = sums.total
        monkeypatch.setattr(sums, "total", lambda *a: totals.append(total(*a)) or totals[-1])
        with pytest.raises(ProtocolError):
            tally.reveal([replace(entry, count=claim)])
    padding = totals[0].parts["texts"].view(np.uint64)[0, 12:] >> 32  # zeros, if it showed through
    assert len(set(padding.tolist())) > 0.9 * len(padding)


def test_no_rare_text_and_no_sites_count_crosses_the_wire(tmp_path, monkeypatch):
    tables, handle, wire = hospitals(), Host.handle, []
    tables["h0"][0, "ward"] = "isolation"
    tables["h1"] = tables["h1"].with_columns(research_flag=1)

    def recording(host, request):
        wire.extend([request, (reply := handle(host, request)).encode()])
        return reply

    monkeypatch.setattr(Host, "handle", recording)
    covey.simulate(table_job(tmp_path, tables, data={"holdout": 0}), full_protocol=True)
    assert b"north" in b"".join(wire[::2])  # a common one does, in the agreed schema
    assert not [text for text in (b"isolation", b"research") if text in b"".join(wire)]
    for table in tables.values():
        assert len(table).to_bytes(8, "little") not in b"".join(wire[1::2])


def test_one_true_claim_cannot_be_spread_over_other_texts():
    arrays = {"tags": np.zeros((2, 4), np.int64), "claims": np.full((2, 1), 9)}
    with pytest.raises(ProtocolError, match="claims"):
        answer(Query("t", arrays=arrays), {}, 5, bytes(32), 0, 3)


def test_a_block_sends_what_each_of_its_nodes_would_alone():
    key, texts = bytes(32), [["a", "b"], [], ["b", "c"]]
    lists = [{Item(0, "t", text, text): 5 + node for text in own} for node, own in enumerate(texts)]
    counting = Query("t", 1, {"width": 64})
    counts = sketch.peel(sum(a["table"] for a in answers(counting, lists, 5, key, range(3), 3)))
    assert sorted(counts.values()) == [5, 7, 12]
    asked = {"tags": np.array(list(counts)), "claims": np.array(list(counts.values()))}
    for query in counting, Query("t", 2, arrays=asked):
        alone = [answer(query, items, 5, key, node, 3) for node, items in enumerate(lists)]
        np.testing.assert_equal(answers(query, lists, 5, key, range(3), 3), alone)
