"""`$name.column` and `{var}` in text: finding them and reading their values.

How a value is then written depends on where it stands, which is for `sql_text` and `http_text`.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from msgspec import Struct

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.refs import NAME, Scope, describe_missing, name_in
from pgdurable_celery.graph.values import NULL, Value

MAX_EXPANDED_ROWS = 10_000

PLACEHOLDER = re.compile(rf"\$(?P<name>{NAME})(?!\w)|\{{(?P<variable>(?:secret\.)?{NAME})\}}")
_OPTIONAL = re.compile(rf"\${NAME}(\.\w+)*\?")
_KEY = re.compile(r"\.(\w+)")
_SUFFIX = re.compile(r"\.[\w*]|\?")


class Placeholder(Struct, frozen=True):
    written: str
    value: Value
    start: int
    is_variable: bool = False
    is_row_set: bool = False  # $name.*

    @property
    def end(self) -> int:
        return self.start + len(self.written)

    @property
    def is_raw(self) -> bool:
        """A variable is the workflow author's own text. A label, though, can come from anyone."""
        return self.is_variable and self.written != "{sys_label}"

    @property
    def text(self) -> str:
        if self.is_row_set:
            return codec.dumps([row.data for row in self.value.members()])
        if self.value.shape.is_literal:
            return codec.dumps(self.value.data)
        return "NULL" if self.value.data is None else as_text(self.value.data)


def as_text(data: object) -> str:
    return data if isinstance(data, str) else codec.dumps(data)


def read(match: re.Match[str], scope: Scope) -> Placeholder | None:
    """The placeholder that begins at a match of `PLACEHOLDER`, or None if its name is unknown."""
    if match["variable"]:
        variable = scope.variable(match["variable"])
        if variable is None:
            return None
        return Placeholder(match[0], Value(variable), match.start(), is_variable=True)
    value = scope.lookup(match["name"])
    if value is None:
        optional = _OPTIONAL.match(match.string, match.start())
        return (
            Placeholder(optional[0], NULL, match.start()) if optional and scope.binds(match["name"]) else None
        )
    text, start, position = match.string, match.start(), match.end()
    problem = None
    while key := _KEY.match(text, position):
        # Past the first key, a dot after a scalar is ordinary text, as in $file.name.txt.
        if position > match.end() and not problem and not isinstance(value.data, dict | list):
            break
        member = value.member(key[1])
        if member is None and not problem:
            problem = _describe(text[start:position], value, key[1])
        value, position = member or NULL, key.end()
    if text.startswith(".*", position):
        return _row_set(Placeholder(text[start : position + 2], value, start, is_row_set=True), problem)
    if value.shape.rows is not None:
        cell = value.first_cell()
        value, problem = cell or NULL, None if cell else f"{text[start:position]} has no rows"
    if text.startswith("?", position):
        return Placeholder(text[start : position + 1], value, start)
    written = text[start:position]
    if value.data is None and not value.shape.is_literal:
        raise BadValue(f"{problem or f'{written} is NULL'}; write {written}? to get NULL instead")
    return Placeholder(written, value, start)


def _describe(written: str, parent: Value, key: str) -> str:
    if parent.shape.rows is not None and not parent.data["rows"]:
        return f"{written} has no rows"
    return f"{written}: {describe_missing(parent, key, name_in(written[1:]))}"


def _row_set(placeholder: Placeholder, problem: str | None) -> Placeholder:
    value = placeholder.value
    rows = value.data["rows"] if value.shape.rows is not None else value.data
    if problem or not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise BadValue(problem or f"{placeholder.written}: invalid result format; .* needs rows")
    if len(rows) > MAX_EXPANDED_ROWS:
        raise BadValue(
            f"{placeholder.written} has {len(rows)} rows, which exceeds the limit of "
            f"{MAX_EXPANDED_ROWS}; put them in a table instead"
        )
    return placeholder


def read_whole(text: str, scope: Scope) -> Placeholder | None:
    """The placeholder that is all of `text`, if it is one."""
    match = PLACEHOLDER.match(text)
    placeholder = read(match, scope) if match else None
    return placeholder if placeholder and placeholder.end == len(text) else None


def _is_absent_input(match: re.Match[str], scope: Scope) -> bool:
    """In a run with no input, a bare $input is text, such as a GraphQL variable."""
    if match["name"] != "input" or _SUFFIX.match(match.string, match.end()):
        return False
    value = scope.lookup("input")
    return value is None or (value.data is None and not value.shape.is_literal)


def _is_missing_field(match: re.Match[str], scope: Scope) -> bool:
    key = _KEY.match(match.string, match.end())
    value = scope.lookup(match["name"]) if key and match["name"] else None
    if not key or not value or not isinstance(value.data, dict) or match.string.startswith("?", key.end()):
        return False
    has_no_rows = value.shape.rows is not None and not value.data["rows"]
    return not has_no_rows and value.member(key[1]) is None


def fill(
    text: str,
    scope: Scope,
    write: Callable[[Placeholder], str] = lambda found: found.text,
    *,
    keeps_missing: bool = False,
) -> str:
    """Replace each placeholder by `write(placeholder)`. What is written is never scanned again.

    With `keeps_missing`, `$name.field` stays as it is if the result has no such field.
    """
    parts, position = [], 0
    for match in PLACEHOLDER.finditer(text):
        if _is_absent_input(match, scope) or (keeps_missing and _is_missing_field(match, scope)):
            continue
        if placeholder := read(match, scope):
            parts += [text[position : match.start()], write(placeholder)]
            position = placeholder.end
    return "".join(parts) + text[position:]
