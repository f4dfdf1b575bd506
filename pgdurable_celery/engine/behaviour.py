"""The base of each kind of node's behaviour."""

from __future__ import annotations

from datetime import timedelta
from decimal import Decimal
from typing import Any

from pgdurable_celery.engine.names import Names
from pgdurable_celery.engine.state import Execution, Key, Limits, Need
from pgdurable_celery.engine.workspace import Workspace
from pgdurable_celery.errors import BadValue, NodeError, SchemaError
from pgdurable_celery.graph import configs, flow
from pgdurable_celery.graph.plan import WRAPPERS, Place
from pgdurable_celery.graph.refs import Expression
from pgdurable_celery.graph.values import Value


class Behaviour:
    """One running execution, and what it does when something happens to it.

    An error about data, raised by any of the three hooks, fails the node.
    """

    def __init__(self, workspace: Workspace, execution: Execution) -> None:
        self.workspace = workspace
        self.execution = execution
        self.place = workspace.place(execution.node)

    def enter(self) -> None:
        """It has just begun. On a resume, it still has the progress that it had made."""
        self.enter_child(self.place.children[0])

    def child_ended(self, child: Execution) -> None:
        self.workspace.end_as(self.execution, child)

    def timer_fired(self) -> None:
        """The time that it gave to `set_timer` has come."""

    @property
    def names(self) -> Names:
        return self.workspace.names(self.execution)

    @property
    def is_carried(self) -> bool:
        """It was running before an upgrade, and is entered again only to go on with that."""
        return self.execution.key in self.workspace.carried

    @property
    def race(self) -> Key | None:
        """The outermost race that it is in."""
        if "RACE" not in self.place.plan.kinds:
            return None
        races = [above for above in self.place.ancestors() if above.kind == "RACE"]
        return (races[-1].number, self.execution.item[: races[-1].maps]) if races else None

    @property
    def deadline(self) -> float | None:
        """The deadline of the nearest timeout around it."""
        if "TIMEOUT" not in self.place.plan.kinds:
            return None
        keys = [
            key
            for key in self.workspace.ancestry_keys(self.execution.key)
            if self.workspace.place(key[0]).kind == "TIMEOUT"
        ]
        return min(
            (each.progress.until for each in self.workspace.executions(keys) if each and each.progress.until),
            default=None,
        )

    @property
    def limits_around(self) -> list[Place]:
        if "LIMIT" not in self.place.plan.kinds:
            return []
        return [up for up in self.place.ancestors() if up.kind == "LIMIT"]

    @property
    def is_in_limit(self) -> bool:
        return self.workspace.run.facts.is_limited or bool(self.limits_around)

    def limits_of(self, place: Place) -> Limits:
        """The limits of a LIMIT node, which is this node or an ancestor."""
        rules = place.settings(configs.Limits).limits
        needs = tuple(
            Need(
                rule.name,
                flow.key_of(rule.per, self.names) if rule.per else None,
                rule.concurrency,
                rule.rate_count,
                rule.rate_period,
            )
            for rule in rules
        )
        self.workspace.vet(needs)
        is_first = all(up.kind in WRAPPERS and up.children[0].contains(place) for up in place.ancestors())
        costs = tuple(self._cost(rule.cost) for rule in rules) if any(rule.cost for rule in rules) else None
        return Limits(needs, is_first, None if place.limited_work else place.last, place.limits_run, costs)

    def _cost(self, cost: Expression | None) -> int:
        if not self.workspace.run.takes_costs:
            raise BadValue(f"a limit cannot have a cost yet: {SchemaError.unmigrated()}")
        value = cost.evaluate(self.names) if cost else Value(1)
        return flow.permits_for((value.first_cell() or value).to_python())

    def enter_child(self, child: Place) -> None:
        self.workspace.enter(self.execution, child)

    def remember(self, **progress: Any) -> None:
        self.execution = self.workspace.remember(self.execution, **progress)

    def set_timer(self, until: float, **progress: Any) -> None:
        self.execution = self.workspace.set_timer(self.execution, until, **progress)

    def abandon(self) -> None:
        self.workspace.abandon(self.place, self.execution.item)

    def complete(self, value: Value, *, broke: bool | str = False) -> None:
        self.workspace.vet(value)
        self.workspace.complete(self.execution, value, broke=broke)

    def fail(self, error: NodeError, prefix: str = "") -> None:
        self.workspace.fail(self.execution, error, prefix)

    def seconds(self, duration: float | Expression) -> float:
        if not isinstance(duration, Expression):
            return duration
        value = duration.evaluate(self.names)
        return seconds_of((value.first_cell() or value).to_python())


def seconds_of(given: object) -> float:
    number = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(number, Decimal):
        number = float(number)
    if not isinstance(number, int | float) or not 0 <= number <= configs.MAX_SECONDS:
        raise BadValue(f"expected a number of seconds, from 0 to a thousand years, not {given!r:.60}")
    return number
