"""The engine with its store in memory, and events delivered in any order that a test likes."""

import itertools
import json
import uuid
from collections import defaultdict

from msgspec.structs import replace

from pgdurable_celery.engine.advance import advance
from pgdurable_celery.engine.state import (
    Entry,
    Facts,
    Outcome,
    Resumed,
    Situation,
    Subtree,
    TimerFired,
    Upgrade,
    Waiter,
    Woken,
)
from pgdurable_celery.engine.upgrades.upgrade import upgrade
from pgdurable_celery.graph.envelope import to_envelope
from pgdurable_celery.graph.plan import Plan, node_id
from pgdurable_celery.graph.values import Value
from pgdurable_celery.reporting.inference import NodeReport, infer


def holds(subtree, node, item):
    return subtree.first <= node <= subtree.last and item[: len(subtree.item)] == subtree.item


class Simulator:
    def __init__(self, graph, given=None, run_id="0a1b2c3d"):
        self.envelope = to_envelope(graph)
        self.plan = Plan(self.envelope)
        facts = Facts(run_id, uuid.uuid4(), self.plan, Value.from_python(given), attempts=3)
        self.run = Situation(facts, now=1000.0)
        self.stored, self.names, self.shown = {}, {}, {}
        self.inbox, self.wakes, self.serials = defaultdict(dict), set(), itertools.count(1)
        self.waiting, self.voided, self.issued = [], [], []
        self.due = []  # Commands that have an event, whose rows stay until it is applied.
        self.ending, self.returned = None, []
        self.reads = 0
        self.apply([Woken()])

    # The engine's State

    def executions(self, keys):
        self.reads += len(keys)
        return [self.stored.get(key) for key in keys]

    def executions_of(self, nodes):
        return [each for each in self.stored.values() if nodes is None or each.node in nodes]

    def returned_plan(self, node):
        return next(
            (each.plan for each in self.returned if each.plan.root.number <= node <= each.plan.root.last),
            None,
        )

    def returned_with_undo(self):
        return [each.plan.root.number for each in self.returned]

    def bindings(self, keys):
        self.reads += len(keys)
        return [self.names.get(key) for key in keys]

    def all_bindings(self):
        return list(self.names.values())

    def waiters(self, signal):
        waiting = [each.execution for each in self.waiting + self.due if each.signal == signal]
        return [Waiter(*each.key, each.generation) for each in waiting]

    def oldest_signals(self, cursors):
        oldest = {name: min(self.inbox[name]) for name in cursors if self.inbox[name]}
        return {
            name: serial
            for name, serial in oldest.items()
            if serial <= cursors[name].announced or Woken(name, serial) not in self.wakes
        }

    def take_signal(self, name, serial):
        return self.inbox[name].pop(serial)

    def leave_shared_steps(self):
        return ()

    def vet(self, data):
        """Memory can hold anything."""

    # Driving it

    def upgrade(self, graph, *events, busy=None, **fork):
        """Raises `Refused`. By default every call is an attempt under way."""
        plan = Plan(to_envelope(graph))
        calls = [
            each for each in self.waiting + self.due if each.call and (busy is None or each.call.name in busy)
        ]
        asked = Upgrade(plan, uuid.uuid4(), frozenset(each.execution.key for each in calls), **fork)
        changes = upgrade(self.run, self, events, asked)
        self.plan, self.run = (
            plan,
            replace(self.run, facts=replace(self.run.facts, plan=plan, edition=asked.edition)),
        )
        self.stored, self.names, self.shown, self.waiting, self.returned, self.ending = (
            {},
            {},
            {},
            [],
            [],
            None,
        )
        self.voided = []  # Their rows are gone, so they cannot report under their old numbers.
        self.save(changes, events)
        self.issued = [
            each
            for each in self.issued
            if not (each.carried_from and any(each is new for new in changes.commands))
        ]
        self.waiting = [
            each for each in self.waiting if not (each.carried_from and each.limits and not each.call)
        ]

    def pause(self):
        self.run = replace(self.run, is_paused=True)

    def unpause(self):
        put_off = [each.execution for each in self.waiting if each.is_put_off]
        self.waiting, self.run = (
            [each for each in self.waiting if not each.is_put_off],
            replace(self.run, is_paused=False),
        )
        self.apply([Entry(*each.key, each.generation, each.progress.is_resumed) for each in put_off])

    def apply(self, events):
        if not self.ending:
            self.save(advance(self.run, self, events), events)

    def save(self, changes, events):
        self.due = []
        self.wakes -= {event for event in events if isinstance(event, Woken)}
        self.returned += changes.returned
        for subtree in self.with_returned(changes.abandoned):
            self.voided += [
                each for each in self.waiting if holds(subtree, *each.execution.key) and not each.is_put_off
            ]
            self.waiting = [each for each in self.waiting if not holds(subtree, *each.execution.key)]
        for subtree in changes.cleared:
            self.stored = {key: each for key, each in self.stored.items() if not holds(subtree, *key)}
            self.names = {key: each for key, each in self.names.items() if not holds(subtree, *key[:2])}
        for key, execution in changes.executions.items():
            before = self.stored.get(key)
            is_open = (
                before
                and before.generation == execution.generation
                and before.status in {"pending", "running"}
            )
            assert not before or before.generation < execution.generation or is_open, (
                "the fence would drop this"
            )
            self.stored[key] = execution
        for execution in sorted(changes.executions.values(), key=lambda each: each.item):
            shown = self.stored.get(self.shown[execution.node].key) if execution.node in self.shown else None
            if not shown or shown.item <= execution.item:
                self.shown[execution.node] = execution
        self.names |= changes.bindings
        self.waiting += changes.commands
        self.issued += changes.commands
        self.ending = changes.ending
        self.run = replace(self.run, now=self.run.now + 0.001, progress=changes.progress or self.run.progress)

    def with_returned(self, subtrees):
        found = list(subtrees)
        for each in self.returned:
            if any(holds(subtree, *each.task.key) for subtree in found):
                found.append(Subtree(each.plan.root.number, each.plan.root.last, each.task.item))
        return found

    def event_for(self, command, value=None, error=None):
        """The event that ends a command, which then no longer waits."""
        self.waiting = [each for each in self.waiting if each is not command]
        self.due.append(command)
        at = command.execution
        if command.call or command.child:
            return Outcome(at.key, at.generation, None if error else Value.from_python(value), error)
        self.run = replace(self.run, now=max(self.run.now, command.due_at))
        return TimerFired(at.key, at.generation)

    def finish(self, name, value=None, error=None):
        """End the one waiting task of this name."""
        (command,) = [each for each in self.waiting if each.call and each.call.name == name]
        self.apply([self.event_for(command, value, error)])

    def fire_timer(self):
        timers = [each for each in self.waiting if each.due_at and not (each.call or each.child)]
        self.apply([self.event_for(min(timers, key=lambda each: each.due_at))])

    def send(self, name, data=None):
        """Keep a signal, and return the event that tells of it."""
        wake = Woken(name, next(self.serials))
        self.inbox[name][wake.serial] = Value.from_python(data)
        self.wakes.add(wake)
        return wake

    def signal(self, name, data=None):
        self.apply([self.send(name, data)])

    def cancel(self, *events):
        self.run = replace(self.run, cancel_reason="stop")
        self.apply([*events, Woken()])

    def resume(self):
        self.run, self.ending = replace(self.run, resumes=self.run.resumes + 1), None
        self.apply([Resumed()])

    @property
    def running(self):
        return sorted(each.call.name for each in self.waiting if each.call)

    def rows(self):
        """What df.nodes would hold."""
        rows = []
        for place in self.plan.places:
            left, right, *extras = [child.id for child in place.children] + [None] * (2 - len(place.children))
            query = place.config.to_query()
            if place.condition or extras:
                links = {"condition_node": place.condition.id} if place.condition else {"extra_nodes": extras}
                query = json.dumps(links | json.loads(query or "{}"))
            row = NodeReport(place.id, place.kind, query, place.name, left, right)
            if shown := self.shown.get(place.number):
                row = replace(
                    row,
                    status="failed" if shown.error else shown.status,
                    status_details={
                        "execution_id": shown.stamp,
                        "skipped": list(map(node_id, shown.progress.skipped)),
                    },
                )
            rows.append(row)
        return rows

    def inferred(self):
        return infer(self.rows(), self.plan.root.id, has_ended=self.ending is not None)

    def statuses(self):
        """The inferred status of each named node."""
        found = defaultdict(list)
        for node in self.inferred():
            found[node.result_name].append(node.inferred_status)
        return {name: statuses[0] for name, statuses in found.items() if name}
