"""From the bytes of a response to its text."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib

import httpx

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph.encoding import storable_text

#: What `decompressed` can undo.
ACCEPT_ENCODING = "gzip, deflate"

_MAX_CODINGS = 5
_TEXTUAL = re.compile(r"^text/|[/+](x-)?(json|xml|yaml|javascript|graphql|www-form-urlencoded)$")
_XML_ENCODING = re.compile(rb"""\s*<\?xml\s[^>]{0,200}?encoding\s*=\s*["']([\w.:-]+)["']""")
_MARKS = {codecs.BOM_UTF8: "utf-8-sig", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def check_size(content: bytes | bytearray, max_bytes: int) -> None:
    if len(content) > max_bytes:
        raise BadValue(f"the response is over max_result_bytes ({max_bytes}); fetch it in a task instead")


def decompressed(content: bytes, headers: httpx.Headers, max_bytes: int) -> bytes | None:
    """None if it is in a coding that was not asked for. httpx would inflate each layer with no bound."""
    listed = (each.lower() for each in headers.get_list("content-encoding", split_commas=True))
    codings = [each for each in listed if content and each not in {"", "identity", "none"}]
    if len(codings) > _MAX_CODINGS or not {*codings} <= {"gzip", "x-gzip", "deflate"}:
        return None
    try:
        for coding in reversed(codings):
            content = (_inflate if coding == "deflate" else _gunzip)(content, max_bytes + 1)
            check_size(content, max_bytes)
    except (zlib.error, gzip.BadGzipFile, EOFError):
        raise httpx.DecodingError("the body is not compressed as its Content-Encoding says") from None
    return content


def _gunzip(content: bytes, most: int) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(content)).read(most)


def _inflate(content: bytes, most: int) -> bytes:
    has_header = content[:1] and content[0] & 0x0F == zlib.DEFLATED and int.from_bytes(content[:2]) % 31 == 0
    # Some servers leave the header out.
    stream = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    if len(inflated := stream.decompress(content, most)) < most and not stream.eof:
        raise EOFError
    return inflated


def text_of(content: bytes, response: httpx.Response) -> str | None:
    """The body in the encoding that it declares, or else in UTF-8. None unless that gives text which can be stored whole."""
    declared = None
    if _TEXTUAL.search(response.headers.get("content-type", "").partition(";")[0].strip().lower()):
        marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
        in_xml = _XML_ENCODING.match(content)
        declared = marked or response.charset_encoding or (in_xml and in_xml[1].decode())
    try:
        text = content.decode(declared if declared and _is_for_text(declared) else "utf-8")
    except UnicodeError:
        return None
    return text if text == storable_text(text) else None


def _is_for_text(charset: str) -> bool:
    """A name such as "hex" is a codec, but not of text."""
    try:
        b"x".decode(charset, "ignore")
    except (LookupError, ValueError):
        return False
    return True
