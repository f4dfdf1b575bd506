"""How a loop behaves. It absorbs a failed iteration, which is never hurried and loses nothing."""

from __future__ import annotations

from msgspec.structs import replace

from pgdurable_celery.engine import asks, skipping
from pgdurable_celery.engine.behaviour import Behaviour
from pgdurable_celery.engine.loop_metrics import HISTORY, RECENT, LoopMetrics
from pgdurable_celery.engine.state import Execution, Progress, Pruned
from pgdurable_celery.engine.workspace import encloses
from pgdurable_celery.errors import NodeError
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.meter import BUDGET
from pgdurable_celery.graph.plan import Place
from pgdurable_celery.graph.values import NULL

#: What an iteration counts as, so that an advance makes a few hundred before it lets other work go first.
_ITERATION = BUDGET // 200


class Loop(Behaviour):
    def enter(self) -> None:
        progress = self.execution.progress
        if not self.is_carried:
            metrics = replace(progress.metrics or LoopMetrics(), consecutive_failures=0)
            self.remember(metrics=metrics, started_at=self.workspace.run.now)
        if not (self.is_carried and progress.arm):
            super().enter()
        elif self.place.condition and not progress.until:
            self.enter_child(self.place.condition)
        else:
            self.set_timer(progress.until or self.workspace.run.now)

    def child_ended(self, child: Execution) -> None:
        if self.workspace.place(child.node) is not self.place.condition:
            ended = (
                self._strict_body_ended if self.place.settings(configs.Loop).is_strict else self._body_ended
            )
            self._waits_served(child) if self.execution.progress.failure else ended(child)
        elif child.error:
            self.fail(child.error)
        elif child.value and child.progress.broke:
            self.complete(child.value)
        else:
            self._repeat_if(bool(child.value and child.value.is_true()))

    def fail(self, error: NodeError, prefix: str = "") -> None:
        is_nested = self.place.parent and self.place.parent.kind not in {"JOIN", "RACE"}
        nested = "Loop sub-orchestration failed: " if is_nested else ""  # pg_durable's words
        self.remember(failure=None)  # A resume is to do the failed step again.
        super().fail(error, nested + prefix)

    def _strict_body_ended(self, body: Execution) -> None:
        if body.error or body.progress.broke not in {True, False}:
            self.workspace.end_as(self.execution, body)
        elif body.progress.broke:
            self.complete(body.value or NULL)
        else:
            self.remember(metrics=(self.execution.progress.metrics or LoopMetrics()).after(None))
            self.workspace.spent += _ITERATION
            condition = self.place.settings(configs.Loop).condition
            goes_on = not condition or condition.evaluate(self.names).to_python()
            self.timer_fired() if goes_on else self.complete(NULL)

    def _body_ended(self, body: Execution) -> None:
        config = self.place.settings(configs.Loop)
        metrics = (self.execution.progress.metrics or LoopMetrics()).after(
            body.error.message if body.error else None
        )
        self.remember(metrics=metrics)
        self.workspace.changes.iterations.append((self.place.id, metrics))
        self._keep_names()
        if not body.error:
            self.complete(body.value or NULL) if body.progress.broke else self._test()
        elif body.error.is_fatal:
            self.fail(body.error)
        elif metrics.consecutive_failures >= config.max_failures:
            self.fail(
                body.error,
                f"Loop terminated: {metrics.consecutive_failures} consecutive failures "
                f"exceeded limit of {config.max_failures}. Last error: ",
            )
        else:
            self.workspace.changes.absorbed += 1
            asks.fail_inside(self.workspace, self.execution, body.error)
            self.remember(failure=body.error, is_resumed=True)
            super().enter() if self._has_wait else self._test()  # See `skipping`.

    def _waits_served(self, body: Execution) -> None:
        self._keep_names()
        failure = self.execution.progress.failure
        assert failure
        asks.fail_inside(self.workspace, self.execution, failure)  # Those that its waits have just taken.
        if body.error and body.error.type != "Timeout":
            self.fail(skipping.last_straw(self.execution, body.error))
        elif body.progress.broke:
            self.complete(body.value or NULL)
        else:
            self._test()

    @property
    def _has_wait(self) -> bool:
        return self.execution.progress.has_wait or self.place.has_wait

    def _keep_names(self) -> None:
        """Take over what the iteration's finished steps have bound, also in the branches of a join that has failed."""
        pending = [(self.execution, self.place.children[0])]
        while pending:
            parent, place = pending.pop()
            (found,) = self.workspace.executions([(place.number, parent.item)])
            above = self.workspace.place(parent.node)
            if (
                not found
                or not encloses(parent, found.generation)
                or (above.kind == "RACE" and not found.error)
            ):
                continue
            if place.name_scope is place:
                self.names.adopt([place], parent.generation)
            if found.status != "completed" and place.kind != "MAP":
                was_handled = (
                    place.kind == "CATCH" and found.progress.arm and not place.settings(configs.Catch).reraise
                )
                inner = [
                    place.condition,
                    *sorted(place.children[bool(was_handled) :], key=Place.order_in_join),
                ]
                pending += [(found, each) for each in reversed(inner) if each]

    def _test(self) -> None:
        """A condition that needs what a failed step was to bind cannot end the loop."""
        node, expression = self.place.condition, self.place.settings(configs.Loop).condition
        unknown: set[str] = set()
        if self.execution.progress.failure:
            readers = node.subtree() if node else [self.place]
            unknown = skipping.unknown_names(self.workspace, self.execution, self.execution, readers)
        if node and all(map(self.names.lookup, unknown)):
            self.enter_child(node)
        else:
            self._repeat_if(
                bool(node) or not expression or expression.decide(self.names, unknown) is not False
            )

    def _repeat_if(self, holds: bool) -> None:
        if not holds:
            self.complete(self.workspace.execution(self.place.children[0], self.execution.item).value or NULL)
            return
        started_at, now = self.execution.progress.started_at, self.workspace.run.now
        due_at = started_at + self.seconds(self.place.settings(configs.Loop).min_interval)
        # A body that needs no work ends in the advance that began it, and would never let the advance end.
        if due_at > now or started_at == now:
            self.set_timer(due_at)
        else:
            self.timer_fired()

    def timer_fired(self) -> None:
        if self.workspace.is_halted:
            return
        place, last = self.place, self.execution
        self.workspace.carried.pop(last.key, None)
        *outer, count = last.generation
        begun = self.workspace.new_execution(place, last.item, (*outer, count + 1), "running")
        # With nothing to wait for, the next iteration is in effect a retry, and so keeps the idempotency keys.
        is_retry = bool(last.progress.failure) and not (last.progress.has_wait or place.is_paced)
        progress = Progress(
            metrics=last.progress.metrics,
            started_at=self.workspace.run.now,
            next_undo=last.progress.next_undo,
            retries=last.progress.retries + is_retry,
        )
        self.execution = self.workspace.write(replace(begun, progress=progress))
        if count % RECENT == 0:  # Not each time, since it reads all that is kept.
            oldest, recent = ((*outer, count + 2 - kept) for kept in (HISTORY, RECENT))
            self.workspace.changes.pruned.append(
                Pruned(place.number, place.last, last.item, (*outer, 0), oldest, recent)
            )
        super().enter()
