"""Putting a worker's secrets into a request, and keeping them out of what is stored."""

from __future__ import annotations

import json
import os
import re
from urllib.parse import quote, quote_plus

from msgspec.structs import replace

from pgdurable_celery.engine.calls import HttpCall
from pgdurable_celery.errors import BadValue
from pgdurable_celery.graph import secrets
from pgdurable_celery.settings import SECRET_PREFIX


class Secrets:
    def __init__(self, call: HttpCall) -> None:
        self._call = call
        self._used: set[str] = set()
        stand_in = secrets.pattern(call.secret_mark)
        if stand_in.search(f"{call.body}{call.parts}"):
            raise BadValue("a secret can go only in the URL or a header")
        self.masked_url = stand_in.sub("***", call.url)
        self.revealed = replace(
            call,
            url=stand_in.sub(self._in_url, call.url),
            headers={name: stand_in.sub(self._read, text) for name, text in call.headers.items()},
        )

    def _read(self, found: re.Match[str]) -> str:
        variable = SECRET_PREFIX + found[1].upper()
        if self._call.role:
            raise BadValue("secrets are only for runs started by the workers' own role")
        if not (secret := os.environ.get(variable, "").strip()):
            raise BadValue(f"the secret {found[1]} is not set: give the workers {variable}")
        escaped = json.dumps(secret)[1:-1]
        self._used |= {
            secret,
            escaped,
            escaped.replace("/", "\\/"),
            quote(secret, safe=""),
            quote_plus(secret),
        }
        return secret

    def _in_url(self, found: re.Match[str]) -> str:
        """One that begins the URL is a URL itself."""
        return quote(self._read(found), safe="") if found.start() else self._read(found)

    def hide(self, text: str) -> str:
        """A server may echo what it was sent."""
        for secret in sorted(self._used, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text
