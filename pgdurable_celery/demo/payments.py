"""A payment API on loopback that fails the first request for every other order."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Payments(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.refused: set[int] = set()
        #: Orders by idempotency key, so that a request sent again charges nothing more.
        self.charges: dict[str, int] = {}

    def handle_error(self, *_: object) -> None:
        """The worker is killed in the middle of requests."""


class _Handler(BaseHTTPRequestHandler):
    server: Payments

    def do_POST(self) -> None:
        order = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["order"]
        if order % 2 and order not in self.server.refused:
            self.server.refused.add(order)
            self.send_response(503)
        else:
            self.server.charges[self.headers["Idempotency-Key"]] = order
            self.send_response(200)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextlib.contextmanager
def payments() -> Iterator[Payments]:
    with Payments() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
