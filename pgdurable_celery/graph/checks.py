"""Mistakes that can be seen in a graph before it runs.

A start from Python checks its graph at once. Any other learns of a mistake as a failed run,
since a worker checks before the first step.
"""

from __future__ import annotations

import difflib
import graphlib
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator

from pgdurable_celery.graph import configs, sql_text
from pgdurable_celery.graph.plan import WORK, Place, Plan, invalid
from pgdurable_celery.graph.refs import name_in

TRANSACTION_CONTROL = (
    "a SQL node cannot control its transaction: it is one statement, which the engine commits"
)

#: A limit's name and key. The same ref means something else in a child run, so the key includes the run's depth.
_Place = tuple[str, tuple[int, str] | None]


def check(plan: Plan, outer_names: Collection[str] = ()) -> None:
    """`outer_names` are those of the graphs that a returned graph stands in."""
    for place in plan.places:
        if isinstance(place.config, configs.Break) and not _has_target(place, place.config.label):
            raise invalid(place.path, "a break is outside of a loop; it can only end a loop around it")
        if isinstance(place.config, configs.Sql) and sql_text.controls_transaction(place.config.text):
            raise invalid(place.path, TRANSACTION_CONTROL)
        for name in map(name_in, paths_read_by(place)):
            if name not in outer_names:
                _check_name(plan, place, name)
    if "LIMIT" in plan.by_kind or "CHILD" in plan.by_kind:
        _check_nesting(plan)


_checked: weakref.WeakSet[Plan] = weakref.WeakSet()


def check_once(plan: Plan) -> None:
    """For a plan that many runs share."""
    if plan not in _checked:
        check(plan)
        _checked.add(plan)


def paths_read_by(place: Place) -> Iterator[str]:
    yield from place.config.paths()
    for option in place.options.celery_refs.values() if place.kind in WORK else ():
        yield from option.paths()


def _check_nesting(plan: Plan) -> None:
    """Refuse a graph in which one run could hold a place that it, or a run that it holds up, then waits for."""
    taken_inside: dict[_Place, set[_Place]] = defaultdict(set)

    def walk(plan: Plan, depth: int, by_parents: set[_Place]) -> None:
        def held_around(place: Place) -> set[_Place]:
            ancestry = {number for number, _ in place.ancestry}
            around = [up for up in place.ancestors() if up.number in ancestry or up.limits_run]
            structures = (up for up in around if up.kind == "LIMIT" and not up.limited_work)
            return by_parents.union(*(_places(up, depth) for up in structures))

        for place in plan.by_kind.get("LIMIT", ()):
            for outer in held_around(place):
                taken_inside[outer] |= _places(place, depth)
        for place in plan.by_kind.get("CHILD", ()):
            if '"LIMIT"' in (graph := place.settings(configs.Child).graph or ""):
                walk(Plan(graph), depth + 1, held_around(place))

    walk(plan, 0, set())
    try:
        graphlib.TopologicalSorter(taken_inside).prepare()
    except graphlib.CycleError as cycle:
        raise invalid(
            "root",
            f"the limit {min(name for name, *_ in cycle.args[1])!r} is taken inside itself, or in two orders with another, "
            "which could deadlock; nest limits in one order, or take them together",
        ) from None


def _places(place: Place, depth: int) -> set[_Place]:
    rules = place.settings(configs.Limits).limits
    return {
        (each.name, (depth, repr(each.per)) if each.per else None)
        for each in rules
        if each.concurrency is not None
    }


def _has_target(place: Place, label: str | None) -> bool:
    blocks = (up.config for up in place.ancestors() if isinstance(up.config, configs.Block))
    return any(each.label == label for each in blocks) if label else _in_loop(place)


def _in_loop(place: Place) -> bool:
    return any(up.kind == "LOOP" for up in place.ancestors())


def _check_name(plan: Plan, reader: Place, name: str) -> None:
    provided = _provided(reader)
    binders = plan.binders.get(name, [])
    if name in provided or any(_can_see(reader, binder) for binder in binders):
        return
    if binders:
        raise invalid(
            reader.path,
            f"the name {name!r} is bound at {binders[0].path}, which cannot be seen from here: "
            "it comes later, in a parallel branch, or inside a map",
        )
    close = difflib.get_close_matches(name, [*provided, *plan.binders], n=1)
    cure = f"did you mean {close[0]!r}?" if close else f"add .named({name!r}) to an earlier node"
    raise invalid(reader.path, f"nothing binds the name {name!r}; {cure}")


def _provided(reader: Place) -> set[str]:
    names = {"input"}
    if reader.kind == "LOOP":
        names.add("loop")
    if reader.undo_of:
        names.add("error")
    for up in reader.ancestors():
        if up.kind == "LOOP":
            names.add("loop")
        elif isinstance(up.config, configs.Map):
            names |= {"map", up.config.item_name}
        elif up.kind == "CATCH" and up.children[1].contains(reader):
            names.add("error")
    return names


def _can_see(reader: Place, binder: Place) -> bool:
    maps = (up for up in binder.ancestors() if up.kind == "MAP" and up.plan is reader.plan)
    if any(not up.children[0].contains(reader) for up in maps):
        return False
    ancestry = (reader, *reader.ancestors())
    common = next(up for up in ancestry if up.contains(binder))
    if common.kind == "JOIN" and common is not reader:
        branch = ancestry[ancestry.index(common) - 1]
        if any(up.parent is common and branch.comes_after(up) for up in (binder, *binder.ancestors())):
            return True
    if reader.undo_of or common.kind == "LOOP" or _in_loop(common):
        return True
    if common.kind == "IF":
        return common is not reader and bool(common.condition and common.condition.contains(binder))
    return common.kind in {"THEN", "CATCH"} and binder.last < reader.number
