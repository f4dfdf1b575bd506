"""Running an HTTP node."""

from __future__ import annotations

import base64
import binascii
import contextlib
import email.utils
import functools
import re
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from typing import Any

import httpx

from pgdurable_celery.activities.addresses import AddressPolicy
from pgdurable_celery.activities.secrets import Secrets
from pgdurable_celery.engine.calls import FormPart, HttpCall
from pgdurable_celery.errors import BadValue, DurableError
from pgdurable_celery.graph.values import Shape, Value, storable_text
from pgdurable_celery.settings import Settings

MAX_RETRY_AFTER = 86_400

# The client sets these. A caller's own could smuggle a second request, or reach another site.
_FRAMING = {"host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer", "expect"}
_TEXTUAL = re.compile(r"^text/|[/+](x-)?(json|xml|yaml|javascript|graphql|www-form-urlencoded)$")


class HttpError(DurableError):
    """An HTTP node's attempt failed."""

    #: The least time that the server asked us to wait.
    retry_after: float = 0


class HttpBlocked(HttpError):
    """The address policy refused the URL."""


class HttpTimeout(HttpError):
    """The whole exchange took longer than the node's timeout."""


class HttpStatusError(HttpError):
    """The server answered with a status that the node takes for a failure."""


def run(call: HttpCall, settings: Settings) -> Value:
    began, secrets = time.monotonic(), Secrets(call)
    call, url = secrets.revealed, _parse(secrets.revealed.url)
    # Credentials and the query, where tokens travel, stay out of errors and logs.
    shown = f"{call.method} {re.sub(r'(?<=//)[^/?#]*@|[?#].*', '', secrets.masked_url)}"
    try:
        with _time_limit(call.timeout) as trace:
            response, content = _exchange(call, url, settings, trace)
    except (httpx.TimeoutException, TimeoutError):
        raise HttpTimeout(f"HTTP timeout after {call.timeout:g}s: {shown}") from None
    except (httpx.ConnectError, OSError) as error:
        raise HttpError(f"HTTP connection failed: {shown}: {error}") from None
    except httpx.LocalProtocolError:
        raise BadValue(f"HTTP request failed: {shown}: a header's name or value is not allowed") from None
    except httpx.HTTPError as error:
        raise HttpError(f"HTTP request failed: {shown}: {error}") from None

    body, encoding = _decode(response, content)
    body, status = secrets.hide(body), response.status_code
    if status >= 500 or status in call.retry_statuses or (call.raise_for_status and not response.is_success):
        failure = HttpStatusError(f"HTTP {shown} returned {status}: {body[:512]}")
        failure.retry_after = _retry_after(response.headers.get("retry-after", ""))
        raise failure
    headers = {name: secrets.hide(text) for name, text in response.headers.items()}
    return envelope(status, body, encoding, headers, time.monotonic() - began)


def envelope(status: int, body: str, encoding: str, headers: dict[str, str], seconds: float) -> Value:
    fields = {
        "status": status,
        "body": body,
        "encoding": encoding,
        "headers": headers,
        "ok": httpx.codes.is_success(status),
        "duration_ms": round(seconds * 1000),
    }
    return Value(fields, Shape(is_response=True))


def _parse(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise HttpBlocked("Blocked: the URL is not valid") from None
    if url.scheme not in {"http", "https"} or not url.host:
        raise HttpBlocked("Blocked: unsupported URL scheme; use http:// or https://, then a host")
    return url


def _exchange(call: HttpCall, url: httpx.URL, settings: Settings, trace: Any) -> tuple[httpx.Response, bytes]:
    *others, last = _addresses(url, AddressPolicy(settings.http_allow))
    for address in others:
        with contextlib.suppress(httpx.ConnectError):
            return _send(_request(call, url, address, trace), settings.max_result_bytes)
    return _send(_request(call, url, last, trace), settings.max_result_bytes)


def _addresses(url: httpx.URL, policy: AddressPolicy) -> list[str]:
    host = url.raw_host.decode()
    found = dict.fromkeys(str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    if permitted := [address for address in found if policy.permits(host, address)]:
        return permitted
    what = "is a bare IP" if host in found else "resolves only to addresses"
    raise HttpBlocked(
        f"Blocked: {host} {what} in a restricted range, and is not in the allowed endpoint list; "
        "add it to http_allow (PGDURABLE_HTTP_ALLOW) on the workers"
    )


def _request(call: HttpCall, url: httpx.URL, address: str, trace: Any) -> httpx.Request:
    """Addressed to the very address that was checked, so that DNS cannot answer differently now."""
    dropped = _FRAMING | {"content-type"} if call.parts else _FRAMING
    headers = httpx.Headers(
        {"User-Agent": "pgdurable-celery", "Accept": "*/*", "Idempotency-Key": call.idempotency_key}, "utf-8"
    )
    if url.userinfo:
        headers["Authorization"] = (
            "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        )
    for name, text in call.headers.items():
        if name.lower() not in dropped:
            headers[name] = text.strip()
    headers["Host"] = url.netloc.decode()
    return httpx.Request(
        call.method,
        url.copy_with(host=address, userinfo=b""),
        headers=headers,
        content=call.body,
        files=[_form_field(part) for part in call.parts] or None,
        extensions={
            "sni_hostname": url.raw_host.decode(),
            "trace": trace,
            "timeout": httpx.Timeout(call.timeout).as_dict(),
        },
    )


def _form_field(part: FormPart) -> tuple[str, tuple[str | None, bytes, str | None]]:
    if re.search(r"[\r\n]", part.content_type or ""):
        raise BadValue(f"the content_type of part {part.name!r} holds a line break")
    try:
        return part.name, (
            part.filename,
            base64.b64decode("".join(part.data_b64.split()), validate=True),
            part.content_type,
        )
    except (binascii.Error, ValueError):
        raise BadValue(f"the data_b64 of part {part.name!r} is not valid base64") from None


def _send(request: httpx.Request, max_bytes: int) -> tuple[httpx.Response, bytes]:
    # A bare transport follows no redirect, uses no proxy, and logs no URL.
    with httpx.HTTPTransport(verify=_tls()) as transport:
        response = transport.handle_request(request)
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > max_bytes:
                raise BadValue(
                    f"the response is over max_result_bytes ({max_bytes}); fetch it in a task instead"
                )
        return response, bytes(content)


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[Any]:
    """Cut the connection when time is up. httpx limits each read, which a dripping server resets."""
    sockets: list[socket.socket] = []
    is_up = threading.Event()

    def cut() -> None:
        is_up.set()
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def trace(event: str, info: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            sockets.append(info["return_value"].get_extra_info("socket").dup())  # TLS takes the original.
            if is_up.is_set():
                cut()

    timer = threading.Timer(seconds, cut)
    timer.start()
    try:
        yield trace
    except httpx.TransportError:
        if not is_up.is_set():
            raise
    finally:
        timer.cancel()
        for each in sockets:
            each.close()
    if is_up.is_set():
        raise TimeoutError


def _decode(response: httpx.Response, content: bytes) -> tuple[str, str]:
    if _TEXTUAL.search(response.headers.get("content-type", "").partition(";")[0].strip().lower()):
        with contextlib.suppress(LookupError):  # A charset such as "hex" is a codec, but not of text.
            return storable_text(content.decode(response.encoding or "utf-8", "replace")), "text"
    if b"\0" not in content:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode(), "text"
    return base64.b64encode(content).decode(), "base64"


def _retry_after(header: str) -> float:
    try:
        seconds = (
            int(header)
            if header.isdecimal()
            else email.utils.parsedate_to_datetime(header).timestamp() - time.time()
        )
    except ValueError:
        return 0
    return min(max(seconds, 0), MAX_RETRY_AFTER)
