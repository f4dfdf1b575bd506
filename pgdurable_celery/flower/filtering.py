"""The filter of runs, as a page's URL has it."""

from __future__ import annotations

import re
from datetime import UTC
from urllib.parse import urlencode

from pgdurable_celery.client import typed
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.handlers import Page
from pgdurable_celery.store.clients import filters
from pgdurable_celery.store.clients.filters import Conditions, Filter

#: Counting further would make a page slow, and tell nobody anything.
MAX_COUNT = 100_000
_FLAGS = {"top_level", "paused", "undo_failed"}
_TIMES = {"since", "until", "ended_since", "ended_until"}


class Filtered(Page):
    @property
    def given(self) -> dict[str, str]:
        """A schedule's key is taken as it is, since it comes from a link."""
        found = {
            name: self.get_argument(name, "", strip=name != "schedule", escape=False)
            for name in Filter.__annotations__
        }
        return {name: text for name, text in found.items() if text}

    def conditions(self) -> Conditions:
        """Raises `BadValue`."""
        return filters.conditions({name: _condition(name, text) for name, text in self.given.items()})

    def described(self) -> str:
        return "; ".join(
            name.replace("_", " ") + f" {texts.quoted(text)}" * (name not in _FLAGS or text != "1")
            for name, text in self.given.items()
        )

    def link(self, **changes: str | None) -> str:
        query = urlencode({name: text for name, text in (self.given | changes).items() if text})
        return str(self.reverse_url("workflows")) + (f"?{query}" if query else "")


def _condition(name: str, text: str) -> object:
    if name == "tags":
        return typed.tags(re.split(r",\s*(?=[^,=]+=)", text))
    if name == "ids":
        return text.replace(",", " ").split()
    if name in _TIMES:
        return typed.moment(text, UTC)
    return text not in {"0", "false"} if name in _FLAGS else text
