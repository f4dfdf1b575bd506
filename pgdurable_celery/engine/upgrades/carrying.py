"""Laying what a run has done over another graph. The run is then entered from its root, as for a resume."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from pgdurable_celery.engine import lineage
from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import Execution, Item, Key, Progress
from pgdurable_celery.engine.upgrades import matching
from pgdurable_celery.engine.upgrades.past import Past, Position, name_of
from pgdurable_celery.errors import Refused
from pgdurable_celery.graph.plan import WORK, WRAPPERS, Place, Plan
from pgdurable_celery.graph.values import NULL, Value

_NAME_IT = "give it a name with .named() in both graphs"
#: A step that has begun must stay inside the same such structures, since they decide whether and how often it runs.
_DECIDING = {"IF", "LOOP", "MAP"}


class Layout:
    """The executions that the run has in the new graph. Raises `Refused` if they cannot be worked out for sure."""

    def __init__(
        self, past: Past, plan: Plan, run_id: str, resumes: int, key_of: Callable[[Execution], str | None]
    ) -> None:
        self.past, self.plan, self.run_id, self.key_of = past, plan, run_id, key_of
        self.position, self.match = Position(past), matching.match(past.plan, plan)
        self.executions: dict[Key, Execution] = {}
        #: What goes on as it is, with the key that it had.
        self.carried: dict[Key, Key] = {}
        #: For each execution that is copied from the old graph, the original.
        self.sources: dict[Key, Execution] = {}
        #: The subtrees that the run has left behind.
        self.behind: set[Place] = set()
        self._reached: set[Key] = set()  # nodes in which something has begun
        self._opened: set[Key] = set()  # nodes in which something has yet to end
        self._endings: dict[Key, Execution] = {}
        self._covered: set[Key] = set()  # Nodes of the old graph whose ending covers everything inside them.
        for old in self.position.begun.values():
            self._take_over(old)
        if (1, ()) in self._reached:
            self._lay(
                plan.root, (), lineage.descend((1 + resumes,), plan.root), is_behind=False, is_idle=False
            )
        self._check_unmatched()

    # From the old graph

    def _take_over(self, old: Execution) -> None:
        place, is_open = self.past.plan[old.node], old.key in self.position.open
        new = self.match.new_of.get(place)
        if place in self.match.unsure:
            raise Refused(f"there is no telling which step of the new graph is {name_of(place)}; {_NAME_IT}")
        if not new or (is_open and new.kind != place.kind):
            is_waiting = not (place.children or place.is_statement) and (
                place.kind not in WORK or old.key in self.past.busy or old.progress.returned
            )
            if is_open and (place.kind in {"LOOP", "MAP"} or (is_waiting and not self.past.reopens)):
                raise Refused(
                    f"the run is at {name_of(place)}, which the new graph does not have; keep it, or {_NAME_IT}"
                )
            return
        is_step = (
            not place.children
            or place.kind in _DECIDING
            or (place.label and not is_open and place.kind not in WRAPPERS)
        )
        if [(up and self.match.new_of.get(up), slot) for up, slot in _context(place)] != _context(new):
            if is_step:
                raise Refused(
                    f"{name_of(place)} has begun, and the new graph has it in another loop, map, condition or handler"
                )
            return
        self.sources[new.number, old.item] = old
        if is_step:
            self._reach(new, old.item, is_open=is_open)
            self._keep_branch_ending(place, new, old.item)
        for child, item in (
            self.position.children(place, old) if is_open and place.kind in {"MAP", "LOOP", "CATCH"} else ()
        ):
            ended = self.position.begun.get((child.number, item))
            if ended and child.slot == "left" and ended.key not in self.position.open:
                self._end_as(new.children[0], ended)

    def _reach(self, place: Place, item: Item, *, is_open: bool) -> None:
        keys = [key for _, key in self.position.ancestry(place, item)]
        self._reached.update(keys)
        self._opened.update(keys if is_open else ())

    def _keep_branch_ending(self, old: Place, new: Place, item: Item) -> None:
        """A branch that has ended stays so, whatever has been added to it."""
        for up, key in self.position.ancestry(old, item):
            join = up.parent if up.parent and up.parent.kind == "JOIN" else None
            if join and key not in self.position.open and (join.number, key[1]) in self.position.open:
                new_join = self.match.new_of.get(join)
                if new_join and (branch := new_join.branch_to(new)) and branch.maps == up.maps:
                    self._end_as(branch, self.position.begun[key])

    def _end_as(self, place: Place, ended: Execution) -> None:
        self._endings[place.number, ended.item] = ended
        self._reach(place, ended.item, is_open=False)

    # Into the new one

    def _lay(
        self, place: Place, item: Item, generation: Generation, *, is_behind: bool, is_idle: bool
    ) -> Execution:
        """Lay out a subtree. With `is_behind`, all of it counts as done. With `is_idle`, an ancestor has ended without it."""
        key = (place.number, item)
        old, ending = self.sources.get(key), self._ending_of(place, key)
        if (ending or is_behind) and key in self._opened:
            raise Refused(
                f"the steps that have begun in {name_of(place)} are in another order in the new graph"
            )
        is_excused = is_idle or is_behind or key in self._endings or self._is_absorbed(place, item)
        if ending and ending.status != "completed" and not is_excused:
            raise Refused(
                f"{name_of(place)} did not complete, and the new graph lacks what let the run go on from that"
            )
        progress = old.progress if old and self.past.plan[old.node].kind == place.kind else Progress()
        if old and place.kind == "LOOP":
            count = old.generation[-1] - (self.past.resumes if len(old.generation) == 1 else 0)
            generation = (*generation[:-1], generation[-1] + count - 1)
        stamp = lineage.stamp(self.run_id, place, generation)
        laid = Execution(
            place.number, item, generation, stamp, "running", progress=replace(progress, skipped=(), met={})
        )
        is_done = is_behind or bool(ending and ending.status == "completed")
        laid, last = self._lay_children(place, laid, is_behind=is_done, is_idle=is_idle or bool(ending))
        if ending:
            self._covered.add(ending.key)
            value = ending.value or (last if ending.status == "completed" else None)
            laid = replace(laid, status=ending.status, value=value, error=ending.error)
            laid = replace(laid, progress=replace(laid.progress, broke=ending.progress.broke))
        elif is_behind:
            laid = replace(laid, status="completed", value=last)
        elif not is_idle:
            laid = self._go_on(place, laid, old)
        if old and not place.children and laid.status != "completed":
            laid = replace(laid, progress=replace(laid.progress, key=self.key_of(old)))
        self.executions[key] = laid
        return laid

    def _is_absorbed(self, place: Place, item: Item) -> bool:
        """Whether it is in an iteration that has failed, and is serving its waits."""
        loops = (
            self.sources.get(key)
            for up, key in self.position.ancestry(place, item)
            if up.kind == "LOOP" and up is not place
        )
        return any(each and each.progress.failure for each in loops)

    def _ending_of(self, place: Place, key: Key) -> Execution | None:
        old = self.sources.get(key)
        if key in self._endings or not old or old.key in self.position.open:
            return self._endings.get(key)
        # A wrapper that now goes around more than it did has not ended.
        if place.kind in WRAPPERS and old.status == "completed" and not old.progress.arm:
            core = (each for each in place.children[0].subtree() if not each.children and not each.undo_of)
            is_wider = place.children[0].children and any(
                (each.number, key[1]) not in self._reached for each in core
            )
            return None if is_wider or key in self._opened else old
        return None if key in self._opened and place.kind in {"JOIN", "RACE"} else old

    def _lay_children(
        self, place: Place, laid: Execution, *, is_behind: bool, is_idle: bool
    ) -> tuple[Execution, Value]:
        """Lay out a node's children, and return the result that the node would have from them."""
        inner = [
            (child, item)
            for child, item in self.position.children(place, laid)
            if (child.number, item) in self._reached
        ]
        passes_left = place.kind == "THEN" and (place.children[1], laid.item) in inner
        if passes_left and not (is_behind or is_idle):
            self._leave_behind(place.children[0], laid.item)
        done = {}
        for child, item in inner:
            generation = laid.generation + tuple(index + 1 for index in item[len(laid.item) :])
            behind = is_behind or (passes_left and child.slot == "left")
            done[child] = self._lay(
                child, item, lineage.descend(generation, child), is_behind=behind, is_idle=is_idle
            )
            if (child.number, item) in self._endings and place.kind == "JOIN":
                self.behind.add(child)
        for child in done if place.kind == "JOIN" and not (is_behind or is_idle) else ():
            if any(each not in done or done[each].status != "completed" for each in child.waits_for):
                raise Refused(
                    f"{name_of(child)} has begun, and in the new graph it waits for a branch that has not ended"
                )
        if passes_left:
            laid = self._pass_left(place, laid, done.get(place.children[0]))
        values = [each.value or NULL for each in done.values() if each.status == "completed"]
        return laid, Value.from_list(values) if place.kind == "JOIN" else (values or [NULL])[-1]

    def _pass_left(self, place: Place, laid: Execution, left: Execution | None) -> Execution:
        """The first step on the right is given what it was given in the old graph."""
        first, right = place.children
        while right.children and (right.number, laid.item) not in self.sources:
            right = right.children[0]
        generation = lineage.descend(laid.generation, first)
        left = left or Execution(
            first.number, laid.item, generation, lineage.stamp(self.run_id, first, generation), "pending"
        )
        last = first
        while last.kind in {"THEN", *WRAPPERS}:
            last = last.children[last.kind == "THEN"]
        old = self.sources.get((right.number, laid.item))
        if old and (last.number, laid.item) not in self.sources:
            befores = (
                up.parent
                for up, _ in self.position.ancestry(self.past.plan[old.node], old.item)
                if up.slot == "right"
            )
            before = next((up.children[0] for up in befores if up and up.kind == "THEN"), None)
            given = before and self.position.stored[before.number].get(old.item[: before.maps])
            left = replace(left, value=given.value) if isinstance(given, Execution) and given.value else left
        self.executions[left.key] = left
        if left.status == "completed":
            return laid
        return replace(laid, progress=replace(laid.progress, skipped=(first.number,)))

    def _go_on(self, place: Place, laid: Execution, old: Execution | None) -> Execution:
        was = self.past.plan[old.node] if old else None
        is_changed = was and (matching.content_of(was), was.options) != (
            matching.content_of(place),
            place.options,
        )
        is_unstarted = (
            old
            and place.kind in WORK
            and is_changed
            and not old.progress.returned
            and old.key not in self.past.busy
        )
        if self.past.reopens or (old and old.status == "pending") or is_unstarted:
            return replace(laid, status="pending")
        self.carried[laid.key] = old.key if old else (0, ())
        if place.kind == "LOOP" and (place.children[0].number, laid.item) in self._endings:
            return replace(laid, progress=replace(laid.progress, arm=1))
        return laid

    # What would be wrong

    def _leave_behind(self, left: Place, item: Item) -> None:
        self.behind.add(left)
        for place in left.subtree():
            old = self.match.old_of.get(place)
            if old and not old.children and not old.undo_of and self.position.is_ahead(old, item):
                raise Refused(
                    f"{name_of(old)} has not run, and the new graph has it before a step that has begun"
                )

    def _check_unmatched(self) -> None:
        """A finished step that has been edited could be taken for a new one, and run again."""
        if all(each in self.match.old_of for each in self.plan.places if _acts(each)):
            return
        kept = {old.key for key, old in self.sources.items() if key in self.executions}
        reached = {
            key for node, item in kept for _, key in self.position.ancestry(self.past.plan[node], item)
        }
        for old in self.position.begun.values():
            place = self.past.plan[old.node]
            if old.status != "completed" or not _acts(place) or old.key in kept:
                continue
            if not any(
                key in self._covered
                or (
                    up.slot == "left"
                    and up.parent
                    and up.parent.kind == "THEN"
                    and (up.parent.children[1].number, key[1]) in reached
                )
                for up, key in self.position.ancestry(place, old.item)
            ):
                raise Refused(
                    f"{name_of(place)} has finished, and may be a step that the new graph would run; {_NAME_IT}"
                )


def _acts(place: Place) -> bool:
    """Whether it would do harm to run it twice. That is so for an assignment, as in `total += 1`."""
    return place.kind in {*WORK, "CHILD"} or (place.is_statement and place.name is not None)


def _context(place: Place) -> list[tuple[Place | None, str]]:
    return [
        (up.parent, up.slot)
        for up in (place, *place.ancestors())
        if up.parent and (up.parent.kind in _DECIDING or (up.parent.kind, up.slot) == ("CATCH", "right"))
    ]
