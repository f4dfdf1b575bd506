"""The handlers of a run's page, and of its downloads."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from flower.utils.tasks import get_task_by_id
from tornado import web

from pgdurable_celery.client.runs import Run
from pgdurable_celery.engine.loop_metrics import HISTORY
from pgdurable_celery.flower.dialogs.actions import ACTIONS
from pgdurable_celery.flower.dialogs.forks import name_to_fork_from
from pgdurable_celery.flower.handlers import Page
from pgdurable_celery.flower.run import details, source, timeline
from pgdurable_celery.flower.run.details import Ask
from pgdurable_celery.flower.run.entries import Address
from pgdurable_celery.flower.run.history import History
from pgdurable_celery.graph.plan import COMPILED_NAME
from pgdurable_celery.reporting.inference import NodeReport
from pgdurable_celery.store.clients import history, sightings, spans
from pgdurable_celery.store.clients.history import Text
from pgdurable_celery.store.database.gateway import Gateway
from pgdurable_celery.views import RunView, view, view_with_nodes

_NUMBERS = re.compile(r"([0-9]{1,9}(\.[0-9]{1,9})*)?")
_MAX_KEPT = 20


class _OfRun(Page):
    #: What is wrong with the URL. The page is drawn all the same.
    mistake: str | None = None

    @contextlib.contextmanager
    def snapshot(self, run_id: str) -> Iterator[tuple[Ask, RunView, list[NodeReport]]]:
        """All is read as of one moment, so that the parts of the page agree."""
        with self.transaction("REPEATABLE READ") as connection:
            gateway = Gateway(
                self.gateway.database, connection, self.durable.settings.namespace, self.gateway.app
            )
            yield gateway.ask, *view_with_nodes(Run(gateway, run_id))

    def wanted(self, run: RunView, nodes: list[NodeReport]) -> Address | None:
        """What the URL chooses. Without a choice it is what has failed or is working, and so the page follows that."""
        if (node := self.argument("node")) is None:
            return _focus(run, nodes)
        if not re.fullmatch("[0-9a-f]{8}", node):
            return None
        item, iteration, at = map(self._numbers, ("item", "iteration", "at"))
        return Address(int(node, 16), item, iteration, next(iter(at), None))

    def _numbers(self, name: str) -> tuple[int, ...]:
        if not _NUMBERS.fullmatch(text := self.argument(name) or ""):
            self.mistake, text = (
                f"{text!r} is not the number of an item, an iteration or a turn, such as 7.",
                "",
            )
        return tuple(int(each) for each in text.split(".") if each)


def _focus(run: RunView, nodes: list[NodeReport]) -> Address | None:
    if (error := run.overview.error) and error.node:
        return Address(int(error.node, 16), error.item)
    structures = {each.node_id for each in nodes if each.left_node}
    waits = sorted(run.waits, key=lambda each: each.node_id in structures)  # Claimed work is first already.
    return next((Address(int(each.node_id, 16), each.item) for each in waits), None)


class OneRun(_OfRun):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        self.render(
            "workflow.html", knows_task=self._knows_task, **await self.read(lambda: self._page(run_id))
        )

    def _knows_task(self, task_id: object) -> bool:
        return get_task_by_id(self.application.events, str(task_id)) is not None

    def _page(self, run_id: str) -> dict[str, Any]:
        with self.snapshot(run_id) as (ask, run, nodes):
            past = History(ask, run, nodes, self.wanted(run, nodes))
            entry, is_function = past.chosen, source.is_function(nodes)
            step = next((each for each in run.walk() if entry and each.id == entry.node.node_id), None)
            is_pruned = any(each.total_iterations > HISTORY for each in run.loops)
            workflow = self.durable.workflows.get(run.info.workflow or "")
            seen = ask(sightings.matching({"ids": [run_id]}, 1))
            return {
                "run": run,
                "refusals": {
                    name: action(self, is_for_one=True).refusal(each)
                    for name, action in ACTIONS.items()
                    for each in seen
                },
                "rows": past.rows,
                "kept": ask(history.kept_signals(run_id, _MAX_KEPT)),
                "mistake": self.mistake or past.problem,
                "is_following": self.argument("node") is None,
                "step": step,
                "chosen": entry and details.details_of(ask, run, entry, step.status if step else None),
                "fork_from": entry and name_to_fork_from(entry.node),
                "values": {
                    title: _formatted(text) for title, text in details.texts_of(ask, run, entry).items()
                },
                "steps": msgspec.json.encode(run.steps).decode(),
                "is_function": is_function,
                "lines": source.lines_of(workflow, run, nodes, entry.number if entry else None)
                if is_function
                else None,
                "variables": (ask(history.variables(run_id, COMPILED_NAME)) or {}) if is_function else {},
                "timeline": timeline.lanes_of(run, ask(spans.of_run(run_id, is_pruned=is_pruned))),
                "is_pruned": is_pruned,
            }


def _formatted(given: Text) -> Text:
    """JSON is indented, with every digit kept, unless it is cut short or fits on a line."""
    if len(given.text) < given.size or given.size < 60:
        return given
    try:
        return Text(text := msgspec.json.format(given.text), len(text))
    except msgspec.DecodeError:
        return given


class State(Page):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        self.write_json(await self.read(lambda: view(self.durable.get(run_id))))


class Download(_OfRun):
    """The whole of a text that the page has cut short."""

    @web.authenticated
    async def get(self, run_id: str, title: str) -> None:
        if not (found := await self.read(lambda: self._whole(run_id, title))):
            raise web.HTTPError(404, "There is no such value any more.")
        self.set_header("Content-Type", "text/plain; charset=UTF-8")
        self.set_header("Content-Disposition", f'attachment; filename="{run_id}-{title}.txt"')
        self.write(found.text)

    def _whole(self, run_id: str, title: str) -> Text | None:
        if title == "variable":
            return self.gateway.ask(history.variable(run_id, self.argument("name") or ""))
        with self.snapshot(run_id) as (ask, run, nodes):
            entry = History(ask, run, nodes, self.wanted(run, nodes)).chosen
            return details.texts_of(ask, run, entry, None).get(title.capitalize())
