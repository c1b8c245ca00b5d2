"""The full protocol with nodes that fail, and with a coordinator that lies."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from support import Heard, Vectors, summing, tensor_nodes

import covey
from covey.aggregate.attempt import Attempt, ShortfallError
from covey.aggregate.encoding import Encoding, Part, Scale
from covey.aggregate.journal import Journal
from covey.aggregate.masked.lead import lead
from covey.aggregate.masked.statements import Advert, pair_masks
from covey.core.errors import ProtocolError
from covey.core.task import TRAIN, Query
from covey.core.wire import Message
from covey.crypto.keys import KeyPair, new_secret
from covey.runtime.simulator import FullProtocol

STEPS = ["masked", "share", "mask", "confirm", "unmask"]
SIZE = 2000


def vectors(nodes):
    return Vectors(np.random.default_rng(0).integers(-999, 999, (nodes, SIZE)).astype("f4"))


@pytest.fixture
def meddle(monkeypatch):
    """Routes each request through `change(link, node, request)`; None loses it."""
    exchange, transcript = FullProtocol.exchange, []

    def install(change=lambda link, node, request: request):
        def meddling(link, requests, most=0):
            for node, request in requests.items():
                if (request := change(link, node, request)) is not None:
                    for _, reply in exchange(link, {node: request}):
                        transcript.append((node, request, reply))
                        yield node, reply

        monkeypatch.setattr(FullProtocol, "exchange", meddling)
        return transcript

    return install


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("nodes", "failing"), [(4, {1}), (9, {0}), (9, {2, 5}), (9, {0, 1, 2, 3})])
def test_failures_at_any_step_give_the_exact_sum_or_a_clean_stop(
    meddle, nodes, failing, step, restart
):
    def fail(link, node, request):
        if node in failing and request.kind == step:
            if restart:
                link.host(node).rest()
            else:
                gone.add(node)
        return None if node in gone else request

    values, gone = vectors(nodes), set()
    with summing(values, nodes, full_protocol=True) as sums:
        values.total(sums)
        meddle(fail)
        (group,) = sums.plan.everyone
        left = set(range(nodes)) - (set() if restart and step == "masked" else failing)
        counted = set(range(nodes)) if step in ("confirm", "unmask") else group.whole(left)
        if len(left) >= group.threshold and len(counted) >= group.fewest:
            total = values.total(sums, 2)
            assert total.counted == counted
            np.testing.assert_array_equal(total.parts["v"], values.expected(counted))
        else:
            with pytest.raises(covey.StoppedError, match=f"site{min(failing)}.*resumes"):
                values.total(sums, 2)


def test_a_deterministic_sum_waits_for_every_node(meddle):
    meddle(lambda link, node, request: None if node == 3 else request)
    values = vectors(12)
    with summing(values, 12, True) as sums, pytest.raises(covey.StoppedError, match="site3"):
        values.total(sums, name="means")


def test_uploads_are_uniform_and_fresh_each_time(meddle):
    values, transcript = Vectors(np.full((4, SIZE), 7, "f4")), meddle()
    for _ in range(2):
        with summing(values, 4, full_protocol=True) as sums:
            values.total(sums)
    uploads = [reply.arrays["narrow"] for _, _, reply in transcript if reply.kind == "upload"]
    assert len({upload.tobytes() for upload in uploads}) == len(uploads) == 16
    assert stats.chisquare(np.bincount(np.concatenate(uploads).view(np.uint8))).pvalue > 1e-9


class Liar:
    """A coordinator that runs attempts of its own choosing, and notes what nodes refuse."""

    def __init__(self, sums, transcript):
        self.link, self.plan, self.transcript = sums._hider, sums.plan, transcript
        self.number = 0

    def attempt(self, name=TRAIN, round=1, exponent=0, number=None, absent=()):
        self.number = number or self.number + 1
        query = Query(name, round, arrays={"model": np.zeros(3)})
        group = self.plan.groups(Query(name, 1))[0]
        parts, scales = {"v": Part("update", (SIZE,))}, {"v": Scale(32, exponent)}
        encoding = Encoding(parts, scales, len(group.members))
        attempt = Attempt(self.number, query, group, encoding, dict.fromkeys(absent, "left out"))
        self.transcript.clear()
        return lead(self.link, self.plan.manifest, attempt)

    def is_refused(self, why, **attempt):
        with pytest.raises(ShortfallError):
            self.attempt(**attempt)
        replies = [reply for _, _, reply in self.transcript]
        assert not [reply for reply in replies if reply.kind == "opened"]
        return any(why in reply.header.get("reason", "") for reply in replies)


@pytest.fixture
def liar(meddle, monkeypatch):
    monkeypatch.setattr("covey.aggregate.masked.lead.verify", lambda *_: None)
    with summing(vectors(10), 10, full_protocol=True) as sums:
        yield Liar(sums, meddle())


def rewrite(step, **changes):
    def change(link, node, request):
        if request.kind != step:
            return request
        arrays = {name: np.array(f(request.arrays[name])) for name, f in changes.items()}
        return replace(request, arrays=request.arrays | arrays)

    return change


def test_keys_must_be_signed_by_the_roster(liar, meddle):
    meddle(rewrite("share", rows=lambda rows: np.vstack([rows[:-1], rows[-1] ^ 1])))
    assert liar.is_refused("signature does not match")
    assert liar.is_refused("keys were replaced")


def test_too_few_keys_are_refused(liar, meddle):
    meddle(rewrite("share", rows=lambda rows: rows[:5], nodes=lambda nodes: nodes[:5]))
    assert liar.is_refused("too few nodes sent keys")


def test_a_victim_cannot_be_shown_fewer_peers(liar, meddle):
    fewer = rewrite("share", rows=lambda rows: rows[:8], nodes=lambda nodes: nodes[:8])
    meddle(lambda link, node, request: fewer(link, node, request) if node == 0 else request)
    attempt = Attempt(
        1, Query(TRAIN, 1), liar.plan.everyone[0], Encoding({}, {"v": Scale(32, 0)}, 10)
    )
    keys = dict(liar.link.exchange(dict.fromkeys(range(10), attempt.opening("masked"))))
    rows = np.vstack([keys[node].arrays["rows"] for node in range(10)])
    request = Message("share", arrays={"nodes": np.arange(10), "rows": rows})
    shares = dict(liar.link.exchange(dict.fromkeys(range(10), request)))
    inbox = np.stack([shares[node].arrays["rows"][0] for node in range(8)])
    ((_, reply),) = liar.link.exchange({0: Message("mask", arrays={"rows": inbox})})
    assert "another list of keys" in reply.header["reason"]


def test_nodes_outside_the_cohort_cannot_be_packed_in():
    with summing(vectors(20), 20, True, model="mlp", training={"cohort": 4, "rounds": 5}) as sums:
        (group,) = sums.plan.groups(query := Query(TRAIN, 1))
        outsider = min(set(range(20)) - set(group.members))
        attempt = Attempt(1, query, group, Encoding({}, {"v": Scale(32, 0)}, 4))
        for round, why in (1, "not in the round's cohort"), (6, "not one of the job's"):
            opening = replace(attempt, query=Query(TRAIN, round)).opening("masked")
            assert why in dict(sums._hider.exchange({outsider: opening}))[outsider].header["reason"]


@pytest.mark.parametrize(
    "differ",
    [
        lambda opening: replace(opening, arrays={"model": np.ones(3)}),
        lambda opening: replace(opening, header=opening.header | {"round": 2}),
        lambda opening: replace(opening, header=opening.header | {"attempt": 77}),
        lambda opening: replace(opening, header=opening.header | {"scales": {"v": [32, 9]}}),
    ],
    ids=["model", "round", "attempt", "scale"],
)
def test_nodes_that_were_told_different_things_cannot_be_summed(liar, meddle, differ):
    meddle(lambda link, node, r: differ(r) if (node, r.kind) == (3, "masked") else r)
    assert liar.is_refused("signature does not match")


def test_a_node_is_not_counted_without_its_mate(liar, meddle):
    meddle(rewrite("confirm", nodes=lambda nodes: nodes[1:]))
    assert liar.is_refused("without its mate")


def test_one_pair_is_too_few_to_count(liar, meddle):
    meddle(rewrite("confirm", nodes=lambda _: sorted(liar.plan.units[0])))
    assert liar.is_refused("too few nodes would be summed")


def test_a_deterministic_sum_cannot_leave_a_pair_out(liar):
    assert liar.is_refused("every node", name="means", absent=liar.plan.units[0])


def test_telling_half_the_nodes_that_a_pair_dropped_gets_no_share(liar, meddle):
    without = rewrite("confirm", nodes=lambda nodes: np.setdiff1d(nodes, liar.plan.units[0]))
    meddle(lambda link, node, request: without(link, node, request) if node % 2 else request)
    assert liar.is_refused("signature does not match")


@pytest.mark.parametrize(
    ("pick", "why"), [([0, 1, 2, 3, 4], "too few nodes signed"), ([0] * 6, "rising order")]
)
def test_unmasking_needs_a_threshold_of_different_signers(liar, meddle, pick, why):
    meddle(rewrite("unmask", rows=lambda rows: rows[pick], nodes=lambda nodes: nodes[pick]))
    assert liar.is_refused(why)


def test_a_node_signs_one_set_an_attempt(liar):
    liar.attempt()
    confirm = Message("confirm", arrays={"nodes": np.sort(np.concatenate(liar.plan.units[1:]))})
    assert {r.kind for _, r in liar.link.exchange(dict.fromkeys(range(10), confirm))} == {"refused"}


def test_a_published_sum_is_redone_only_for_the_same_nodes_and_only_a_few_times(liar):
    liar.attempt()
    assert liar.is_refused("published for other nodes", absent=liar.plan.units[0])
    for exponent in (1, 2, 3, 0):
        liar.attempt(exponent=exponent)
    assert liar.is_refused("redone too often", exponent=4)


def test_an_attempt_number_is_used_once(liar):
    liar.attempt(number=5)
    assert liar.is_refused("used before", number=5, round=2)


def test_a_repeated_request_gets_identical_bytes(liar, meddle):
    def twice(link, node, request):
        first.append(link.host(node).handle(request.encode()).encode())
        return request

    first, transcript = [], meddle(twice)
    liar.attempt()
    assert first == [reply.encode() for _, _, reply in transcript]


def test_a_masked_node_does_not_answer_a_plain_request(liar):
    attempt = Attempt(
        1, Query(TRAIN, 1), liar.plan.everyone[0], Encoding({}, {"v": Scale(32, 0)}, 10)
    )
    assert liar.link.host(0).handle(attempt.opening("plain").encode()).kind == "refused"


def test_a_false_share_never_gives_a_wrong_sum(liar, monkeypatch):
    exchange = FullProtocol.exchange

    def corrupting(link, requests, most=0):
        for node, reply in exchange(link, requests):
            bad = (node, reply.kind) == (0, "opened")
            yield node, replace(reply, arrays={"rows": reply.arrays["rows"] ^ 1}) if bad else reply

    monkeypatch.setattr(FullProtocol, "exchange", corrupting)
    with pytest.raises(ProtocolError):
        liar.attempt()


def test_the_journal_keeps_its_promises_across_a_restart(tmp_path):
    before = Journal(b"job", tmp_path / "journal.db")
    before.begin(7, Query(TRAIN, 3))
    before.publish(Query(TRAIN, 3), b"v", [0, 1, 2, 3])
    before.keep_key(b"first")
    before.close()
    after = Journal(b"job", tmp_path / "journal.db")
    with pytest.raises(ProtocolError, match="used before"):
        after.begin(7, Query(TRAIN, 3))
    with pytest.raises(ProtocolError, match="other nodes"):
        after.check(Query(TRAIN, 3), b"v", [0, 1, 4, 5])
    with pytest.raises(ProtocolError, match="another model"):
        after.begin(8, Query(TRAIN, 3, {"lr": 1.0}))
    with pytest.raises(ProtocolError, match="already has a shared key"):
        after.keep_key(b"second")
    after.close()


def test_an_alias_of_an_honest_key_does_not_cancel_a_mask():
    victim, honest = KeyPair(new_secret()), KeyPair(new_secret()).public
    alias = honest[:-1] + bytes([honest[-1] ^ 0x80])
    assert victim.agree(alias, b"") == victim.agree(honest, b"")
    peers = {0: Advert(b"", honest, b""), 2: Advert(b"", alias, b"")}
    added, subtracted = pair_masks(1, victim, peers, b"context")
    assert added != subtracted


def test_outside_training_a_bad_value_shows_without_its_site(meddle):
    values, transcript = vectors(6), meddle()
    values.values[2, 0] = np.nan
    with summing(values, 6, True) as sums, pytest.raises(covey.UserError, match="At some site"):
        values.total(sums, name="means")
    assert "refused" not in {reply.kind for _, _, reply in transcript}


def test_nodes_that_were_dealt_different_keys_cannot_be_summed(liar):
    for node in range(10):
        liar.link.host(node).member.journal.keep_key(bytes([node]) * 32)
    assert liar.is_refused("another list of keys")
    assert "upload" not in {reply.kind for _, _, reply in liar.transcript}


def test_a_redo_that_has_lost_a_node_skips_the_round_and_not_the_run(meddle):
    def leave_after_the_probe(link, node, request):
        openings.extend([node] * (request.kind == "masked"))
        return None if node == 0 and openings.count(0) > 1 else request

    openings, nodes, heard = [], tensor_nodes([9] * 8), Heard()
    meddle(leave_after_the_probe)
    job = covey.Job(model=torch.nn.Linear(6, 3), training={"rounds": 3, "lr": 0.1})
    run = covey.simulate(job, nodes, full_protocol=True, watcher=heard)
    assert [line["nodes"] for line in run.history] == [0, 6, 6]
    assert "could not be redone without site '0'" in heard
