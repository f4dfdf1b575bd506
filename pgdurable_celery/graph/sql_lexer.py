"""Just enough of PostgreSQL's lexical rules to know where each character of a statement stands.

It assumes standard_conforming_strings, which the SQL activity sets.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from pgdurable_celery.graph.placeholders import PLACEHOLDER

_LETTER = "A-Za-z_\x80-\U0010ffff"
# Repeated groups are atomic, not possessive: before Python 3.11.5 a possessive one matches wrongly.
# Two quoted parts with only a line break between them are one string, of the first part's kind.
_CONTINUATION = r"'(?>(?:[ \t\f\v]|--[^\n\r]*+)*)[\n\r](?>(?:[ \t\n\r\f\v]|--[^\n\r]*+[\n\r])*)'"
_PLAIN_BODY = rf"(?>(?:[^']++|''|{_CONTINUATION})*)"
_TOKEN = re.compile(
    rf"""
      (?P<space>[ \t\n\r\f\v]++)
    | (?P<comment>--[^\n\r]*+)
    | (?P<block_comment>/\*)
    | (?P<escape_string>[eE]'(?>(?:[^'\\]++|\\.|''|{_CONTINUATION})*)')
    | (?P<other_string>(?:[bBxX]|[uU]&)'{_PLAIN_BODY}')
    | (?P<string>[nN]?'{_PLAIN_BODY}')
    | (?P<identifier>"(?>(?:[^"]++|"")*)")
    | (?P<unterminated>[eE]?'.*|".*)
    | (?P<dollar_string>\$(?:[{_LETTER}][{_LETTER}0-9]*+)?\$)
    | (?P<word>[{_LETTER}][{_LETTER}0-9$]*+)
    | (?P<symbol>.)
    """,
    re.VERBOSE | re.DOTALL,
)
#: The pieces of a quoted string that are not its text: escapes, and the seams of continuations.
PLAIN_SEAM = re.compile(rf"(''|{_CONTINUATION})")
ESCAPE_SEAM = re.compile(rf"(\\.|''|{_CONTINUATION})", re.DOTALL)
_COMMENT_EDGE = re.compile(r"/\*|\*/")


class Token(NamedTuple):
    kind: str  # a group of _TOKEN, or "placeholder"
    start: int
    end: int


def token_at(sql: str, start: int) -> Token:
    match = _TOKEN.match(sql, start)
    assert match
    assert match.lastgroup
    if match.lastgroup == "block_comment":
        depth = 0
        for edge in _COMMENT_EDGE.finditer(sql, start):
            depth += 1 if edge[0] == "/*" else -1
            if not depth:
                return Token("comment", start, edge.end())
        return Token("unterminated", start, len(sql))
    if match.lastgroup == "dollar_string":
        close = sql.find(match[0], match.end())
        if close < 0:
            return Token("unterminated", start, len(sql))
        return Token("dollar_string", start, close + len(match[0]))
    if match.lastgroup == "symbol" and (placeholder := PLACEHOLDER.match(sql, start)):
        return Token("placeholder", start, placeholder.end())
    return Token(match.lastgroup, start, match.end())


def tokens(sql: str) -> Iterator[Token]:
    position = 0
    while position < len(sql):
        token = token_at(sql, position)
        position = token.end
        yield token


def words(sql: str) -> Iterator[str]:
    """The statement's tokens in upper case, less spaces, comments and semicolons."""
    for token in tokens(sql):
        if token.kind not in {"space", "comment"} and sql[token.start] != ";":
            yield sql[token.start : token.end].upper()
