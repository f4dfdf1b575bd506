"""An HTTP server on loopback that answers as a test tells it to, and keeps what it was asked."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


class Web(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.answers = [], []

    def answer(self, status=200, body=b"{}", **headers):
        """Queue an answer; the last is repeated. `body` may be a function that writes the response."""
        self.answers.append((status, body, {name.replace("_", "-"): text for name, text in headers.items()}))
        return self

    def handle_error(self, *_):
        """Clients hang up on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def handle_any(self):
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(
            SimpleNamespace(
                method=self.command, path=self.path, headers=self.headers, body=content, at=time.monotonic()
            )
        )
        answers = self.server.answers or [(200, b"{}", {})]
        status, body, headers = answers.pop(0) if answers[1:] else answers[0]
        if callable(body):
            body(self.wfile)
            return
        self.send_response(status)
        for name, text in ({"content-type": "application/json"} | headers).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Web() as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()
