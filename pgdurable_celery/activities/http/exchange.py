"""One request and its response. Secrets are in the clear here, so this runs in a thread of its own."""

from __future__ import annotations

import base64
import binascii
import contextlib
import contextvars
import logging
import re
import ssl
from collections.abc import Callable
from typing import NamedTuple

import httpcore
import httpx

from pgdurable_celery.activities.http.addresses import AddressPolicy
from pgdurable_celery.activities.http.body import ACCEPT_ENCODING, check_size, decompressed, text_of
from pgdurable_celery.activities.http.connection import Line, connect
from pgdurable_celery.activities.http.errors import HttpBlocked, HttpError
from pgdurable_celery.activities.http.proxy import Proxy, basic_token
from pgdurable_celery.activities.http.secrets import MASK, Secrets, shown_url
from pgdurable_celery.engine.calls import FormPart, HttpCall
from pgdurable_celery.errors import BadValue
from pgdurable_celery.settings import Settings

# The client sets these. A caller's own could smuggle a second request, or reach another site.
_FRAMING = {"host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer", "expect"}
_QUOTED_BYTES = re.compile(r"""(bytearray\(|\b)b['"].*""", re.DOTALL)
_MAX_COMPLAINT = 512
#: The server has not taken the request, and asks for it again.
_TRY_AGAIN = {408, 429}

_HAS_SECRETS = contextvars.ContextVar("pgdurable_has_secrets", default=False)


def _drop_details(record: logging.LogRecord) -> bool:
    """httpcore's debug lines are an event's name, then such things as the response's headers."""
    if _HAS_SECRETS.get():
        record.msg, record.args = record.getMessage().partition(" ")[0], None
    return True


logging.getLogger("httpcore.http11").addFilter(_drop_details)


class Reply(NamedTuple):
    """A response, with its secrets masked."""

    status: int
    headers: dict[str, str]
    body: str = ""
    encoding: str = "text"
    #: The start of the body, if the node takes the status for a failure.
    complaint: str | None = None
    #: Another attempt would get the same answer.
    is_final: bool = False


def exchange(call: HttpCall, settings: Settings, trace_headers: httpx.Headers, line: Line) -> Reply:
    """The text of each `DurableError` that this raises is masked."""
    shown, secrets = f"{call.method} {shown_url(call)}", Secrets(call)
    url, proxy = _parse(secrets.revealed.url), Proxy.parse(settings.http_proxy)
    secrets.add_parts_of(url)
    if proxy:
        secrets.add_proxy(proxy.url)
    _HAS_SECRETS.set(bool(secrets))
    try:
        request = _request(secrets.revealed, url, trace_headers)
        response, sent = _send(request, settings, proxy, line)
        content = decompressed(sent, response.headers, settings.max_result_bytes)
    except HttpBlocked as error:
        host = url.raw_host.decode()
        raise HttpBlocked(str(error).replace(f" {host} ", f" {secrets.hide_in_error(host)} ", 1)) from None
    except (httpcore.TimeoutException, TimeoutError):
        raise
    except httpcore.ProxyError as error:  # In our own words.
        raise HttpError(f"HTTP connection failed: {shown}: {error}") from None
    except (httpcore.ConnectError, OSError) as error:
        raise HttpError(f"HTTP connection failed: {shown}: {_cause(error, secrets)}") from None
    except httpcore.LocalProtocolError:
        raise BadValue(f"HTTP request failed: {shown}: a header's name or value is not allowed") from None
    except (httpcore.NetworkError, httpcore.ProtocolError, httpx.HTTPError, UnicodeError) as error:
        raise HttpError(f"HTTP request failed: {shown}: {_cause(error, secrets)}") from None
    text = None if content is None else text_of(content, response)
    return _reply(call, response, sent if content is None else content, text, secrets)


def _parse(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        raise HttpBlocked("Blocked: the URL is not valid") from None
    if url.scheme not in {"http", "https"} or not url.host:
        raise HttpBlocked("Blocked: unsupported URL scheme; use http:// or https://, then a host")
    return url


def _request(call: HttpCall, url: httpx.URL, trace_headers: httpx.Headers) -> httpx.Request:
    dropped = _FRAMING | {"content-type"} if call.parts else _FRAMING
    headers = httpx.Headers(
        {"User-Agent": "pgdurable-celery", "Accept": "*/*", "Idempotency-Key": call.idempotency_key}, "utf-8"
    )
    # A part of a compressed body could not be read.
    has_range = any(name.lower() == "range" for name in call.headers)
    headers["Accept-Encoding"] = "identity" if has_range else ACCEPT_ENCODING
    if url.userinfo:
        headers["Authorization"] = f"Basic {basic_token(url)}"
    for name, text in (*call.headers.items(), *trace_headers.items()):
        if name.lower() not in dropped:
            headers[name] = text.strip()
    if re.search(r"\b(br|zstd)\b|\*", headers["Accept-Encoding"], re.IGNORECASE):  # As copied from a browser.
        headers["Accept-Encoding"] = ACCEPT_ENCODING
    headers["Host"] = url.netloc.decode()
    return httpx.Request(
        call.method,
        url,
        headers=headers,
        content=call.body,
        files=[_form_field(part) for part in call.parts] or None,
        extensions={"timeout": httpx.Timeout(call.timeout).as_dict()},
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


def _send(
    request: httpx.Request, settings: Settings, proxy: Proxy | None, line: Line
) -> tuple[httpx.Response, bytes]:
    max_bytes, content = settings.max_result_bytes, bytearray()
    with contextlib.closing(connect(request.url, AddressPolicy(settings.http_allow), proxy, line)) as route:
        raw = route.send(request)
        for chunk in raw.iter_stream():
            content += chunk
            check_size(content, max_bytes)
    return httpx.Response(raw.status, headers=raw.headers, stream=httpx.ByteStream(b"")), bytes(content)


def _cause(error: Exception, secrets: Secrets) -> str:
    text = str(error)
    if secrets:  # A protocol error quotes what the server sent, which may be just a piece of a secret.
        text = secrets.hide_in_error(_QUOTED_BYTES.sub(MASK, text))
    if error.args and isinstance(error.args[0], ssl.SSLCertVerificationError):
        text += "; if a private authority issued it, add that to the workers' system store or SSL_CERT_FILE"
    return text


def _reply(
    call: HttpCall, response: httpx.Response, content: bytes, text: str | None, secrets: Secrets
) -> Reply:
    status = response.status_code
    headers = {secrets.hide_in_name(name): secrets.hide(value) for name, value in response.headers.items()}

    def body(hide: Callable[[str], str]) -> str:
        if text is not None:
            return hide(text)
        # Base64 would only disguise a secret.
        return base64.b64encode(hide(content.decode("latin-1")).encode("latin-1")).decode()

    is_retried = status >= 500 or status in {*_TRY_AGAIN, *call.retry_statuses}
    is_retried = is_retried or (call.raise_for_status and not response.is_success)
    if is_retried or (call.is_unread and not response.is_success):
        return Reply(
            status, headers, complaint=body(secrets.hide_in_error)[:_MAX_COMPLAINT], is_final=not is_retried
        )
    return Reply(status, headers, body(secrets.hide), "base64" if text is None else "text")
