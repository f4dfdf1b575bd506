"""HTTP servers on loopback that answer as a test tells them to, and keep what they were asked."""

import contextlib
import select
import socket
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

from tests.support.waiting import PATIENCE


class Web(ThreadingHTTPServer):
    def __init__(self, certificate=None, handler=None):
        """`certificate` is one of trustme's."""
        super().__init__(("127.0.0.1", 0), handler or _Handler)
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            certificate.configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.requests, self.answers = [], []

    def answer(self, status=200, body=b"{}", **headers):
        """Queue an answer; the last is repeated. `body` may be a function that writes the response."""
        self.answers.append((status, body, {name.replace("_", "-"): text for name, text in headers.items()}))
        return self

    def at(self, host):
        return self.url.replace("127.0.0.1", host)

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
def serving(certificate=None, kind=Web):
    with kind(certificate) as web:
        threading.Thread(target=web.serve_forever, args=(0.01,), daemon=True).start()
        yield web
        web.shutdown()


class Proxy(Web):
    """Forwards and tunnels to 127.0.0.1, whatever the name. A queued answer is given in place of that."""

    def __init__(self, certificate=None):
        super().__init__(certificate, _ProxyHandler)

    @property
    def asked(self):
        return [f"{request.method} {request.path}" for request in self.requests]


class _ProxyHandler(_Handler):
    rbufsize = 0  # What follows the head is relayed from the socket.

    def relay(self):
        if self.server.answers:
            self.handle_any()
            return
        self.server.requests.append(
            SimpleNamespace(method=self.command, path=self.path, headers=self.headers)
        )
        is_tunnel = self.command == "CONNECT"
        url = urlsplit(f"//{self.path}" if is_tunnel else self.path)
        address = url.hostname if url.hostname.startswith("127.") else "127.0.0.1"
        try:
            target = socket.create_connection((address, url.port), PATIENCE)
        except OSError:
            self.send_error(502)
            return
        with target:
            if is_tunnel:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                headers = {name: text for name, text in self.headers.items() if name != "Proxy-Authorization"}
                lines = [f"{name}: {text}" for name, text in (headers | {"Host": url.netloc}).items()]
                path = self.path.removeprefix(f"http://{url.netloc}")
                target.sendall("\r\n".join([f"{self.command} {path} HTTP/1.1", *lines, "", ""]).encode())
            _pipe(self.connection, target)

    do_CONNECT = do_GET = do_POST = relay


def _pipe(client, target):
    while True:
        is_buffered = isinstance(client, ssl.SSLSocket) and client.pending()
        for source in [client] if is_buffered else select.select([client, target], [], [])[0]:
            if not (data := source.recv(2**16)):
                return
            (target if source is client else client).sendall(data)


@contextlib.contextmanager
def silent(address, port):
    """A listener whose backlog is full, so that connecting to it hangs."""
    with contextlib.ExitStack() as held:
        held.enter_context(socket.create_server((address, port), backlog=0))
        with contextlib.suppress(TimeoutError):
            for _ in range(64):
                held.enter_context(socket.create_connection((address, port), 0.2))
            raise AssertionError("the backlog never filled")
        yield


def name_service(**names):
    """A worker's setup, in which NAME.test has the given addresses and no other name is looked up.

    A name with several answers gives them in turn, then repeats the last.
    """
    return f"""
import socket

def look_up(host, *args, names={names!r}, real=socket.getaddrinfo, **options):
    if host[0].isdigit():
        return real(host, *args, **options)
    if not (answers := names.get(host.removesuffix(".test"))):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    answer = answers.pop(0) if answers[1:] else answers[0]
    return [info for address in answer.split() for info in real(address, *args, **options)]

socket.getaddrinfo = look_up
"""
