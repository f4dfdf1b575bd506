"""Putting values into a SQL statement so that they stay values."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from decimal import Decimal

from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import codec, placeholders, sql_lexer
from pgdurable_celery.graph.encoding import Column
from pgdurable_celery.graph.placeholders import PLACEHOLDER, Placeholder
from pgdurable_celery.graph.refs import NAME, Scope
from pgdurable_celery.graph.values import Value

_BARE_REFERENCE = re.compile(rf"\s*\${NAME}(\.\w+)*\??\s*")
_PATH = re.compile(rf"\$({NAME})(?:(?:\.\w+)*(\?)|(\.\w+))?")
_ORDINARY = re.compile(r"\s*(select|insert|update|delete|with)\s", re.IGNORECASE)
_JSON_TYPES = {"json", "jsonb"}
_TRANSACTION_CONTROL = {"BEGIN", "START", "COMMIT", "END", "ROLLBACK", "ABORT", "SAVEPOINT", "RELEASE"}


def substitute(sql: str, scope: Scope) -> str:
    if not PLACEHOLDER.search(sql):
        return sql
    if _BARE_REFERENCE.fullmatch(sql):
        sql = f"SELECT {sql}"
    if _has_only_bare_references(sql):
        return placeholders.fill(sql, scope, _as_expression)
    return _Statement(sql, scope).filled()


@functools.lru_cache(256)
def _has_only_bare_references(sql: str) -> bool:
    """The usual case, which needs no lexing again: no variable, and no reference in a string or comment."""
    bare = {token.start for token in sql_lexer.tokens(sql) if token.kind == "placeholder"}
    return all(found["name"] and found.start() in bare for found in PLACEHOLDER.finditer(sql))


def _as_expression(placeholder: Placeholder) -> str:
    """The spaces keep the value from fusing with its neighbours."""
    return f" {_row_set(placeholder) if placeholder.is_row_set else literal(placeholder.value)} "


def referenced_paths(sql: str) -> Iterator[str]:
    """What the statement reads, down to the first key. References in strings may be plain text."""
    for token in sql_lexer.tokens(sql) if "$" in sql else ():
        if token.kind == "placeholder" and (found := _PATH.match(sql, token.start)):
            yield "".join(found.groups(""))


def controls_transaction(sql: str) -> bool:
    if _ORDINARY.match(sql):
        return False
    first, second, *_ = [*itertools.islice(sql_lexer.words(sql), 2), "", ""]
    return first in _TRANSACTION_CONTROL or (first in {"PREPARE", "SET"} and second == "TRANSACTION")


def is_several(sql: str) -> bool:
    """Whether the text is several statements. Semicolons in a rule's parentheses or a function's body do not count."""
    depth, count, is_open, last = 0, 0, False, ""
    for token in sql_lexer.tokens(sql):
        if token.kind not in {"space", "comment"}:
            word = sql[token.start : token.end].upper()
            depth += (word in {"(", "CASE"} or (last, word) == ("BEGIN", "ATOMIC")) - (word in {")", "END"})
            is_end = word == ";" and depth <= 0
            count, is_open, last = count + (not (is_open or is_end)), not is_end, word
    return count > 1


class _Statement:
    def __init__(self, sql: str, scope: Scope) -> None:
        self.sql = sql
        self.scope = scope
        self.recent = ["", "", ""]  # the last three words
        self.doubt: str | None = None  # a raw variable that may have changed how the rest is lexed

    def filled(self) -> str:
        parts, position = [], 0
        while position < len(self.sql):
            token = sql_lexer.token_at(self.sql, position)
            text = written = self.sql[position : token.end]
            if token.kind == "placeholder":
                match = PLACEHOLDER.match(self.sql, position)
                if placeholder := match and placeholders.read(match, self.scope):
                    text, written = placeholder.written, self._outside_string(placeholder)
            elif token.kind.endswith("string") and PLACEHOLDER.search(text):
                written = self._string(token.kind, text)
            if token.kind not in {"space", "comment"}:
                self.recent = [*self.recent[1:], text.upper()]
            parts.append(written)
            position += len(text)
        return "".join(parts)

    def _admit(self, placeholder: Placeholder) -> Placeholder:
        if self.doubt and not placeholder.is_raw:
            raise BadValue(
                f"{placeholder.written} cannot be made safe after {self.doubt}, which may open a "
                "quote or a comment; close it in the variable, or put the variable in quotes"
            )
        return placeholder

    def _outside_string(self, placeholder: Placeholder) -> str:
        if not self._admit(placeholder).is_raw:
            return _as_expression(placeholder)
        before, after = self.sql[: placeholder.start][-1:], self.sql[placeholder.end :][:1]
        joined = before.strip("'\"$") + placeholder.text
        last = [*sql_lexer.tokens(joined)][-1:]
        is_open = any(token.kind == "unterminated" or joined.startswith("--", token.start) for token in last)
        fuses = before + placeholder.text[:1] == "''" or after in {"'", "$", "&"}
        if is_open or fuses or (joined[-1:] + after) in {"--", "/*"}:
            self.doubt = placeholder.written
        return placeholder.text

    def _string(self, kind: str, text: str) -> str:
        if kind == "dollar_string":
            return self._dollar_string(text)
        opening = text.index("'") + 1
        inside = text[opening:-1]
        if kind == "string" and self._is_body():
            inside = sql_lexer.PLAIN_SEAM.sub(lambda seam: "'" if seam[0] == "''" else "", inside)
            return text[:opening] + self._body(inside).replace("'", "''") + "'"
        seam = sql_lexer.ESCAPE_SEAM if kind == "escape_string" else sql_lexer.PLAIN_SEAM
        pieces = seam.split(inside)
        pieces[::2] = [self._fill(kind, piece) for piece in pieces[::2]]
        return text[:opening] + "".join(pieces) + "'"

    def _fill(self, kind: str, text: str) -> str:
        write = functools.partial(self._inside_string, kind)
        return placeholders.fill(text, self.scope, write, keeps_missing=True)

    def _inside_string(self, kind: str, placeholder: Placeholder) -> str:
        self._admit(placeholder)
        if self.recent[-1] == "EXECUTE" and not placeholder.is_raw:
            raise BadValue(
                f"{placeholder.written} in a string that is executed would be SQL; pass it with USING"
            )
        if kind == "other_string" or self._is_body():
            raise BadValue(
                f"{placeholder.written} cannot be made safe in this kind of string; use '...' or $$...$$"
            )
        text = placeholder.text if placeholder.is_row_set else _literal_text(placeholder.value)
        if kind == "dollar_string":
            return text
        text = text.replace("'", "''")
        if kind == "escape_string":
            # A leading digit could otherwise extend an escape before it, such as \1 or \x4.
            return re.sub(r"^[0-9A-Fa-f]|\\", lambda found: f"\\x{ord(found[0]):02x}", text)
        return text

    def _dollar_string(self, text: str) -> str:
        tag = text[: text.index("$", 1) + 1]
        inside = text[len(tag) : -len(tag)]
        if not self._is_body():
            filled = self._fill("dollar_string", inside)
            return text if filled == inside else _dollar_quoted(filled)
        filled = self._body(inside) + tag
        if filled.index(tag) < len(filled) - len(tag):
            raise BadValue(
                f"a value holds {tag}, the closing tag of the body it would go in; use a rarer tag"
            )
        return tag + filled

    def _is_body(self) -> bool:
        """Whether the string that comes now is code, of a DO block or of a function."""
        return self.recent[-1] in {"DO", "AS"} or self.recent[:2] == ["DO", "LANGUAGE"]

    def _body(self, code: str) -> str:
        body = _Statement(code, self.scope)
        body.doubt = self.doubt
        filled = body.filled()
        pairs = itertools.pairwise(sql_lexer.words(self.sql))
        languages = {name.strip("'\"") for word, name in pairs if word == "LANGUAGE"}
        if filled != code and languages and not languages & {"SQL", "PLPGSQL"}:
            raise BadValue("a reference cannot be made safe in a body that is not SQL or PL/pgSQL")
        self.doubt = body.doubt
        return filled


def literal(value: Value) -> str:
    data = value.data
    if value.shape.is_literal:
        return _quoted(codec.dumps(data))
    if data is None or isinstance(data, bool):
        return "NULL" if data is None else str(data).lower()
    if isinstance(data, int | float | Decimal):
        number = codec.dumps(data)
        return f"({number})" if number.startswith("-") else number
    # Untyped, -$total would be ambiguous, and $total / 3 a division of integers.
    return _quoted(_literal_text(value)) + ("::numeric" if value.shape.type == "numeric" else "")


def _literal_text(value: Value) -> str:
    if not value.is_array:
        return Placeholder("", value, 0).text
    members = []
    for member in value.members():
        if member.data is None or member.is_array:
            members.append(_literal_text(member))
        else:
            text = codec.dumps(member.data) if member.shape.type in _JSON_TYPES else _literal_text(member)
            members.append('"' + re.sub(r'(["\\])', r"\\\1", text) + '"')
    return "{" + (";" if value.shape.type == "box[]" else ",").join(members) + "}"


def _quoted(text: str) -> str:
    if "\0" in text:
        raise BadValue("a value holds a NUL character, which PostgreSQL text cannot")
    # After E'...' and a line break, '...' continues that string, and its backslashes would escape.
    return _dollar_quoted(text) if "\\" in text else "'" + text.replace("'", "''") + "'"


def _dollar_quoted(text: str) -> str:
    tag = "$_v"
    while tag in text:
        tag += "_v"
    return f"{tag}${text}{tag}$"


def _identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _row_set(placeholder: Placeholder) -> str:
    rows = placeholder.value.members()
    columns: list[Column] = list(placeholder.value.shape.rows or ())
    if placeholder.value.shape.rows is None:
        columns = [(name, "") for name in dict.fromkeys(name for row in rows for name in row.data)]
    alias = _identifier(placeholder.written[1:-2].rpartition(".")[2])
    if not columns:
        return f"(SELECT NULL WHERE false) AS {alias}"
    lines = [", ".join(_cell(row.member(name), kind) for name, kind in columns) for row in rows]
    nulls = ", ".join(_cell(None, kind) for _, kind in columns)
    query = f"VALUES ({'), ('.join(lines)})" if rows else f"SELECT {nulls} WHERE false"
    return f"({query}) AS {alias}({', '.join(_identifier(name) for name, _ in columns)})"


def _cell(value: Value | None, kind: str) -> str:
    if value is None or value.data is None:
        text = "NULL"
    else:
        kind = kind or value.shape.type or ""
        text = _quoted(codec.dumps(value.data)) if kind in _JSON_TYPES else literal(value)
    # Without a length, character and bit would mean one of each.
    kind = re.sub(
        r"^(character|bit)(?=$|\[)", lambda found: "bpchar" if found[0] != "bit" else "varbit", kind
    )
    return f"{text}::{kind}" if kind and kind not in {"void", "record", "record[]"} else text
