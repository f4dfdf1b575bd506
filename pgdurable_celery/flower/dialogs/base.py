"""What all dialogs share. A GET draws the proposal, with what it has shown in a hidden field. A POST acts on that."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from msgspec import Struct
from tornado import web

from pgdurable_celery.flower.handlers import Page


@dataclass
class Field:
    name: str
    label: str
    kind: Literal["text", "json", "choice", "flag"] = "text"
    value: str = ""
    placeholder: str = ""
    #: The choices, or for a text the suggestions, with their labels.
    options: Mapping[str, str] = field(default_factory=dict)
    is_required: bool = False


@dataclass
class Proposal:
    title: str
    #: The filter or the object.
    subject: str
    #: What will happen to whom.
    effect: str
    #: All that the confirmation relies on. It is None if there is nothing to confirm.
    shown: object
    notes: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    is_destructive: bool = False
    #: The names and matches of the signals that a run waits for, if the dialog is to warn of any other.
    awaited: list[tuple[str, str]] | None = None


class Done(Struct):
    #: Only what has happened.
    message: str
    go: str | None = None


def dialog_key(page: Page) -> str:
    """A key that only this dialog has, so that a confirmation which is sent twice counts once."""
    return f"dialog:{page.argument('key') or secrets.token_hex(8)}"


class Dialog(Page):
    #: The type of `Proposal.shown`.
    SHOWN: ClassVar[Any]

    def propose(self, *path: str) -> Proposal:
        raise NotImplementedError

    def confirm(self, shown: Any, *path: str) -> Done:
        raise NotImplementedError

    def check_xsrf_cookie(self) -> None:
        """Always require the token. Flower itself requires it only under OAuth."""
        super().check_xsrf_cookie()
        web.RequestHandler.check_xsrf_cookie(self)

    @web.authenticated
    async def get(self, *path: str) -> None:
        self._check_rights()
        proposal = await self.read(lambda: self.propose(*path), None)
        self.render("workflows_dialog.html", proposal=proposal, key=secrets.token_hex(8))

    @web.authenticated
    async def post(self, *path: str) -> None:
        self._check_rights()
        if (shown := self.exact_argument("shown", self.SHOWN)) is None:
            raise web.HTTPError(400, "There is nothing to confirm: open the dialog again.")
        self.write_json(await self.read(lambda: self.confirm(shown, *path), None))

    def _check_rights(self) -> None:
        if self.refusal:
            raise web.HTTPError(403, self.refusal)
