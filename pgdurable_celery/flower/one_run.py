"""A run's page, and its controls."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct
from tornado import web

from pgdurable_celery.client.runs import NOT_GIVEN, Run
from pgdurable_celery.errors import BadValue, DurableError
from pgdurable_celery.flower import timeline
from pgdurable_celery.flower.handlers import Action, Page
from pgdurable_celery.reporting.reports import AttemptReport
from pgdurable_celery.store.clients import details
from pgdurable_celery.store.clients.details import ChildState, ItemState
from pgdurable_celery.store.clients.operations import Wait
from pgdurable_celery.store.clients.queries import Query
from pgdurable_celery.views import RunView, StepView, view, walk

_MAX_RESULT = 20_000


class NodeDetails(Struct):
    """Of one item, if the node is in a map."""

    item: tuple[int, ...]
    item_input: str | None
    status: str
    sql: str | None  # Other settings may hold credentials.
    result: str | None
    result_size: int
    error: str | None
    stamp: str | None
    attempts: list[AttemptReport]
    waits: list[Wait]
    failed_items: list[ItemState]
    children: list[ChildState]
    #: The node that its items' links lead to.
    body: str
    #: The id of the nearest loop.
    loop: str | None

    def iteration_of(self, stamp: str) -> str | None:
        parts = stamp.split("::")
        return dict(zip(parts[::2], parts[1::2], strict=True)).get(self.loop, parts[1]) if self.loop else None


def _line_to(steps: list[StepView], node_id: str) -> list[StepView]:
    """The node, and then what it is drawn in."""
    above = {inner.id: step for step in walk(steps) for branch in step.branches for inner in branch.steps}
    line = [step for step in walk(steps) if step.id == node_id]
    while line and (outer := above.get(line[-1].id)):
        line.append(outer)
    return line


class _OfRun(Page):
    def item(self) -> tuple[int, ...] | None:
        parts = (self.argument("item") or "").split(".")
        if parts != [""] and not all(part.isdecimal() and len(part) < 10 for part in parts):
            raise BadValue("an item is its index, such as 0, or 2.5 in a map inside a map")
        return None if parts == [""] else tuple(map(int, parts))

    def details_of(self, run: RunView, node_id: str) -> NodeDetails | None:
        if not (line := _line_to(run.steps, node_id)):
            return None
        (step, *above), number = line, int(node_id, 16)
        ask: Callable[[Query[Any]], Any] = self.gateway.ask
        maps = [each for each in above if each.type == "MAP"]
        item = (self.item() or tuple(ask(details.shown_item(run.id, number)) or ())) if maps else ()
        item_input, failed = None, list[ItemState]()
        if of_map := step if step.type == "MAP" else next(iter(maps), None):
            body = int(of_map.id, 16) + 1
            failed = ask(details.items(run.id, body if step is of_map else number, body, None)) or []
            own = ask(details.items(run.id, number, int(maps[0].id, 16) + 1, item)) if maps else None
            item_input = own[0].input if own else None
        ended = ask(details.outcome(run.id, number, item))
        status = step.status if not item else ended.status if ended else "pending"
        text = ended and status == "completed" and ended.result
        result = msgspec.json.format(text) if text else None
        inside = walk([step] if step.type in {"CHILD", "MAP"} else [])
        child = next((each for each in inside if each.type == "CHILD"), None)
        return NodeDetails(
            item,
            item_input,
            step.status if status == "running" and step.status == "skipped" else status,
            ask(details.statement(run.id, node_id)) if step.type == "SQL" else None,
            result and result[:_MAX_RESULT],
            len(result or ""),
            ended.error if ended and status == "failed" else None,
            ended.stamp if ended else None,
            ask(details.attempts(run.id, node_id, item, AttemptReport)) or [],
            [each for each in run.waits if each.node_id == node_id and each.item == item],
            failed,
            (ask(details.children(run.id, int(child.id, 16))) or []) if child else [],
            step.branches[0].steps[-1].id if step.type == "MAP" else node_id,
            next((each.id for each in above if each.type == "LOOP"), None),
        )


class OneRun(_OfRun):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        self.render("workflow.html", **await self.read(lambda: self._page(run_id)))

    def _page(self, run_id: str) -> dict[str, Any]:
        run = view(self.durable.get(run_id))
        steps = {step.id: step for step in run.walk()}
        busy = next(
            (step.id for step in steps.values() if step.status == "running" and not step.branches), None
        )
        chosen = self.argument("node") or (run.overview.error and run.overview.error.node) or busy
        step = steps.get(chosen or "")
        return {
            "run": run,
            "step": step,
            "node": step and self.details_of(run, step.id),
            "steps": msgspec.json.encode(run.steps).decode(),
            "names": sorted({each.name for each in steps.values() if each.name and each.status != "pending"}),
            "timeline": timeline.lanes_of(run, steps),
        }


class State(Page):
    @web.authenticated
    async def get(self, run_id: str) -> None:
        self.write_json(await self.read(lambda: view(self.durable.get(run_id))))


class OneNode(_OfRun):
    @web.authenticated
    async def get(self, run_id: str, node_id: str) -> None:
        if not (found := await self.read(lambda: self.details_of(view(self.durable.get(run_id)), node_id))):
            raise web.HTTPError(404, "the run has no such node")
        self.write_json(found)


class WholeResult(_OfRun):
    @web.authenticated
    async def get(self, run_id: str, node_id: str) -> None:
        ended = await self.read(
            lambda: self.gateway.ask(details.outcome(run_id, int(node_id, 16), self.item() or ()))
        )
        if not (ended and ended.result):
            raise web.HTTPError(404, "the node has no result")
        self.set_header("Content-Type", "application/json")
        self.set_header("Content-Disposition", f'attachment; filename="{run_id}-{node_id}.json"')
        self.write(ended.result)


class ActOnRun(Action):
    def act(self, *path: str) -> dict[str, object] | None:
        run_id, action = path
        answer: dict[str, object] | None = getattr(self, f"_{action}")(self.durable.get(run_id))
        return answer

    def _signal(self, run: Run) -> dict[str, object] | None:
        name, match, key = self.argument("name") or "", self.argument("match"), self.argument("key")
        is_sent = run.signal(name, self.json_argument("data"), match=match, key=key)
        _check_live(is_sent or run.status() in {"pending", "running"})
        return None if is_sent else {"message": "That signal had been sent already."}

    def _cancel(self, run: Run) -> None:
        _check_live(run.cancel(self.argument("reason") or "Cancelled in Flower"))

    def _pause(self, run: Run) -> None:
        _check_live(run.pause())

    def _resume(self, run: Run) -> dict[str, object] | None:
        with warnings.catch_warnings(record=True) as notes:
            warnings.simplefilter("always", UserWarning)
            run.resume(result=self.json_argument("data") or NOT_GIVEN)
        return {"message": str(notes[0].message)} if notes else None

    def _upgrade(self, run: Run) -> dict[str, object]:
        is_current = run.upgrade().unchanged
        return {
            "message": "It is on the current definition already." if is_current else "It has been upgraded."
        }

    def _fork(self, run: Run) -> dict[str, object]:
        graph = run.refresh().workflow if self.argument("current") else None
        given = self.json_argument("data") or NOT_GIVEN
        key = self.argument("key") and f"fork:{self.argument('key')}"
        fork = run.fork(self.argument("from"), input=given, graph=graph, key=key)
        return {"go": self.reverse_url("workflow", fork.id)}

    def _delete(self, run: Run) -> dict[str, object]:
        run.delete()
        return {"go": self.reverse_url("workflows")}


def _check_live(is_live: bool) -> None:
    if not is_live:
        raise DurableError("The run has ended already.")
