"""Putting a worker's secrets into a request, and keeping them out of what comes back."""

from __future__ import annotations

import html
import json
import os
import re
from urllib.parse import quote, quote_plus, unquote

import httpx
from msgspec.structs import replace

from pgdurable_celery.activities.http.proxy import basic_token
from pgdurable_celery.engine.calls import HttpCall
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import secrets
from pgdurable_celery.settings import SECRET_PREFIX

MASK = "***"
#: A shorter part of a secret, such as /v1, is likely to be in a response by chance.
_DISTINCTIVE = 8


def shown_url(call: HttpCall) -> str:
    """Credentials and the query, where tokens travel, stay out of errors, logs and spans too."""
    return re.sub(r"(?<=//)[^/?#]*@|[?#].*", "", secrets.pattern(call.secret_mark).sub(MASK, call.url))


class Secrets:
    """The secrets of one request. They are in the clear, so make this only where no error tracker reads the stack."""

    def __init__(self, call: HttpCall) -> None:
        self._call = call
        self._used: set[str] = set()
        #: Masking these in a result would spoil the data.
        self._only_in_errors: set[str] = set()
        self._whole_url = ""
        stand_in = secrets.pattern(call.secret_mark)
        if stand_in.search(f"{call.body}{call.parts}"):
            raise BadValue("a secret can go only in the URL or a header")
        self.revealed = replace(
            call,
            url=stand_in.sub(self._in_url, call.url),
            headers={name: stand_in.sub(self._read, text) for name, text in call.headers.items()},
        )

    def __bool__(self) -> bool:
        return bool(self._used or self._only_in_errors)

    def _read(self, found: re.Match[str]) -> str:
        variable = SECRET_PREFIX + found[1].upper()
        if self._call.role:
            raise BadValue("secrets are only for runs started by the workers' own role")
        if not (secret := os.environ.get(variable, "").strip()):
            raise BadValue(f"the secret {found[1]} is not set: give the workers {variable}")
        self._used.add(secret)
        # A server may repeat the token of "Bearer token" alone.
        if scheme_and_token := re.fullmatch(r"\w+ +(\S+)", secret):
            self._add_part(scheme_and_token[1])
        return secret

    def _in_url(self, found: re.Match[str]) -> str:
        """Escape a secret for its place in the URL, unless it begins the URL and so is an address itself."""
        if found.start():
            return quote(self._read(found), safe="")
        self._whole_url = self._read(found)
        return self._whole_url

    def add_parts_of(self, url: httpx.URL) -> None:
        """The revealed URL is sent in parts, each of which may come back alone."""
        if not self._used:
            return
        if url.host not in shown_url(self._call).lower():
            self._only_in_errors |= {url.host, url.raw_host.decode()}
        if url.userinfo.decode() not in self._call.url:
            self._add_part(basic_token(url))
            self._add_part(url.password or url.username)
        if self._whole_url:
            secret = httpx.URL(self._whole_url)
            for part in (
                secret.path,
                unquote(secret.query),
                *(text for _, text in secret.params.multi_items()),
            ):
                if len(part) >= _DISTINCTIVE:
                    self._used.add(part)
            self._only_in_errors |= {part for part in secret.path.split("/") if len(part) >= _DISTINCTIVE}

    def add_proxy(self, url: httpx.URL) -> None:
        """Mask the proxy's password only in errors. No target server sees it, so in a result that word is there by chance."""
        if url.userinfo:
            self._add_part(basic_token(url))
            self._only_in_errors |= {url.password or url.username} - {""}

    def _add_part(self, part: str) -> None:
        if part:
            (self._used if len(part) >= _DISTINCTIVE else self._only_in_errors).add(part)

    def hide(self, text: str) -> str:
        """Mask the secrets in some text, since a server may echo what it was sent."""
        return _masked(text, self._used)

    def hide_in_name(self, name: str) -> str:
        """Like `hide`, for a header's name, which has been put in lower case."""
        return _masked(name, {each for each in self._used if len(each) >= _DISTINCTIVE}, re.IGNORECASE)

    def hide_in_error(self, text: str) -> str:
        return _masked(text, self._used | self._only_in_errors, re.IGNORECASE)


def _masked(text: str, hidden: set[str], flags: int = 0) -> str:
    for secret in sorted(hidden, key=len, reverse=True):
        text = re.sub("".join(map(_any_spelling, secret)), MASK, text, flags=flags)
    return text


def _any_spelling(character: str) -> str:
    """A pattern for a character as a URL, JSON, HTML or a repr may write it. Encoders differ in which characters they escape."""
    if character.isascii() and character.isalnum():
        return character
    code, raw = ord(character), character.encode()
    percent = "".join(f"%{byte:02x}" for byte in raw)
    escapes = {
        percent,
        percent.replace("%", "%25"),
        quote_plus(character),
        json.dumps(character)[1:-1],
        f"\\u{code:04x}",
        f"\\{character}",
        repr(raw)[2:-1],
        html.escape(character),
        f"&#{code};",
        f"&#{code:03};",
        f"&#x{code:x};",
    }
    spellings = {character, raw.decode("latin-1"), *(each.lower() for each in escapes)}
    return f"(?i:{'|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))})"
