"""Connecting to an address that the policy permits, directly or through the proxy.

httpx's own transport cannot both pin the address and check the host's certificate through a proxy.
"""

from __future__ import annotations

import contextlib
import functools
import socket
import ssl
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import certifi
import httpcore
import httpx

from pgdurable_celery.activities.http.addresses import AddressPolicy
from pgdurable_celery.activities.http.errors import HttpBlocked
from pgdurable_celery.activities.http.proxy import Proxy

_CURE = "add it to http_allow (PGDURABLE_HTTP_ALLOW) on the workers"
# Before the request is sent, each of these is a reason to try the next address.
_NO_ANSWER = (httpcore.NetworkError, httpcore.TimeoutException, httpcore.RemoteProtocolError)


class Line:
    """An exchange's sockets, for another thread to cut. A limit on each read would not stop a dripping server."""

    def __init__(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._is_cut = False

    def dial(self, address: str, port: int, deadline: float) -> httpcore.NetworkStream:
        stream = httpcore.SyncBackend().connect_tcp(address, port, _left(deadline))
        with self._lock:
            if self._is_cut:
                stream.close()
                raise TimeoutError
            self._sockets.append(stream.get_extra_info("socket").dup())  # TLS takes the original.
        return stream

    def cut(self) -> None:
        with self._lock:
            self._is_cut = True
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


class Route(NamedTuple):
    """An open connection, for one request."""

    stream: httpcore.NetworkStream
    #: The proxy, if it is to read the request and pass it on.
    forwarder: Proxy | None = None

    def send(self, request: httpx.Request) -> httpcore.Response:
        url, target, headers = request.url, request.url.raw_path, request.headers.copy()
        if self.forwarder:
            target = b"http://" + url.netloc + target
            headers.update(self.forwarder.headers)
        response = _ask(
            self.stream,
            httpcore.Request(
                request.method,
                _core_url(url, target),
                headers=headers.raw,
                content=request.stream,
                extensions=request.extensions,
            ),
        )
        if self.forwarder and response.status == httpx.codes.PROXY_AUTHENTICATION_REQUIRED:
            raise self.forwarder.refusal(response.status)
        return response

    def close(self) -> None:
        self.stream.close()


def connect(url: httpx.URL, policy: AddressPolicy, proxy: Proxy | None, line: Line) -> Route:
    """What is dialled is the very address that was checked, so that DNS cannot answer differently now."""
    host = url.raw_host.decode()
    if proxy is None:
        return Route(_reach(url, _permitted(host, _resolve(host), policy), line.dial, line.deadline))
    targets = _targets_for_proxy(host, policy)
    # A proxy rewrites Host from a forwarded URL, so an address that stands for a name needs a tunnel.
    if url.scheme == "http" and targets == [host]:
        return Route(_reach_proxy(proxy, line, line.deadline), proxy)
    return Route(_reach(url, targets, functools.partial(_tunnel, proxy, line), line.deadline))


def _resolve(host: str) -> list[str]:
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(info[4][0]) for info in found))


def _permitted(host: str, found: list[str], policy: AddressPolicy) -> list[str]:
    if permitted := [address for address in found if policy.permits(host, address)]:
        return permitted
    what = "is a bare IP" if host in found else "resolves only to addresses"
    raise HttpBlocked(
        f"Blocked: {host} {what} in a restricted range, and is not in the allowed endpoint list; {_CURE}"
    )


def _targets_for_proxy(host: str, policy: AddressPolicy) -> list[str]:
    if policy.leaves_to_proxy(host):
        return [host]
    try:
        return _permitted(host, _resolve(host), policy)
    except socket.gaierror as error:
        raise HttpBlocked(
            f"Blocked: {host} does not resolve on the worker ({error.strerror}), so its address cannot be "
            f"checked; if only the proxy can resolve it, {_CURE}"
        ) from None


def _reach(
    url: httpx.URL,
    addresses: list[str],
    dial: Callable[[str, int, float], httpcore.NetworkStream],
    deadline: float,
) -> httpcore.NetworkStream:
    """Each address gets an equal share of the time that is left, so that a silent one cannot take it all."""
    tls = _tls() if url.scheme == "https" else None

    def attempt(address: str, until: float) -> httpcore.NetworkStream:
        stream = dial(address, url.port or (443 if tls else 80), until)
        try:
            return stream.start_tls(tls, url.raw_host.decode(), _left(until)) if tls else stream
        except BaseException:
            stream.close()
            raise

    *others, last = addresses
    for tried, address in enumerate(others):
        with contextlib.suppress(*_NO_ANSWER):
            return attempt(address, time.monotonic() + _left(deadline) / (len(addresses) - tried))
    return attempt(last, deadline)


def _reach_proxy(proxy: Proxy, line: Line, deadline: float) -> httpcore.NetworkStream:
    """The policy does not apply: the operator chose this address."""
    try:
        return _reach(proxy.url, _resolve(proxy.url.raw_host.decode()), line.dial, deadline)
    except (httpcore.ConnectError, socket.gaierror, UnicodeError) as error:
        raise proxy.unreachable(error) from None


def _tunnel(proxy: Proxy, line: Line, target: str, port: int, deadline: float) -> httpcore.NetworkStream:
    authority = f"[{target}]:{port}" if ":" in target else f"{target}:{port}"
    stream = _reach_proxy(proxy, line, deadline)
    try:
        request = httpcore.Request(
            "CONNECT",
            _core_url(proxy.url, authority.encode()),
            headers=[("Host", authority), *proxy.headers.items()],
            extensions={"timeout": httpx.Timeout(_left(deadline)).as_dict()},
        )
        if not httpx.codes.is_success(status := _ask(stream, request).status):
            raise proxy.refusal(status)
    except BaseException:
        stream.close()
        raise
    return stream


def _core_url(url: httpx.URL, target: bytes) -> httpcore.URL:
    return httpcore.URL(scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=target)


def _ask(stream: httpcore.NetworkStream, request: httpcore.Request) -> httpcore.Response:
    return httpcore.HTTP11Connection(request.url.origin, stream).handle_request(request)


def _left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise httpcore.ConnectTimeout
    return seconds


@functools.cache
def _tls() -> ssl.SSLContext:
    """Trusts the system's authorities, those of SSL_CERT_FILE and SSL_CERT_DIR, and certifi's."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    # Many servers hang up without ending TLS. Python allows that, except inside a proxy's TLS.
    context.options |= getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)
    context.load_verify_locations(certifi.where())
    # OpenSSL takes those variables in place of the system's paths, which need not exist.
    system = ssl.get_default_verify_paths()
    with contextlib.suppress(OSError):
        context.load_verify_locations(capath=system.openssl_capath)
    if system.cafile != system.openssl_cafile:
        with contextlib.suppress(OSError):
            context.load_verify_locations(system.openssl_cafile)
    return context
