"""Federations on loopback, and a proxy to put in front of them."""

import contextlib
import socket
import threading
from datetime import timedelta

from covey.runtime.deployment.federation import Federation


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def federate(folder, sites, hosts=("127.0.0.1",), port=None):
    """Makes `folder/fed`, and `folder/NAME.invite` for each site. Returns the port."""
    port = port or free_port()
    with contextlib.closing(Federation.create(folder / "fed", hosts, port, None)) as federation:
        for name in sites:
            invitation = federation.invite(name, "site", timedelta(days=1), None)
            (folder / f"{name}.invite").write_text(invitation.model_dump_json())
    return port


class Proxy:
    """Relays TCP to a loopback port. It drops a connection that is silent for `idle` seconds."""

    def __init__(self, target, idle=None):
        self.target, self.idle = target, idle
        self.down = False  # while set, new connections are closed
        self.greetings = []  # the first bytes of each connection
        self._open = set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for end in list(self._open):
            _shut(end)

    def close(self):
        _shut(self._listener)
        self._listener.close()
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=[client], daemon=True).start()

    def _relay(self, client):
        with client, contextlib.suppress(OSError):
            if self.down:
                return
            self.greetings.append(client.recv(4096, socket.MSG_PEEK))
            with socket.create_connection(("127.0.0.1", self.target)) as server:
                self._open |= {client, server}
                back = threading.Thread(target=self._pump, args=[server, client], daemon=True)
                back.start()
                self._pump(client, server)
                back.join()
                self._open -= {client, server}

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            source.settimeout(self.idle)
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                sink.sendall(data)
        _shut(source)
        _shut(sink)


def _shut(end):
    with contextlib.suppress(OSError):
        end.shutdown(socket.SHUT_RDWR)
