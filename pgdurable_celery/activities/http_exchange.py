"""One request and its response. Secrets are in the clear here, so this runs in a thread of its own."""

from __future__ import annotations

import base64
import binascii
import contextlib
import contextvars
import logging
import re
import ssl
from collections.abc import Iterator
from typing import NamedTuple

import httpcore
import httpx

from pgdurable_celery.activities.addresses import AddressPolicy
from pgdurable_celery.activities.http_connection import Line, connect
from pgdurable_celery.activities.http_errors import HttpBlocked, HttpError
from pgdurable_celery.activities.http_proxy import Proxy, basic_token
from pgdurable_celery.activities.secrets import MASK, Secrets, shown_url
from pgdurable_celery.engine.calls import FormPart, HttpCall
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.values import storable_text
from pgdurable_celery.settings import Settings

# The client sets these. A caller's own could smuggle a second request, or reach another site.
_FRAMING = {"host", "content-length", "transfer-encoding", "connection", "upgrade", "te", "trailer", "expect"}
_TEXTUAL = re.compile(r"^text/|[/+](x-)?(json|xml|yaml|javascript|graphql|www-form-urlencoded)$")
_QUOTED_BYTES = re.compile(r"""(bytearray\(|\b)b['"].*""", re.DOTALL)
_MAX_COMPLAINT = 512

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
        response, content = _send(request, settings, proxy, line)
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
    return _reply(call, response, content, secrets)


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
    if url.userinfo:
        headers["Authorization"] = f"Basic {basic_token(url)}"
    for name, text in (*call.headers.items(), *trace_headers.items()):
        if name.lower() not in dropped:
            headers[name] = text.strip()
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
        response = httpx.Response(raw.status, headers=raw.headers, stream=_Body(raw))
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > max_bytes:
                raise BadValue(
                    f"the response is over max_result_bytes ({max_bytes}); fetch it in a task instead"
                )
    return response, bytes(content)


class _Body(httpx.SyncByteStream):
    def __init__(self, raw: httpcore.Response) -> None:
        self._raw = raw

    def __iter__(self) -> Iterator[bytes]:
        return self._raw.iter_stream()


def _cause(error: Exception, secrets: Secrets) -> str:
    text = str(error)
    if secrets:  # A protocol error quotes what the server sent, which may be just a piece of a secret.
        text = secrets.hide_in_error(_QUOTED_BYTES.sub(MASK, text))
    if error.args and isinstance(error.args[0], ssl.SSLCertVerificationError):
        text += "; if a private authority issued it, add that to the workers' system store or SSL_CERT_FILE"
    return text


def _reply(call: HttpCall, response: httpx.Response, content: bytes, secrets: Secrets) -> Reply:
    status, text = response.status_code, _text(response, content)
    headers = {secrets.hide_in_name(name): secrets.hide(value) for name, value in response.headers.items()}
    if status >= 500 or status in call.retry_statuses or (call.raise_for_status and not response.is_success):
        if text is None:  # Base64 would only disguise a secret.
            masked = secrets.hide_in_error(content.decode("latin-1")).encode("latin-1")
            return Reply(status, headers, complaint=base64.b64encode(masked).decode()[:_MAX_COMPLAINT])
        return Reply(status, headers, complaint=secrets.hide_in_error(text)[:_MAX_COMPLAINT])
    if text is None:
        return Reply(status, headers, base64.b64encode(content).decode(), "base64")
    return Reply(status, headers, secrets.hide(text))


def _text(response: httpx.Response, content: bytes) -> str | None:
    if _TEXTUAL.search(response.headers.get("content-type", "").partition(";")[0].strip().lower()):
        with contextlib.suppress(LookupError):  # A charset such as "hex" is a codec, but not of text.
            return storable_text(content.decode(response.encoding or "utf-8", "replace"))
    if b"\0" not in content:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode()
    return None
