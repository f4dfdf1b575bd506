"""Putting values into an HTTP request, each escaped for its place."""

from __future__ import annotations

import html
import re
from urllib.parse import quote, quote_plus

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import codec, placeholders
from pgdurable_celery.graph.placeholders import Placeholder
from pgdurable_celery.graph.refs import Scope

_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*")', re.DOTALL)
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")


def url(template: str, scope: Scope) -> str:
    template = template.strip()
    if whole := placeholders.read_whole(template, scope):
        return whole.text
    written = ""
    position = 0

    def write(found: Placeholder) -> str:
        nonlocal written, position
        written += template[position : found.start]
        position = found.end
        in_query = "?" in written or "#" in written
        if found.is_raw and not in_query:
            text = found.text
        elif not re.match(r"[^/?#]+://[^/?#\\]+[/?#]", written):
            raise BadValue(
                f"{found.written} would choose the URL's host; put a / before it, "
                "or make the whole URL one reference"
            )
        elif in_query:
            text = quote(found.text, safe="")
        elif found.text in {".", ".."}:
            raise BadValue(f"{found.written} is {found.text!r}, which would change the URL's path")
        else:
            # In /items/$id?full=1 the question mark begins the query.
            begins_query = found.written.endswith("?") and re.match(r"[\w${]", template[position:])
            if begins_query and found.value.data is None:
                raise BadValue(f"{found.written[:-1]} is NULL or has no rows")
            text = quote(found.text, safe="") + ("?" if begins_query else "")
        written += text
        return text

    return placeholders.fill(template, scope, write)


def header(template: str, scope: Scope) -> str:
    text = placeholders.fill(template, scope)
    if re.search(r"[\0-\x08\n-\x1f\x7f]", text):
        raise BadValue("a header, a part's name or a file name holds a line break or control character")
    return text


def body(template: str, content_type: str, scope: Scope) -> str:
    if whole := placeholders.read_whole(template, scope):
        return whole.text
    content_type = content_type.lower()
    if "x-www-form-urlencoded" in content_type:
        return placeholders.fill(template, scope, lambda found: quote_plus(found.text))
    if "xml" in content_type or "html" in content_type:
        return placeholders.fill(template, scope, lambda found: html.escape(found.text))
    if "json" in content_type or re.match(r'\s*(\{\s*"|\[)', template):
        return json_text(template, scope)
    return placeholders.fill(template, scope)


def json_text(template: str, scope: Scope) -> str:
    pieces = _JSON_STRING.split(template)
    pieces[::2] = [placeholders.fill(piece, scope, _json_value) for piece in pieces[::2]]
    pieces[1::2] = [
        placeholders.fill(piece, scope, lambda found: codec.dumps(found.text)[1:-1]) for piece in pieces[1::2]
    ]
    return "".join(pieces)


def _json_value(found: Placeholder) -> str:
    is_number = found.value.shape.type == "numeric" and _NUMBER.fullmatch(found.text)
    return found.text if found.is_raw or found.is_row_set or is_number else codec.dumps(found.value.data)


def base64_data(template: str, scope: Scope) -> str:
    if whole := placeholders.read_whole(template.strip(), scope):
        return whole.text
    if placeholders.fill(template, scope) != template:
        raise BadValue("data_b64 must be base64 or one whole-value reference, not a mix of them")
    return template
