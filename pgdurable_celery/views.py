"""A run as an operator sees it. The command line and the Flower pages both draw this."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from msgspec import Struct

from pgdurable_celery.client.runs import Run
from pgdurable_celery.graph import codec
from pgdurable_celery.graph.refs import Expression
from pgdurable_celery.reporting import explain
from pgdurable_celery.reporting.inference import NodeReport, children, config_of, infer
from pgdurable_celery.reporting.reports import LoopReport, MapReport
from pgdurable_celery.store.clients import filters, operations, queries, streams
from pgdurable_celery.store.clients.operations import Overview, Wait
from pgdurable_celery.store.clients.queries import LIVE

MAX_ROWS = 2000
#: What a part of a function's line is called, which is shown only if it fails.
HIDDEN = "a value for the next line"
_MAX_STREAMS, _MAX_EVENTS, _MAX_TEXT = 10, 1000, 4000


class Branch(Struct):
    title: str
    steps: list[StepView]


class StepView(Struct, omit_defaults=True):
    id: str
    type: str
    text: str
    name: str | None
    status: str
    #: Why it was skipped or failed, what it waits for, or how far it has come.
    note: str = ""
    decided_by: str | None = None
    signal: str | None = None
    progress: MapReport | None = None
    branches: list[Branch] = []
    #: It reads as skipped, but it had begun.
    is_stopped: bool = False
    #: It shows one item of a map, and has failed for others. Or it is a map with such a step in it.
    has_failures: bool = False
    #: Its own work is done, and its status is that of the graph that it has returned.
    has_returned: bool = False

    @property
    def title(self) -> str:
        return f"{self.text} as {self.name}" if self.name else self.text


class StreamView(Struct):
    name: str
    count: int
    #: Its end, without what has been superseded by another attempt. Text is joined, and anything else has a line of its own.
    text: str


class RunView(Struct):
    id: str
    status: str
    label: str | None
    output: str | None
    overview: Overview
    info: queries.RunState
    waits: list[Wait]
    #: Sequences are flattened into their steps.
    steps: list[StepView]
    loops: list[LoopReport] = []
    streams: list[StreamView] = []

    @property
    def state(self) -> str:
        """Its status, with what that leaves out."""
        if self.status in LIVE and self.overview.cancel_reason is not None:
            return "cancelling"
        return "undoing" if self.status in LIVE and self.overview.has_undone else self.status

    @property
    def notices(self) -> list[str]:
        when = "when it is resumed" if self.status == "failed" else "when a worker is free"
        reason = self.overview.cancel_reason
        notices = {
            f"Cancelling, once its undo steps have run: {reason}": self.state == "cancelling",
            "It has failed, and is running its undo steps.": self.state == "undoing",
            f"It moves to a new graph {when}.": self.info.is_upgrading,
            f"Its last upgrade was refused: {self.info.upgrade_refusal}": self.info.upgrade_refusal,
        }
        locks = [
            f"It is waiting for a lock: {each.detail or 'it has just been released'}."
            for each in self.waits
            if each.waits_for == "lock"
        ]
        return [text for text, holds in notices.items() if holds] + locks

    def walk(self) -> Iterator[StepView]:
        return walk(self.steps)


def walk(steps: list[StepView]) -> Iterator[StepView]:
    pending = steps[::-1]
    while pending:
        yield (step := pending.pop())
        pending += [each for branch in step.branches for each in branch.steps][::-1]


def steps_of(nodes: list[NodeReport]) -> list[StepView]:
    """Of a graph that is not a run."""
    return _Tree(nodes, [], [], [], {}).steps(nodes[0].node_id) if nodes else []


def view(run: Run) -> RunView:
    return view_with_nodes(run)[0]


def view_with_nodes(run: Run) -> tuple[RunView, list[NodeReport]]:
    def ask(query: queries.Query[Any]) -> Any:
        return run._found(run._gateway.ask(query))

    root, status, label, output, nodes = ask(queries.snapshot(run.id, NodeReport, is_brief=True))
    nodes = infer(nodes, root, has_ended=status not in LIVE)
    waits, loops, maps = (
        ask(queries.rows_of(function, run.id, row, MAX_ROWS))
        for function, row in (("waits", Wait), ("loop_metrics", LoopReport), ("map_progress", MapReport))
    )
    overview, info = ask(operations.overview(run.id)), ask(filters.state(run.id))
    steps = _Tree(nodes, waits, loops, maps, overview.failed_items).steps(root)
    output = output and output[:2000]
    return RunView(
        run.id, status, label, output, overview, info, waits, steps, loops, _streams_of(run)
    ), nodes


def _streams_of(run: Run) -> list[StreamView]:
    lengths = sorted(run._found(run._gateway.ask(streams.lengths(run.id, _MAX_STREAMS))))
    wanted = [streams.Wanted(run.id, name, max(last - _MAX_EVENTS, 0)) for name, last in lengths]
    pages = run._gateway.ask(streams.read(wanted)) if wanted else []
    return [_stream_view(each, page) for each, page in zip(wanted, pages, strict=True) if page]


def _stream_view(wanted: streams.Wanted, page: streams.Page) -> StreamView:
    # What is followed by nothing stays, to show how far the task had come.
    replaced = {each.attempt for each in page.events[:-1] if each.superseded in {"retried", "failed"}}
    text = ""
    for event in (each for each in page.events if each.attempt not in replaced):
        data = event.value.data
        line = f"[{event.superseded}]" if event.superseded else codec.dumps(data)
        text += data if isinstance(data, str) else "\n" * (text[-1:] not in {"", "\n"}) + f"{line}\n"
    is_cut = wanted.after > 0 or len(text) > _MAX_TEXT
    return StreamView(wanted.name, page.last, "…" * is_cut + text[-_MAX_TEXT:].rstrip("\n"))


class _Tree:
    def __init__(
        self,
        nodes: list[NodeReport],
        waits: list[Wait],
        loops: list[LoopReport],
        maps: list[MapReport],
        failed_items: dict[str, int],
    ) -> None:
        self.failed_items = failed_items
        self.nodes = {node.node_id: node for node in nodes}
        self.loops = {each.node_id: each for each in loops}
        self.maps = {each.node_id: each for each in maps}
        self.waits: dict[str, list[Wait]] = defaultdict(list)
        for wait in waits:
            if wait.waits_for != "lock":  # That is the whole run's.
                self.waits[wait.node_id].append(wait)

    def steps(self, node_id: str) -> list[StepView]:
        steps, pending = [], [node_id]
        while pending:
            node = self.nodes[pending.pop()]
            slots = list(children(node))
            if config_of(node).get("source") == "" and node.inferred_status != "failed":
                continue
            if node.node_type in explain.UNDRAWN or explain.is_flat(node):
                pending += [child for _, child in reversed(slots)]
                slots = []
            if node.node_type not in explain.UNDRAWN:
                steps.append(self._step(node, slots[::-1] if node.node_type == "LOOP" else slots))
        return steps

    def _step(self, node: NodeReport, slots: list[tuple[int, str]]) -> StepView:
        step = StepView(
            node.node_id,
            node.node_type,
            explain.text_of(node) or HIDDEN,
            explain.name_of(node),
            node.inferred_status,
            "; ".join(filter(None, (_condition_of(node), self._note(node)))),
            self._decider_of(node),
            config_of(node).get("signal_name"),
            self.maps.get(node.node_id) if node.inferred_status != "pending" else None,
            [
                Branch(explain.heading(node.node_type, slot)[2:-1], steps)
                for slot, child in slots
                if (steps := self.steps(child))
            ],
            _is_stopped(node),
        )
        if (failed := self.failed_items.get(step.id)) and step.status != "failed":
            step.has_failures, step.note = (
                True,
                "; ".join(filter(None, (f"failed for {failed:,} item(s)", step.note))),
            )
        if step.type == "MAP" and step.status != "failed" and self.failed_items:
            step.has_failures = any(each.id in self.failed_items for each in walk([step]))
        if node.node_type == "TASK" and step.branches:
            _number_turns(step)
        step.has_returned = explain.is_flat(node) and bool(node.left_node)
        return step

    def _note(self, node: NodeReport) -> str:
        status, waits = node.inferred_status, self.waits[node.node_id]
        if status == "skipped":
            why = self._why_skipped(node, self.nodes.get(node.inferred_status_from_ancestor_id or ""))
            if not _is_stopped(node):
                return f"skipped: {why}"
            return "; ".join(filter(None, (f"ran, and was stopped: {why}", self._how_far(node))))
        if status == "pending":
            return (
                _waiting(node, waits[0])
                if waits and waits[0].waits_for in {"debounce", "resume", "child"}
                else ""
            )
        notes = [self._how_far(node)]
        if status == "failed" and not node.left_node:
            notes.append(str(node.result).partition("\n")[0][:300])
        elif status == "running" and node.node_type == "SIGNAL":
            until = f" until {_time(waits[0].until)}" if waits and waits[0].until else ""
            notes.append(f"waiting for the signal{_matches(waits)}{until}")
        elif status == "running" and waits:
            more = f" (and {len(waits) - 1} more items)" if waits[1:] else ""
            notes.append(_waiting(node, waits[0]) + more)
        return "; ".join(filter(None, notes))

    def _how_far(self, node: NodeReport) -> str:
        if loop := self.loops.get(node.node_id):
            is_in_body = node.inferred_status == "running" and not self.waits[node.node_id]
            is_cut_short = node.inferred_status == "failed" and "source" in config_of(node)
            iteration = loop.total_iterations + (is_in_body or is_cut_short)
            streak = f", {loop.consecutive_failures} in a row" if loop.consecutive_failures else ""
            return f"iteration {iteration}: {loop.total_successes} ok, {loop.total_failures} failed{streak}"
        if items := self.maps.get(node.node_id):
            failed = f", {items.failed:,} failed" if items.failed else ""
            return f"{items.completed:,} of {items.total:,} done{failed}"
        return ""

    def _decider_of(self, node: NodeReport) -> str | None:
        decider = self.nodes.get(node.inferred_status_from_ancestor_id or "")
        return self._drawn(decider).node_id if decider else None

    def _drawn(self, node: NodeReport) -> NodeReport:
        """A sequence is not drawn, so the step that ended it stands for it."""
        while node.node_type in explain.UNDRAWN:
            left, *rest = (self.nodes[child] for _, child in children(node))
            node = next(
                (each for each in rest if each.inferred_status in {"completed", "failed", "running"}), left
            )
        return node

    def _why_skipped(self, node: NodeReport, decider: NodeReport | None) -> str:
        if decider is None:
            return "the run ended"
        is_listed, step = (decider.status_details or {}).get("skipped"), self._drawn(decider)
        name = repr(step.result_name) if explain.name_of(step) else explain.text_of(step)
        name += f" #{int(step.node_id, 16)}" * bool(step.left_node and not step.result_name)
        if decider.node_type == "THEN" and decider.status != "failed" and is_listed:
            return "the run was past this point when it was upgraded"
        if config_of(step).get("source") == "" and step.inferred_status == "failed":
            return "a value that it needs could not be worked out"
        if config_of(step).get("source") == "":
            return (
                "it ran in an earlier iteration"
                if node.status == "completed"
                else "the function went another way"
            )
        if decider.node_type in explain.UNDRAWN:
            return f"{name} {'failed' if decider.status == 'failed' else 'ended the sequence'}"
        if decider.node_type == "JOIN" and is_listed:
            return "a branch that it comes after did not complete"
        if decider.node_type == "IF" and decider.right_node and decider.left_node:
            other = decider.left_node if node.node_id >= decider.right_node else decider.right_node
            if node.node_id >= decider.left_node and self.nodes[other].inferred_status == "failed":
                return f"{name} chose the other arm"
        hows = {"IF": "chose the other arm", "RACE": "was won by another"}
        how = "timed out" if decider.node_type == "TIMEOUT" else "failed"
        return f"{name} {how if decider.status == 'failed' else hows.get(decider.node_type, 'ended')}"


def _number_turns(first: StepView) -> None:
    later = [each for each in walk(first.branches[0].steps) if each.has_returned or each.text == first.text]
    for number, each in enumerate(sorted(later, key=lambda each: each.id), 2):
        each.note = f"turn {number}" + (
            "; returned a graph" if each.has_returned else f"; {each.note}" * bool(each.note)
        )


def _is_stopped(node: NodeReport) -> bool:
    return node.inferred_status == "skipped" and node.status == "running"


def _condition_of(node: NodeReport) -> str:
    config = config_of(node) if node.node_type in {"IF", "LOOP"} else {}
    word = "if" if node.node_type == "IF" else "while"
    if "condition" in config and "source" not in config:
        return f"{word} {Expression.model_validate(config['condition'])}"
    return f"if {config['result_name']} has rows" if "condition_type" in config else ""


def _waiting(node: NodeReport, wait: Wait) -> str:
    until = _time(wait.until)
    timers = {"LOOP": f"next at {until}", "TIMEOUT": f"times out at {until}"}
    return {
        "worker": f"running on {wait.detail or 'a worker'}" + (f": {wait.progress}" if wait.progress else ""),
        "slot": f"waiting for a worker on the queue {wait.detail}" if wait.detail else "waiting for a worker",
        "deploy": "no worker knows this task yet: check its name, and that a worker imports it",
        "limit": f"waiting for the limit {wait.detail}",
        "debounce": f"taking in further starts until {until}",
        "retry": f"retrying at {until}",
        "timer": timers.get(node.node_type, f"waiting until {until}"),
        "child": f"waiting for run {wait.detail}",
        "resume": "paused",
        "report": f"waiting for a report from the queue {wait.detail or 'it went to'} until {until}",
    }[wait.waits_for]


def _matches(waits: list[Wait]) -> str:
    matches = [each.match for each in waits if each.match is not None]
    more = f" and {len(matches) - 5} more" if matches[5:] else ""
    return f" with the match {', '.join(matches[:5])}{more}" if matches else ""


def _time(moment: datetime | None) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if moment else ""
