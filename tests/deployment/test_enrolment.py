"""Invitations, certificates and revocation, and the commands that manage them."""

import json
import signal
import stat
import sys
from datetime import UTC, datetime, timedelta

import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from federating import (
    PATIENCE,
    Bench,
    Consortium,
    Hooked,
    enrol,
    free_port,
    in_background,
    sites_taking_turns,
    until,
)
from support import hospitals, table_job, tensor_nodes

from covey import Job
from covey.cli import main
from covey.core.errors import ProtocolError, UserError
from covey.core.wire import Message
from covey.crypto.certificates import expiry
from covey.runtime.deployment import coordinator, federation
from covey.runtime.deployment.federation import enrolment_statement
from covey.runtime.deployment.invitation import Invitation
from covey.runtime.network import dialer, switchboard

DAY = timedelta(days=1)


@pytest.fixture
def bench(tmp_path):
    with Bench(tmp_path) as bench:
        bench.listen()
        yield bench


@pytest.fixture
def covey(monkeypatch, capsys, tmp_path):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["covey", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return call


def states(bench):
    return {party.name: party.state for party in bench.federation.parties()}


def refused(bench, home):
    error = bench.failure(home)
    assert isinstance(error, UserError), error
    return str(error)


def test_an_invitation_works_once(bench):
    invitation = bench.invite("a")
    first = bench.home(invitation)
    bench.connect(first)
    assert "already used. Ask for a new one" in refused(bench, bench.home(invitation))
    assert bench.federation.parties()[0].identity == first.identity.public
    assert bench.board.connected() == {"a"}


def test_a_site_whose_answer_was_lost_may_enrol_again(bench):
    home = bench.home(bench.invite("a"))
    bench.federation.certify(home.credentials().certificate, home.petition())
    bench.connect(home)


def test_an_expired_invitation_is_refused_by_both_clocks(bench):
    invitation = bench.invite("a", -DAY / 2)
    with pytest.raises(UserError, match=r"expired on \d+-.* Ask for a new one"):
        bench.home(invitation)
    edited = invitation.model_copy(update={"expires": datetime.now(UTC) + DAY})
    assert "invitation expired on" in refused(bench, bench.home(edited))
    assert states(bench) == {"a": "expired"}


@pytest.mark.parametrize(("first", "second"), [("a", "a"), ("Ärzte", "ärzte")])
def test_a_new_invitation_cancels_the_earlier_one(bench, first, second):
    earlier, later = bench.invite(first), bench.invite(second)
    assert "Use the latest invitation" in refused(bench, bench.home(earlier))
    bench.connect(bench.home(later))
    assert states(bench) == {second: "enrolled"}
    with pytest.raises(UserError, match="revoke it first"):
        bench.invite(first)


def test_an_invitations_key_cannot_connect(bench):
    home = bench.home(bench.invite("a"))
    home.petition = lambda: None
    assert "belongs to no member" in refused(bench, home)


def test_a_withdrawn_invitation_is_refused(bench):
    invitation = bench.invite("Ärzte")
    bench.federation.revoke("ärzte")
    assert "was revoked" in refused(bench, bench.home(invitation))


def test_a_revoked_member_is_hung_up_on_and_its_keys_never_work_again(bench):
    home = bench.enrolled("a")
    member = bench.connect(home)
    bench.federation.revoke("a")
    bench.board.recheck()
    assert "was revoked" in str(in_background(member.next).exception(PATIENCE))
    invitation = bench.invite("a")
    assert "new --home" in refused(bench, bench.home(invitation, folder=home.folder))
    bench.connect(bench.home(invitation))
    assert "belongs to no member" in refused(bench, home)


def test_a_site_that_is_revoked_mid_run_is_told_and_the_rest_finish(covey, tmp_path, monkeypatch):
    monkeypatch.setattr(switchboard, "GRACE", 0.1)
    monkeypatch.setattr(coordinator, "DELIVERY_SECONDS", 0.5)
    net, nodes = torch.nn.Linear(6, 3), dict(zip("abcde", tensor_nodes([20] * 5), strict=True))
    job = Job(model=net, training={"rounds": 3}, privacy={"pairs": False})
    consortium = Consortium(tmp_path, nodes, "pairs = false")

    def revoke():
        covey("revoke", "fed", "e")
        assert "was revoked" in str(joins.pop("e").exception(PATIENCE))

    with sites_taking_turns():
        joins = {name: consortium.join(name, model=net) for name in nodes}
        run = consortium.serve(job, watcher=Hooked({1: revoke})).result(PATIENCE)
        assert all(joined.result(PATIENCE).model for joined in joins.values())
    assert [line["nodes"] for line in run.history] == [5, 4, 4]
    assert not list(consortium.home("e").rglob("*.safetensors"))


def test_a_certificate_renews_on_connecting_and_while_idle(bench, monkeypatch):
    monkeypatch.setattr(dialer, "REDIAL_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(federation, "CERTIFICATE_LIFE", 10 * DAY)
        home = bench.enrolled("a")
        first = home.credentials()
        bench.connect(home)
        assert home.credentials().certificate != first.certificate
    until(lambda: expiry(home.credentials().certificate) > datetime.now(UTC) + 300 * DAY)
    assert home.credentials().key == first.key
    assert bench.federation.parties()[0].expires > datetime.now(UTC) + 300 * DAY


def test_an_expired_certificate_is_named_and_a_new_invitation_mends_it(bench, monkeypatch):
    invitation = bench.invite("a")
    with monkeypatch.context() as patch:
        patch.setattr(federation, "CERTIFICATE_LIFE", -DAY / 2)
        home = enrol(bench.federation, bench.home(invitation))
    assert "certificate expired on" in refused(bench, home)
    assert states(bench) == {"a": "expired"}
    bench.connect(bench.home(bench.invite("a"), folder=home.folder))


def test_a_renewal_cannot_change_keys_and_no_one_takes_anothers(bench):
    a, b, certify = bench.enrolled("a"), bench.home(bench.invite("b")), bench.federation.certify
    with pytest.raises(ProtocolError, match="keep the member's keys"):
        certify(a.credentials().certificate, b.petition())
    ticket, header = b.credentials().certificate, b.petition().header
    with pytest.raises(ProtocolError, match="signature"):
        certify(ticket, Message("certify", header | {"identity": a.identity.public.hex()}))
    b.identity = a.identity
    with pytest.raises(ProtocolError, match="another member's"):
        certify(ticket, b.petition())
    assert states(bench) == {"a": "enrolled", "b": "invited"}


def weak_request():
    builder = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    signed = builder.sign(ec.generate_private_key(ec.SECP224R1()), hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM).decode()


def test_a_malformed_petition_uses_up_nothing(bench):
    home = bench.home(bench.invite("a"))
    ticket, good = home.credentials().certificate, home.petition().header
    text = good["request"]
    signed = range(45, 180)
    flipped = [text[:n] + "AB"[text[n] == "A"] + text[n + 1 :] for n in signed]
    headers = [{}, good | {"identity": "00" * 32}, good | {"request": 1}]
    for request in ["", "junk", weak_request(), *flipped]:
        signature = home.identity.sign(enrolment_statement(request)).hex()
        headers.append(good | {"request": request, "signature": signature})
    for header in headers:
        with pytest.raises(ProtocolError):
            bench.federation.certify(ticket, Message("certify", header))
    bench.connect(home)


def test_a_site_keeps_only_a_certificate_for_its_own_key(bench):
    home, other = bench.home(bench.invite("a")), bench.enrolled("b")
    for certificate in ("junk", other.credentials().certificate):
        with pytest.raises(ProtocolError, match="not this site's"):
            home.granted(Message("certificate", {"certificate": certificate}))


@pytest.mark.parametrize("name", ["tls.key", "identity.key"])
@pytest.mark.parametrize("content", [None, b"", b"x" * 32])
def test_a_lost_or_damaged_key_is_named_and_never_replaced(bench, name, content):
    path = bench.enrolled("a").folder / name
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(UserError, match="damaged or lost"):
        bench.home(None, folder=path.parent)
    assert path.exists() == (content is not None)


def test_a_home_serves_one_member(bench):
    home = bench.enrolled("a")
    with pytest.raises(UserError, match=r"belongs to 'a'.*new --home"):
        bench.home(bench.invite("b"), folder=home.folder)
    with pytest.raises(UserError, match="not enrolled"):
        bench.home(None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_invitation_survives_windows(bench, tmp_path, encoding):
    invitation, path = bench.invite("Ärzte"), tmp_path / "a.invite"
    path.write_text(invitation.model_dump_json(indent=2), encoding, newline="\r\n")
    assert Invitation.read(path) == invitation


def test_a_damaged_invitation_is_named(bench, tmp_path):
    good, path = bench.invite("a").model_dump(mode="json"), tmp_path / "a.invite"
    texts = ["", "[]", "[" * 50_000, json.dumps(good)[:-40]]
    texts.append(json.dumps(good | {"key": bench.invite("b").key}))
    for field in ("authority", "certificate", "key"):
        texts.append(json.dumps(good | {field: good[field][:100] + good[field][108:]}))
    for text in texts:
        path.write_text(text)
        with pytest.raises(UserError, match="not a whole invitation"):
            Invitation.read(path)
    path.write_text(json.dumps(good | {"format": 2}))
    with pytest.raises(UserError, match="newer Covey"):
        Invitation.read(path)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("init fed --host localhost", "not empty"),
        ("init new --host 0.0.0.0", "that sites can dial"),
        ("init new --host fl.example:8443", "without a port"),
        ("init new --host fe80::1%lo", "that sites can dial"),
        ("init new --host localhost --port 70000", "1 to 65535"),
        ("init new --host localhost --bind a/b", "not an address"),
        ("invite nowhere a --out a.invite", "covey init"),
        ("invite fed ../a --out a.invite", "cannot name a site"),
        ("invite fed a² --out a.invite", "cannot name a site"),
        ("invite fed a --out fed/authority.key", "already exists"),
        ("invite fed a --out a.invite --days 0", "--days"),
        ("invite fed a --out a.invite --address other.example:1", "would not cover"),
        ("revoke fed nort", "Did you mean 'north'"),
        ("status .", "neither a federation"),
        ("join north.invite --home home --address nowhere", "HOST:PORT"),
        ("join north.invite --home home", "--data"),
        ("join missing.invite --home home", "Cannot read"),
    ],
)
def test_a_mistaken_command_names_its_remedy(covey, command, words):
    covey("init", "fed", "--host", "127.0.0.1", "--port", free_port())
    covey("invite", "fed", "north", "--out", "north.invite")
    status, said = covey(*command.split())
    assert (status, words in said) == (2, True), said


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("federation.json", '{"hosts": ["a",], "port": 1}', "not a JSON object"),
        ("federation.json", '{"port": 1}', "hosts"),
        ("federation.json", '{"format": 2}', "newer Covey"),
        ("authority.key", "", "Restore"),
    ],
)
def test_a_damaged_federation_is_named(covey, tmp_path, name, content, words):
    covey("init", "fed", "--host", "127.0.0.1")
    (tmp_path / "fed" / name).write_text(content)
    status, said = covey("status", "fed")
    assert (status, words in said) == (2, True), said


def test_status_lists_the_members(covey):
    covey("init", "fed", "--host", "127.0.0.1,localhost")
    for name in ("a", "b", "दिल्ली"):
        assert covey("invite", "fed", name, "--out", f"{name}.invite")[0] == 0
    covey("revoke", "fed", "b")
    members = json.loads(covey("status", "fed", "--json")[1])["members"]
    assert [member["state"] for member in members] == ["invited", "revoked", "invited"]
    assert "revoked" in covey("status", "fed")[1]


def test_secrets_and_data_stay_where_they_belong_and_collaborators_hold_nothing_up(covey, tmp_path):
    tables = {name: t.rename({"ward": "secret_ward"}) for name, t in hospitals(3).items()}
    job, consortium = table_job(tmp_path, tables), Consortium(tmp_path, tables)
    for name in ("helping", "absent"):
        covey("invite", "fed", name, "--collaborator", "--out", f"{name}.invite")
    heard = Hooked()
    helping = consortium.join("helping", watcher=heard)
    run, _ = consortium.run(job, Hooked({1: lambda: until(lambda: "Connected" in heard)}))
    assert (run.summary["sites"], helping.result(PATIENCE).folder) == (3, None)
    members = json.loads(covey("status", "fed", "--json")[1])["members"]
    assert (members[-1]["role"], members[-1]["state"]) == ("collaborator", "enrolled")

    homes = [consortium.home(name) for name in [*tables, "helping"]]
    private = [path for folder in (consortium.fed, *homes) for path in folder.glob("*.key")]
    assert len(private) == 9
    private += [*tmp_path.rglob("*.db"), tmp_path / "helping.invite", consortium.fed, *homes]
    assert not [path for path in private if stat.S_IMODE(path.stat().st_mode) & 0o077]

    kept = [p for name in ("fed", "run") for p in (tmp_path / name).rglob("*") if p.is_file()]
    everything = b"".join(path.read_bytes() for path in kept)
    assert everything.count(b"BEGIN PRIVATE KEY") == 1  # the authority's
    for home in homes:
        seed, pem = (home / "identity.key").read_bytes(), (home / "tls.key").read_bytes()
        number = serialization.load_pem_private_key(pem, None).private_numbers().private_value
        for secret in (seed, number.to_bytes(32), pem.splitlines()[2]):
            assert secret not in everything
            assert secret.hex().encode() not in everything

    allowed = {"time", "event", "address", "run", "site", "sites", "round", "nodes", "seconds"}
    for folder in (consortium.fed, *homes):
        text = (folder / "log.jsonl").read_text()
        assert {key for line in text.splitlines() for key in json.loads(line)} <= {
            *allowed,
            "state",
        }
        assert not any(word in text for word in ("secret_ward", "north", "sick"))
