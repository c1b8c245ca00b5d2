"""A run's page, served to browsers on this machine while the run goes on."""

import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from covey.core.errors import UserError
from covey.report.listeners import Relay
from covey.report.run_page import run_page
from covey.report.story import story

LOOPBACK, REFRESH_SECONDS = "127.0.0.1", 3


class LivePage:
    def __init__(self, port: int, relay: Relay) -> None:
        """`relay` is the run's watcher."""

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                # Another site's name for this address must not let its scripts read the page.
                if self.headers.get("Host", "").split(":")[0] not in (LOOPBACK, "localhost"):
                    self.send_error(HTTPStatus.FORBIDDEN)
                    return
                page = run_page(relay.course()) if relay.course else story("Reading the data", ())
                self.send_response(HTTPStatus.OK)
                self.send_header("Content-Type", "text/html; charset=utf-8")
                self.send_header("Refresh", str(REFRESH_SECONDS))
                self.end_headers()
                with suppress(ConnectionError):  # the tab was closed
                    self.wfile.write(page.encode())

            def log_message(self, format: str, *args: object) -> None:
                """Requests would break up the progress bar."""

        try:
            self._server = ThreadingHTTPServer((LOOPBACK, port), Handler)
        except OSError as error:
            raise UserError(f"--live {port}: {error.strerror}. Choose another port.") from None
        self.address = f"http://{LOOPBACK}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
