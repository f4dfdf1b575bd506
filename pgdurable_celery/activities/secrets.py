"""Putting a worker's secrets into a request, and keeping them out of what is stored."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import quote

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
        self._used.add(secret)
        return secret

    def _in_url(self, found: re.Match[str]) -> str:
        secret = self._read(found)
        # An error shows a URL without its query, and so a whole secret one in a shorter form.
        written = quote(secret, safe="") if found.start() else secret
        self._used |= {written, written.partition("?")[0]}
        return written

    def hide(self, data: Any) -> Any:
        """A server may echo what it was sent."""
        if isinstance(data, dict):
            return {key: self.hide(each) for key, each in data.items()}
        for secret in sorted(self._used, key=len, reverse=True) if isinstance(data, str) else ():
            data = data.replace(secret, "***")
        return data
