"""The gRPC link on loopback: what it carries, what it refuses, and how it words each failure."""

import contextlib
import queue
import socket
import ssl
from dataclasses import replace
from datetime import timedelta

import grpc
import numpy as np
import pytest
import torch
from federating import (
    PATIENCE,
    RUN,
    Bench,
    Consortium,
    Hooked,
    Proxy,
    bare_call,
    enrol,
    free_port,
    in_background,
    sites_taking_turns,
    until,
)
from support import assert_same_weights, hospitals, table_job, tensor_nodes

import covey
from covey.core.errors import ProtocolError, StoppedError, UserError
from covey.core.wire import PREFIX, VERSION, Message, decode
from covey.crypto.certificates import Authority, TlsKey
from covey.runtime.deployment import federation
from covey.runtime.deployment.home import Home
from covey.runtime.network import dialer, frames, switchboard
from covey.runtime.network.diagnosis import diagnose
from covey.runtime.network.dialer import Credentials
from covey.runtime.network.link import NetworkLink

PING = Message("ping")
DAY = timedelta(days=1)


def has_ipv6():
    with contextlib.suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


needs_ipv6 = pytest.mark.skipif(not has_ipv6(), reason="there is no IPv6 loopback")


@pytest.fixture
def closed(tmp_path):
    with Bench(tmp_path) as bench:
        yield bench


@pytest.fixture
def bench(closed):
    closed.listen()
    return closed


def blob(size):
    return Message("blob", arrays={"b": np.random.default_rng(0).integers(0, 256, size, np.uint8)})


def echoes(bench, name, member, message=PING):
    asked = bench.ask(**{name: message})
    bench.answer(member)
    return asked.result(PATIENCE)[name].encode() == message.encode()


def proxied(bench, target=None, idle=None):
    return bench.enter_context(contextlib.closing(Proxy(target or bench.port, idle)))


def events(bench):
    return [line["event"] for line in bench.log]


class Rogue:
    """An enrolled member that writes its own frames."""

    def __init__(self, bench, home):
        self._out, arrivals = queue.SimpleQueue(), events(bench).count("connected")
        frames_out = iter(self._out.get, None)
        self.call = bench.enter_context(bare_call(bench.port, home.credentials(), frames_out))
        bench.callback(self._out.put, None)
        until(lambda: events(bench).count("connected") > arrivals)

    def next_id(self):
        return frames.HEAD.unpack_from(next(self.call))[0]

    def send(self, *sent):
        for frame in sent:
            self._out.put(frame)

    def is_dropped(self):
        return self.call.code() != grpc.StatusCode.DEADLINE_EXCEEDED


# What it carries


@pytest.mark.parametrize("size", [0, 1, 4095, 4096, 4097, 1_000_003])
def test_a_message_of_many_chunks_crosses_both_ways(tmp_path, monkeypatch, size):
    monkeypatch.setattr(frames, "CHUNK", 4096)  # gRPC's own cap follows it
    with Bench(tmp_path) as bench:
        bench.listen()
        assert echoes(bench, "a", bench.connect(bench.enrolled("a")), blob(size))
        assert sorted(path.name for path in tmp_path.iterdir()) == ["fed", "home1"]


def test_a_request_over_the_sites_limit_is_declined_and_both_ends_hear_why(bench):
    member = bench.connect(bench.enrolled("a"), most=1 << 20)
    reply = bench.ask(a=blob(3 << 20)).result(PATIENCE)["a"]
    assert "max_message_mb" in reply.header["reason"]
    with pytest.raises(UserError, match=r"3,145,\d+ bytes.*raise max_message_mb"):
        member.next()


def test_a_model_of_many_chunks_trains_up_to_the_stated_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "CHUNK", 1 << 15)
    monkeypatch.setattr(switchboard, "GRACE", 0.1)
    net, nodes = torch.nn.Linear(600, 500), tensor_nodes([8] * 3, (600,))  # 1.2 MB
    job = covey.Job(model=net, training={"rounds": 1})
    consortium = Consortium(tmp_path, dict(zip("012", nodes, strict=True)), "max_message_mb = 2")
    with sites_taking_turns():
        run, _ = consortium.run(job, model=net)
        assert_same_weights(run.model, covey.simulate(job, nodes).model, 1e-5)

        monkeypatch.setattr(NetworkLink, "wait_for", lambda *_: set())
        consortium.set_policy("2", "max_message_mb = 1")
        served = consortium.serve(job, out=tmp_path / "again")
        joins = [consortium.join(name, model=net) for name in consortium.data]
        *others, own = (party.exception(PATIENCE) for party in (served, *joins))
    assert_says(own, UserError, "raise max_message_mb")
    assert all("'2': the message is over max_message_mb" in str(error) for error in others)


def test_training_outlasts_a_proxys_idle_timeout(closed, monkeypatch):
    monkeypatch.setattr(frames, "HEARTBEAT_MS", 100)
    closed.listen()
    proxy = proxied(closed, idle=2.0)
    member = closed.connect(closed.enrolled("a", f"127.0.0.1:{proxy.port}"))
    asked, request = closed.ask(a=PING), member.next()
    with socket.create_connection(("127.0.0.1", proxy.port), PATIENCE) as control:
        control.sendall(b"\x16")  # it then falls silent, so the proxy's timeout ends it
        assert control.recv(1) == b""
    request.answer(PING)
    assert asked.result(PATIENCE) == {"a": PING}
    assert events(closed) == ["connected"]


def test_a_reply_survives_a_cut_and_the_work_is_not_redone(bench, monkeypatch):
    monkeypatch.setattr(switchboard, "GRACE", PATIENCE)
    proxy = proxied(bench)
    member = bench.connect(bench.enrolled("a", f"127.0.0.1:{proxy.port}"))
    asked, request = bench.ask(a=PING), member.next()
    proxy.down = True
    proxy.cut()
    until(lambda: "disconnected" in events(bench))
    request.answer(Message("pong"))
    proxy.down = False
    assert asked.result(PATIENCE)["a"].kind == "pong"
    assert echoes(bench, "a", member, Message("next"))


def test_a_last_reply_arrives_though_the_member_leaves_at_once(bench):
    home = bench.enrolled("a")
    for _ in range(10):
        member = bench.connect(home)
        asked, request = bench.ask(a=PING), member.next()
        request.answer(blob(600_000))
        assert request.sent.wait(PATIENCE)
        member.close()
        assert asked.result(PATIENCE)["a"].kind == "blob"
        until(lambda: not bench.board.connected())


def test_a_stream_that_is_hung_up_on_as_it_opens_still_ends(bench):
    own = bench.enrolled("a").credentials()
    for _ in range(20):
        with bare_call(bench.port, own, [b"junk"]) as call:
            assert call.code() == grpc.StatusCode.OK


def test_a_busy_member_holds_only_the_latest_request(bench):
    member = bench.connect(bench.enrolled("a"))
    for number in range(5):
        assert not dict(bench.board.exchange({"a": Message(str(number))}, 0.05, 100))
    asked = bench.ask(a=Message("last"))
    until(lambda: member._latest and decode(member._latest.data).kind == "last")
    bench.answer(member)
    assert asked.result(PATIENCE)["a"].kind == "last"


# Names and addresses


@pytest.mark.parametrize(
    "host", ["localhost", "127.0.0.1", pytest.param("[::1]", marks=needs_ipv6)]
)
def test_a_site_may_dial_any_of_the_hosts(tmp_path, host):
    with Bench(tmp_path, ["LocalHost", "127.0.0.1", "::1", "127.0.0.1"]) as bench:
        bench.listen()
        home = bench.home(bench.invite("a"), f"{host}:{bench.port}")
        assert echoes(bench, "a", bench.connect(home))


def test_the_certificate_covers_a_name_of_70_characters(tmp_path):
    name = f"{'a' * 40}.{'b' * 21}.example"
    with Bench(tmp_path, [name, "other.example"], bind="127.0.0.1") as bench:
        bench.listen()
        own = bench.enrolled("a").credentials()
        (tmp_path / "own.pem").write_bytes(own.certificate.encode() + own.key)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.load_verify_locations(cadata=own.authority)
        tls.load_cert_chain(tmp_path / "own.pem")
        tls.set_alpn_protocols(["h2"])

        def shake_hands(host):
            with socket.create_connection(("127.0.0.1", bench.port), PATIENCE) as plain:
                tls.wrap_socket(plain, server_hostname=host).close()

        assert len(name) == 70
        shake_hands(name)
        shake_hands("other.example")
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands("third.example")


def test_sites_dial_a_proxy_that_sees_the_name_while_the_coordinator_binds_elsewhere(tmp_path):
    inner = free_port()
    with (
        contextlib.closing(Proxy(inner)) as proxy,
        Bench(tmp_path, ["localhost"], proxy.port, f"127.0.0.1:{inner}") as bench,
    ):
        bench.listen()
        assert echoes(bench, "a", bench.connect(bench.home(bench.invite("a"))))
        assert len(proxy.greetings) >= 2  # to enrol, and to connect
        assert all(b"\x00\x00\x09localhost" in hello for hello in proxy.greetings)


# Each failure has its own words


def assert_says(error, kind, *words):
    assert type(error) is kind, error
    assert all(word in str(error) for word in words), error


def test_a_closed_port(closed):
    error = closed.failure(closed.enrolled("a"), patience=0)
    assert_says(error, StoppedError, "port is closed", "covey serve", f":{closed.port}")


@needs_ipv6
def test_the_wrong_address_family(bench):
    error = bench.failure(bench.enrolled("a", f"[::1]:{bench.port}"), patience=0)
    assert_says(error, StoppedError, "over IPv6", "--address")


def test_a_name_that_the_certificate_lacks(bench):
    error = bench.failure(bench.enrolled("a", f"localhost:{bench.port}"))
    assert_says(error, UserError, "does not cover localhost", "covey init")


def test_the_wrong_authority(bench, tmp_path):
    with Bench(tmp_path / "other") as other:
        error = other.failure(other.home(other.invite("a"), f"127.0.0.1:{bench.port}"))
    assert_says(error, UserError, "another authority", "Check the address")
    assert not bench.log


def test_a_coordinator_whose_certificate_has_expired(closed):
    key = TlsKey.generate()
    old = closed.federation.authority.issue(key.request(), -DAY / 2, ["127.0.0.1"])
    closed.listen(replace(closed.federation.door(None), key=key.pem, certificate=old))
    assert_says(closed.failure(closed.enrolled("a")), UserError, "not valid", "clocks")


def test_a_members_certificate_cannot_serve(closed):
    own = closed.enrolled("b").credentials()
    closed.listen(replace(closed.federation.door(None), key=own.key, certificate=own.certificate))
    assert_says(closed.failure(closed.enrolled("a")), UserError, "another authority")


def test_another_protocol_version(bench, monkeypatch):
    newer = type("Frames", (), vars(frames) | {"PROTOCOL": "2"})
    monkeypatch.setattr(dialer, "frames", newer)
    for home in (bench.enrolled("a"), bench.home(bench.invite("b"))):
        assert_says(bench.failure(home), UserError, "protocol 1", "speaks 2", "same version")


@pytest.mark.parametrize(
    ("answer", "kind", "words"),
    [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", UserError, "other than a Covey coordinator"),
        (b"", StoppedError, "hangs up while connecting"),
        (None, StoppedError, "does not answer"),
    ],
)
def test_something_else_on_the_port(closed, monkeypatch, answer, kind, words):
    with socket.create_server(("127.0.0.1", closed.port)) as listener:
        monkeypatch.setattr(dialer, "CONNECT_SECONDS", 0.2 if answer is None else PATIENCE)
        failure = in_background(closed.dial(closed.enrolled("a"), patience=0).next)
        if answer is not None:
            connection = closed.enter_context(listener.accept()[0])
            connection.recv(1 << 16)
            connection.sendall(answer)
            connection.shutdown(socket.SHUT_WR)
        assert_says(failure.exception(PATIENCE), kind, words)


LOOKUP = "errors resolving {0}: [field:hostname lookup error:address lookup failed for {0}: "
CONNECT = "failed to connect to all addresses; last error: UNKNOWN: ipv4:192.0.2.1:1: "


@pytest.mark.parametrize("address", ["fl.example:1", "timeout.resolver-unreachable.example:1"])
@pytest.mark.parametrize(
    ("details", "words", "lasting"),
    [  # as gRPC 1.86 words them
        (LOOKUP + "Domain name not found]", "not known to DNS", True),
        (LOOKUP + "Could not contact DNS servers]", "DNS does not answer", False),
        (CONNECT + "connect failed: addr: {0} error: Network is unreachable", "no route", False),
        (CONNECT + "HTTP proxy returned response code 403", "no_proxy", False),
        ("Deadline Exceeded", "firewall", False),
        ("Socket closed by {0}", "was lost", False),
    ],
)
def test_failures_that_loopback_cannot_stage(address, details, words, lasting):
    none = grpc.aio.Metadata()
    error = grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, none, none, details.format(address))
    text, gives_up = diagnose(error, address, ever_reached=False)
    assert (words in text, gives_up) == (True, lasting)
    assert not diagnose(error, address, ever_reached=True)[1]


def test_a_port_in_use_is_named_and_no_other_port_stays_bound(bench):
    door, spare = bench.federation.door(None), free_port()
    with pytest.raises(UserError, match=rf":{bench.port}: the port is in use.*--bind"):
        bench.listen(replace(door, addresses=[f"127.0.0.1:{spare}", *door.addresses]))
    socket.create_server(("127.0.0.1", spare)).close()


# What it refuses


def head(id, size):
    return frames.HEAD.pack(id, size)


def whole(id, data):
    return [head(id, len(data)) + data]


BAD_REPLIES = {
    "malformed": lambda id: whole(id, b"\x01\x00\x04\x00\x00\x00junk"),
    "too large": lambda id: [head(id, 1 << 62)],
    "longer than it said": lambda id: [head(id, 2) + b"four"],
    "frame is empty": lambda id: [head(id, 2), b""],
    "header is too large": lambda id: frames.split(id, Message("x", {"x": " " * (1 << 20)})),
    "message version 9": lambda id: whole(id, b"\x09" + PING.encode()[1:]),
}


@pytest.mark.parametrize("reason", BAD_REPLIES)
def test_a_bad_reply_is_refused_and_the_others_count(bench, reason):
    honest, rogue = bench.connect(bench.enrolled("a")), Rogue(bench, bench.enrolled("b"))
    asked = bench.ask(a=PING, b=PING)
    rogue.send(*BAD_REPLIES[reason](rogue.next_id()))
    assert rogue.is_dropped()
    bench.answer(honest)
    replies = asked.result(PATIENCE)
    assert (replies["a"], replies["b"].kind) == (PING, "refused")
    assert reason in replies["b"].header["reason"]


@pytest.mark.parametrize("frame", [b"short", bytes(4 * frames.CHUNK)], ids=["short", "oversized"])
def test_a_bad_frame_ends_only_its_own_stream(bench, frame):
    honest, rogue = bench.connect(bench.enrolled("a")), Rogue(bench, bench.enrolled("b"))
    rogue.send(frame)
    assert rogue.is_dropped()
    assert echoes(bench, "a", honest)


@pytest.mark.parametrize(
    "header",
    [
        b'["x",{"deep":' + b"[" * 500 + b"]" * 500 + b"},[]]",
        b'["x",{"half":"\\ud800"},[]]',
        b'["x",{},[["a","|u1",[0]],["a","|u1",[0]]]]',
        b'["x",{},[["a","|u1",[' + b",".join([b"9" * 4000] * 2000) + b"]]]]",
    ],
    ids=["deep nesting", "broken Unicode", "an array twice", "a costly shape"],
)
def test_a_header_that_would_cause_trouble_later_never_decodes(header):
    with pytest.raises(ProtocolError):
        decode(PREFIX.pack(VERSION, len(header)) + header)


def test_one_site_cannot_answer_for_another_even_with_its_requests_id(bench):
    honest, rogue = bench.connect(bench.enrolled("a")), Rogue(bench, bench.enrolled("b"))
    asked, request = bench.ask(a=PING), honest.next()
    rogue.send(*frames.split(request.id, Message("forged", {"site": "a"})))
    assert rogue.is_dropped()
    request.answer(PING)
    assert asked.result(PATIENCE) == {"a": PING}
    assert {"event": "refused", "site": "b", "reason": "a reply was not asked for"} in bench.log


def test_a_replayed_reply_does_not_answer_a_later_request(bench, monkeypatch):
    monkeypatch.setattr(switchboard, "GRACE", PATIENCE)
    home = bench.enrolled("a")
    rogue, asked = Rogue(bench, home), bench.ask(a=PING)
    recorded = list(frames.split(rogue.next_id(), Message("first")))
    rogue.send(*recorded)
    assert asked.result(PATIENCE)["a"].kind == "first"
    asked = bench.ask(a=PING)
    rogue.next_id()
    rogue.send(*recorded)
    assert rogue.is_dropped()
    bench.answer(bench.dial(home))
    assert asked.result(PATIENCE) == {"a": PING}


def test_connections_beyond_the_limit_are_closed(closed, monkeypatch):
    monkeypatch.setattr(federation, "SPARE_CONNECTIONS", 6)
    homes = [closed.enrolled(name) for name in "ab"]
    closed.listen()
    member = closed.connect(homes[0])
    with flooded(closed.port, 40) as flood:
        until(lambda: sum(map(is_closed, flood)) >= 30)
        assert echoes(closed, "a", member)
    assert echoes(closed, "b", closed.connect(homes[1]))


@contextlib.contextmanager
def flooded(port, count):
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", port)
        yield [stack.enter_context(socket.create_connection(address)) for _ in range(count)]


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except OSError as error:
        return not isinstance(error, BlockingIOError)


def test_intruders_leave_a_run_unharmed(tmp_path):
    job = table_job(tmp_path, hospitals(3))
    consortium, outcomes = Consortium(tmp_path, hospitals(3)), {}
    with contextlib.closing(federation.Federation(consortium.fed)) as fed:
        ticket = fed.invite("insider", "collaborator", DAY, None)
        (tmp_path / "insider").mkdir()
        insider = enrol(fed, Home(tmp_path / "insider", ticket, None))
        insider.notes.close()
    own, key = insider.credentials(), TlsKey.generate()
    foreign = Authority.create().issue(key.request(), DAY)
    lapsed = fed.authority.issue(TlsKey(own.key).request(), -DAY / 2)
    attempts = {
        "no certificate": (Credentials(own.authority, None, None), []),
        "foreign": (Credentials(own.authority, foreign, key.pem), []),
        "expired": (replace(own, certificate=lapsed), []),
        "invitation": (ticket.credentials, []),
        "unasked": (own, frames.split(RUN + bytes(16), Message("upload"))),
        "junk": (own, [b"junk"]),
    }

    def intrude():
        for name, (credentials, sent) in attempts.items():
            with bare_call(consortium.port, credentials, sent) as call:
                outcomes[name] = call.code().name
        with socket.create_connection(("127.0.0.1", consortium.port), PATIENCE) as plain:
            plain.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            until(lambda: is_closed(plain))

    with contextlib.ExitStack() as stack:
        hooks = {1: intrude, 2: lambda: stack.enter_context(flooded(consortium.port, 300))}
        run, _ = consortium.run(job, Hooked(hooks))
    assert outcomes == {
        **dict.fromkeys(["no certificate", "foreign", "expired"], "UNAVAILABLE"),
        "invitation": "PERMISSION_DENIED",
        **dict.fromkeys(["unasked", "junk"], "OK"),  # let in, and then hung up on
    }
    assert len(run.history) > 2
    assert run.metrics == covey.simulate(job).metrics
    assert (consortium.fed / "log.jsonl").read_text().count('"refused"') == 3
