"""The dialog that forks a run."""

from __future__ import annotations

from typing import Any, NamedTuple

from msgspec import Struct

from pgdurable_celery.client.runs import NOT_GIVEN
from pgdurable_celery.flower import texts
from pgdurable_celery.flower.dialogs.actions import pinned_definition
from pgdurable_celery.flower.dialogs.base import Dialog, Done, Field, Proposal, dialog_key
from pgdurable_celery.graph.plan import CANVAS_NAME, COMPILED_NAME, MAX_NODES
from pgdurable_celery.graph.values import read_json
from pgdurable_celery.reporting.inference import NodeReport, config_of
from pgdurable_celery.store.clients import filters, history
from pgdurable_celery.store.clients.queries import LIVE

_MAX_INPUT = 100_000


class Shown(Struct):
    #: The text that the field for the input began with.
    input: str
    pinned: dict[str, str]


class _Published(NamedTuple):
    name: str
    envelope: str
    settings: dict[str, Any]


def name_to_fork_from(node: NodeReport) -> str | None:
    """A function's call goes by its variable, or else by what it calls."""
    config = config_of(node)
    if int(node.node_id, 16) > MAX_NODES or ("source" in config and node.node_type == "VALUE"):
        return None
    if node.result_name and not node.result_name.startswith((CANVAS_NAME, COMPILED_NAME)):
        return node.result_name
    return config.get("task") or config.get("workflow") if "source" in config else None


class Fork(Dialog):
    SHOWN = Shown

    def propose(self, *path: str) -> Proposal:
        run = self.durable.get(path[0])
        info = run.refresh()
        subject = " ".join(filter(None, (info.workflow, run.id)))
        names = {
            name: "" for each in run.nodes() if each.status != "pending" and (name := name_to_fork_from(each))
        }
        if info.status == "pending" or (info.status == "completed" and not names):
            why = (
                "It has not begun"
                if info.status == "pending"
                else "It has completed, and has no named step to go on from"
            )
            return Proposal("Fork this run", subject, f"{why}. Start a new run instead.", None)
        given = self.gateway.ask(history.run_input(run.id, _MAX_INPUT))
        shown = Shown(given.text if given and given.size <= _MAX_INPUT else "", {})
        is_required = info.status == "completed"
        start = self.argument("from") or ""
        fields = [
            Field(
                "from",
                "The first step to do again",
                "text",
                start,
                "" if is_required else "Where it stopped",
                names,
                is_required,
            ),
            Field("data", "Its input, as JSON", "json", shown.input, "The same as the original's"),
        ]
        if info.workflow and info.workflow in self.gateway.ask(filters.published_names()):
            pinned_definition(self, info.workflow, shown.pinned)
            fields.append(Field("current", "On its workflow's current definition", "flag"))
        effect = "A new run will keep what was finished before that step, and do the rest again."
        warning = "The original is live, and goes on too. To have only the fork do the rest, cancel or pause the original first."
        return Proposal(
            "Fork this run", subject, effect, shown, warnings=[warning] * (info.status in LIVE), fields=fields
        )

    def confirm(self, shown: Shown, *path: str) -> Done:
        run, graph = self.durable.get(path[0]), None
        for name in shown.pinned if self.argument("current") else ():
            graph = _Published(name, pinned_definition(self, name, shown.pinned), {})
        given = self.json_argument("data")
        # An input that is left as it was keeps its types, which its JSON does not show.
        is_new = given and not (
            shown.input and texts.as_json(given.data) == texts.as_json(read_json(shown.input))
        )
        fork = run.fork(
            self.argument("from"), input=given if is_new else NOT_GIVEN, graph=graph, key=dialog_key(self)
        )
        return Done(f"Forked {run.id} as {fork.id}.", self.reverse_url("workflow", fork.id))
