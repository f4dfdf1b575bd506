"""A run's move to another graph, for an upgrade or a fork: its executions, and the names, undo duties and returned
graphs that go with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from pgdurable_celery.engine import lineage
from pgdurable_celery.engine.state import Binding, Execution, Item, NameKey, Returned
from pgdurable_celery.engine.upgrades import variables
from pgdurable_celery.engine.upgrades.carrying import Layout
from pgdurable_celery.engine.upgrades.past import Past, name_of
from pgdurable_celery.errors import Refused
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.checks import paths_read_by
from pgdurable_celery.graph.plan import Mount, Place, Plan
from pgdurable_celery.graph.refs import name_in
from pgdurable_celery.graph.values import Value


class Move(Layout):
    """`key_of` gives the idempotency key that an execution is to keep, if any."""

    def __init__(
        self,
        past: Past,
        plan: Plan,
        run_id: str,
        resumes: int,
        key_of: Callable[[Execution], str | None] = lambda _: None,
    ) -> None:
        if any(each.settings(configs.Task).message for each in past.plan.by_kind.get("TASK", ())):
            raise Refused(
                "the run is an adopted Celery call, whose task ids are its own; resume it, or call its task again"
            )
        super().__init__(past, plan, run_id, resumes, key_of)
        self.bindings: dict[NameKey, Binding] = {}
        self.returned: list[Returned] = []
        self._keep_undo_duties()
        self._keep_names()
        self._check_names()
        self._keep_returned()

    def _keep_undo_duties(self) -> None:
        kept = {old.key for key, old in self.sources.items() if key in self.executions}
        for old in self.position.begun.values():
            place = self.past.plan[old.node]
            if place.kind != "COMPENSATE":
                continue
            work = self.position.begun.get((place.children[0].number, old.item))
            if not (work and (work.status == "completed" or place.settings(configs.Compensate).if_started)):
                continue
            if (duties := place.settings(configs.Compensate).duties) and work.status != "completed":
                if not any(each.name == duties and each.value.data for each in self.past.bindings):
                    continue
                if self.past.cut or self.past.has_undone:
                    raise Refused(
                        "a fork cannot keep a part of a loop that has undo steps; fork from before the loop"
                    )
            if self.past.has_undone and work.status == "completed":
                raise Refused(
                    f"{name_of(place.children[0])} has been undone, or left to an earlier fork, so it cannot be kept; "
                    "fork from it or from before it, or fork that fork"
                )
            if old.key not in kept and not (self.past.reopens and work.status != "completed"):
                raise Refused(
                    f"{name_of(place.children[0])} has an undo that may be needed, and the new graph lacks it"
                )
        order = 0
        # A new undo step takes the place in the order of the one before it.
        for key, each in self.executions.items():
            if self.plan[each.node].kind == "COMPENSATE":
                order = each.progress.order or order
                self.executions[key] = replace(each, progress=replace(each.progress, order=order))

    # Names

    def _keep_names(self) -> None:
        old_plan = self.past.plan
        redone = variables.unset_by_fork(self.position)
        for binding in self.past.bindings:
            if binding.node > old_plan.root.last:
                continue
            scope = old_plan[binding.node]
            if not (owner := scope.parent):
                self._bind(self.plan.root, (), binding.name, binding.value, unless=binding.name in redone)
                continue
            opened = self.position.begun.get((owner.number, binding.item[: owner.maps]))
            if opened and opened.generation == binding.generation:
                is_item = isinstance(owner.config, configs.Map) and owner.config.item_name == binding.name
                for new in self._scopes_for(scope, owner, binding, opened):
                    name = (
                        new.parent.settings(configs.Map).item_name if is_item and new.parent else binding.name
                    )
                    self._bind(new, binding.item, name, binding.value, unless=name in redone and not is_item)
        for each in self.executions.values():
            place, source = self.plan[each.node], self.sources.get(each.key)
            is_new = place.name in redone or place.name not in old_plan.binders
            has_run = source or (place.children and (place.children[-1].number, each.item) in self.executions)
            if place.name and is_new and has_run and each.status == "completed" and each.value:
                self._bind(self._hoisted(place, each.item), each.item, place.name, each.value)

    def _scopes_for(self, scope: Place, owner: Place, binding: Binding, opened: Execution) -> Iterator[Place]:
        new_owner = self.match.new_of.get(owner)
        if owner.kind in {"MAP", "LOOP"}:
            yield from new_owner.children[:1] if new_owner and new_owner.kind == owner.kind else ()
            return
        for named in filter(scope.contains, self.past.plan.binders[binding.name]):
            binder = named
            # Its name may be on a wrapper or a sequence.
            while binder not in self.match.new_of and binder.children:
                binder = binder.children[binder.kind == "THEN"]
            if (new := self.match.new_of.get(binder)) and new.maps == scope.maps:
                if branch := new_owner and new_owner.branch_to(new):
                    yield self._hoisted(branch, binding.item) if opened.key in self.position.open else branch
                elif opened.key in self.position.open and (named.number, binding.item) in self.position.begun:
                    yield self._hoisted(new, binding.item)

    def _hoisted(self, binder: Place, item: Item) -> Place:
        """The scope that now holds a name. A scope that has ended has handed its names to the one around it."""
        scope = binder.name_scope
        while (owner := scope.parent) and owner.kind != "MAP":
            if (opened := self.executions.get((owner.number, item))) and opened.status != "completed":
                break
            scope = owner.name_scope
        return scope

    def _bind(self, scope: Place, item: Item, name: str, value: Value, *, unless: bool = False) -> None:
        opened = (
            self.executions.get((scope.parent.number, item[: scope.parent.maps])) if scope.parent else None
        )
        if not unless and (opened or not scope.parent):
            binding = Binding(scope.number, item, name, opened.generation if opened else (), value)
            self.bindings[binding.key] = binding

    def _check_names(self) -> None:
        behind = {place for left in self.behind for place in left.subtree()}
        bound = {name for _, _, name in self.bindings}
        variables.check_new(self.plan, {*bound, *self.past.plan.binders}, behind)
        for reader in self.plan.places:
            if reader in behind and not (
                reader.undo_of and any(node == reader.undo_of.number for node, _ in self.executions)
            ):
                continue
            was = self.match.old_of.get(reader)
            for name in {name_in(path) for path in paths_read_by(reader) if not path.endswith("?")} - bound:
                binders = self.plan.binders.get(name, ())
                is_as_before = (
                    was
                    and name in map(name_in, paths_read_by(was))
                    and all(map(self._binds_as_before, binders))
                )
                if binders and behind.issuperset(binders) and not is_as_before:
                    raise Refused(
                        f"{name_of(reader)} is ahead and needs the name {name!r}, which this run never bound"
                    )

    def _binds_as_before(self, binder: Place) -> bool:
        steps = (self.match.old_of.get(each) for each in binder.subtree() if not each.children)
        return binder.name in self.past.plan.binders and all(steps)

    # Returned graphs keep their numbers, and are mounted anew.

    def _keep_returned(self) -> None:
        bindings = defaultdict(list)
        for binding in self.past.bindings:
            bindings[binding.node].append(binding)
        tasks = [
            (self.plan[each.node], self.sources[key], each)
            for key, each in self.executions.items()
            if each.progress.returned
        ]
        while tasks:
            task, old, new = tasks.pop()
            before = self.past.returned_plan(new.progress.returned or 0)
            assert before
            plan = Plan(before.envelope, Mount.at(task, before.root.number))
            self.returned.append(Returned(new, plan))
            for place in plan.places:
                for binding in bindings[place.number]:
                    generation = new.generation + binding.generation[len(old.generation) :]
                    self.bindings[binding.key] = replace(binding, generation=generation)
                for each in self.position.stored[place.number].values():
                    moved = self._moved(
                        place, each, new.generation + each.generation[len(old.generation) :], new
                    )
                    tasks += [(place, each, moved)] * bool(each.progress.returned)

    def _moved(
        self, place: Place, old: Execution, generation: lineage.Generation, task: Execution
    ) -> Execution:
        new = replace(old, generation=generation, stamp=lineage.stamp(self.run_id, place, generation))
        if old.status != "completed":
            new = replace(
                new, status="pending" if task.status == "pending" and self.past.reopens else old.status
            )
            new = replace(
                new, progress=replace(old.progress, key=None if place.children else self.key_of(old))
            )
        if new.status == "running":
            self.carried[new.key] = old.key
        self.executions[new.key], self.sources[new.key] = new, old
        return new
