"""How each kind of node with children behaves."""

from __future__ import annotations

from msgspec.structs import replace

from pgdurable_celery.engine import retry
from pgdurable_celery.engine.behaviour import Behaviour
from pgdurable_celery.engine.names import error_value
from pgdurable_celery.engine.state import Binding, Execution, MapProgress
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph import codec, configs
from pgdurable_celery.graph.plan import Place
from pgdurable_celery.graph.values import NULL, Value

MAX_ITEMS = 1_000_000
#: The result of a join or a map is one value, which the nodes above it store too.
MAX_GATHERED_MIB = 64


def _goes_on(child: Execution) -> bool:
    return not child.error and not child.progress.broke


def _check_gathered(size: int, cure: str) -> None:
    if size > MAX_GATHERED_MIB * 2**20:
        raise BadValue(f"the gathered results are over the limit of {MAX_GATHERED_MIB} MiB; {cure}")


class Then(Behaviour):
    def enter(self) -> None:
        self.enter_child(self.place.children[bool(self.execution.progress.skipped)])

    def child_ended(self, child: Execution) -> None:
        left, right = self.place.children
        is_called_off = child.value and self.place.options.sequel in child.value.stops
        if child.node == left.number and _goes_on(child) and not is_called_off:
            self.enter_child(right)
        else:
            super().child_ended(child)


class If(Behaviour):
    def enter(self) -> None:
        config = self.place.settings(configs.If)
        if self.execution.progress.arm is not None:
            self._choose(self.execution.progress.arm == 0)
        elif self.place.condition:
            self.enter_child(self.place.condition)
        elif config.condition:
            self._choose(bool(config.condition.evaluate(self.names).to_python()))
        else:
            self._choose(self._has_rows(config.result_name))

    def child_ended(self, child: Execution) -> None:
        if self.workspace.place(child.node) is self.place.condition and child.value and _goes_on(child):
            self._choose(child.value.is_true())
        else:
            super().child_ended(child)

    def _has_rows(self, name: str) -> bool:
        value = self.names.lookup(name)
        if value is None:
            raise BadValue(f"if_rows: result '{name}' not found")
        if value.shape.rows is None:
            raise BadValue(f"if_rows: result '{name}' is not a SQL result")
        return bool(value.data["rows"])

    def _choose(self, holds: bool) -> None:
        arm = 0 if holds else 1
        self.remember(arm=arm)
        if arm < len(self.place.children):
            self.enter_child(self.place.children[arm])
        else:
            self.complete(NULL)


class Join(Behaviour):
    def enter(self) -> None:
        self.remember(unfinished=len(self.place.children), met={}, skipped=())
        for branch in self.place.children:
            if not branch.waits_for:
                self.enter_child(branch)

    def child_ended(self, child: Execution) -> None:
        self.remember(unfinished=self.execution.progress.unfinished - 1)
        if child.error and self.place.settings(configs.Join).fail_fast:
            self.abandon()
            self._fail_for(child)
            return
        if followers := self.workspace.place(child.node).followers:
            self._let_go(followers) if _goes_on(child) else self._skip(list(followers))
        if not self.execution.progress.unfinished:
            self._gather()

    def _let_go(self, followers: tuple[Place, ...]) -> None:
        met = dict(self.execution.progress.met)
        for branch in followers:
            if (count := met.pop(branch.number, 0) + 1) < len(branch.waits_for):
                met[branch.number] = count
            else:
                self.enter_child(branch)
        self.remember(met=met)

    def _skip(self, followers: list[Place]) -> None:
        progress = self.execution.progress
        skipped = set(progress.skipped)
        while followers:
            if (branch := followers.pop()).number not in skipped:
                skipped.add(branch.number)
                followers += branch.followers
        unfinished = progress.unfinished - (len(skipped) - len(progress.skipped))
        self.remember(unfinished=unfinished, skipped=tuple(sorted(skipped)))

    def _gather(self) -> None:
        skipped, item = set(self.execution.progress.skipped), self.execution.item
        found = self.workspace.executions(
            [(each.number, item) for each in self.place.children if each.number not in skipped]
        )
        branches = [branch for branch in found if branch]
        failures = (branch for branch in branches if branch.error)
        if failed := min(
            failures, key=lambda branch: bool(branch.error and branch.error.is_cancel), default=None
        ):
            assert failed.error
            is_spent = any(branch.error and branch.error.is_spent for branch in branches)
            self._fail_for(replace(failed, error=replace(failed.error, is_spent=is_spent)))
            return
        self.names.adopt(sorted(self.place.children, key=Place.order_in_join))
        if broken := next((branch for branch in branches if branch.progress.broke), None):
            self.workspace.end_as(self.execution, broken)
        else:
            values = (branch.value or NULL for branch in branches)
            gathered = Value.from_list(
                [each for value in values for each in (value.members() if value.is_spread else [value])]
            )
            _check_gathered(codec.size(gathered), "have the branches store their data, and return its id")
            self.complete(gathered)

    def _fail_for(self, branch: Execution) -> None:
        position = self.place.children.index(self.workspace.place(branch.node)) + 1
        self.workspace.end_as(self.execution, branch, f"JOIN branch {position} failed: ")


class Race(Behaviour):
    def enter(self) -> None:
        for branch in self.place.children:
            self.enter_child(branch)

    def child_ended(self, child: Execution) -> None:
        winner = self.workspace.place(child.node)
        self.abandon()
        if not child.error:
            self.names.adopt([winner])
        self.workspace.end_as(self.execution, child, f"RACE {winner.slot} branch failed: ")


class Map(Behaviour):
    def enter(self) -> None:
        config, (body,) = self.place.settings(configs.Map), self.place.children
        earlier = self.execution.progress.items
        total = earlier.total if earlier else self._bind_items(config)
        if earlier:
            self._items(earlier.started)  # One read for all that a resume will pass over.
        under_way = earlier.started - earlier.completed - earlier.failed if earlier and self.is_carried else 0
        window = min(total, max(config.concurrency, under_way))
        self.remember(items=MapProgress(total, started=window))
        for index in range(window):
            self.workspace.enter(self.execution, body, index)
        if not total:
            self.complete(self._result(MapProgress(0)))

    def _bind_items(self, config: configs.Map) -> int:
        """Each item is stored apart, so that no later step has to read the whole list."""
        here, (body,) = self.execution, self.place.children
        items = config.items.resolve(self.names).members()
        if len(items) > MAX_ITEMS:
            raise BadValue(f"{len(items)} items is over a map's limit of {MAX_ITEMS}; map over batches")
        self.workspace.vet(items)
        if any(above.kind == "LOOP" for above in self.place.ancestors()):
            self.workspace.clear(body, here.item)
        for index, item in enumerate(items):
            self.workspace.write_binding(
                Binding(body.number, (*here.item, index), config.item_name, here.generation, item)
            )
        return len(items)

    def child_ended(self, child: Execution) -> None:
        config, items = self.place.settings(configs.Map), self.execution.progress.items
        assert items
        if config.gather:  # Count the bytes as results arrive, so that an oversized list is never read.
            items = replace(items, size=items.size + codec.size(self._gathered(child)))
            _check_gathered(items.size, "use for_each, which does not gather them")
        items = (
            replace(items, failed=items.failed + 1)
            if child.error
            else replace(items, completed=items.completed + 1)
        )
        stops = child.progress.broke or (child.error and config.on_error == "stop")
        if not stops and items.started < items.total:
            self.workspace.enter(self.execution, self.place.children[0], items.started)
            items = replace(items, started=items.started + 1)
        self.remember(items=items)
        if stops:
            self.abandon()
            is_one_task = self.place.options.sequel  # Celery's own map is.
            self.workspace.end_as(
                self.execution, child, "" if is_one_task else f"MAP item {child.item[-1]} failed: "
            )
        elif items.completed + items.failed == items.total:
            self.complete(self._result(items))

    def _result(self, items: MapProgress) -> Value:
        if not self.place.settings(configs.Map).gather:
            return Value({"total": items.total, "completed": items.completed, "failed": items.failed})
        return Value.from_list([self._gathered(each) for each in self._items(items.total) if each])

    def _gathered(self, item: Execution) -> Value:
        if self.place.settings(configs.Map).on_error == "stop":
            return item.value or NULL
        error = error_value(item.error) if item.error else NULL
        return Value.from_dict({"ok": Value(not item.error), "value": item.value or NULL, "error": error})

    def _items(self, count: int) -> list[Execution | None]:
        body, item = self.place.children[0].number, self.execution.item
        return self.workspace.executions([(body, (*item, index)) for index in range(count)])


class Timeout(Behaviour):
    def enter(self) -> None:
        if kept := self.execution.progress.until:
            self.set_timer(kept)
        else:
            seconds = self.seconds(self.place.settings(configs.Timeout).seconds)
            self.set_timer((self.workspace.started_at or self.workspace.run.now) + seconds, seconds=seconds)
        super().enter()

    def child_ended(self, child: Execution) -> None:
        self.workspace.release(self.execution)
        super().child_ended(child)

    def timer_fired(self) -> None:
        self.abandon()
        message = f"timed out after {self.execution.progress.seconds:g} s"
        self.fail(NodeError("Timeout", message, bases=("TimeoutError",)))


class Limit(Behaviour):
    """Work takes its limits anew for each attempt. A structure waits for them here, and a timer event says it has them."""

    def enter(self) -> None:
        if self.place.limited_work:
            super().enter()
            return
        inner = (self.place.children[0].number, self.execution.item)
        is_inside = self.is_carried and any(self.workspace.executions([inner]))
        if not is_inside:
            self.workspace.carried.pop(self.execution.key, None)
        self.workspace.wait(self.execution, limits=self.limits_of(self.place), deadline=self.deadline)
        if is_inside:  # It keeps whatever places it has, and waits for no others.
            super().enter()

    def timer_fired(self) -> None:
        super().enter()

    def child_ended(self, child: Execution) -> None:
        if not self.place.limited_work:
            self.workspace.release(self.execution)
        super().child_ended(child)


class Catch(Behaviour):
    def enter(self) -> None:
        # What failed a resumed run is the handler, unless that only passed the error on.
        config, (body, handler) = self.place.settings(configs.Catch), self.place.children
        was_handling = self.execution.progress.arm and not config.reraise
        if not (config.source is not None and self.execution.progress.arm and self._tries_again()):
            self.enter_child(handler if was_handling else body)
            return
        self.workspace.clear(handler, self.execution.item)
        self.enter_child(body)
        self.remember(arm=None, is_resumed=False)  # If it comes to the handler again, that begins anew.

    def _tries_again(self) -> bool:
        """Whether a function's `try` is resumed at the failure that its handler passed on."""
        body, handler = self.workspace.executions(
            [(each.number, self.execution.item) for each in self.place.children]
        )
        if self.is_carried or not (body and body.status == "pending"):
            return False
        is_passed_on = handler and handler.error and body.error and handler.error.node == body.error.node
        return bool(self.place.settings(configs.Catch).always or is_passed_on)

    def child_ended(self, child: Execution) -> None:
        config, (body, handler) = self.place.settings(configs.Catch), self.place.children
        error = child.error if child.node == body.number else None
        is_named = error and (not config.on or retry.matches(error, config.on))
        if (config.always and child.node == body.number) or (
            error and is_named and not (config.chord and error.is_spent)
        ):
            self.remember(arm=1)
            self.enter_child(handler)
        elif config.always:
            super().child_ended(
                self.workspace.execution(body, self.execution.item) if _goes_on(child) else child
            )
        elif child.node == handler.number and config.reraise:
            error = self.workspace.execution(body, self.execution.item).error
            assert error
            self.fail(replace(error, is_spent=True) if config.chord == "silent" else error)
        else:
            super().child_ended(child)


class Block(Behaviour):
    """What a function's `return` or `continue` leaves."""

    def child_ended(self, child: Execution) -> None:
        if error := child.error:  # Its author wrote no joins or maps, so their words are dropped.
            self.fail(replace(error, message=error.original_message or error.message))
        elif child.progress.broke == self.place.settings(configs.Block).label:
            self.complete(child.value or NULL)
        else:
            super().child_ended(child)


class Compensate(Behaviour):
    """Runs the step, and notes when it completed. If the run fails, `undo` enters the right child."""

    def enter(self) -> None:
        self.remember(order=self.workspace.tick(), shared_as=None)
        super().enter()

    def child_ended(self, child: Execution) -> None:
        self.remember(order=self.workspace.tick())
        super().child_ended(child)
