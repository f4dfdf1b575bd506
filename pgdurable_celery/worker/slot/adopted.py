"""Running the node of an adopted call: its stored message goes to Celery's tracer, as one from the broker would."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any

import psycopg
from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import Reject, WorkerLostError
from celery.utils.saferepr import saferepr
from celery.utils.time import maybe_make_aware
from kombu.utils import json as kombu_json
from msgspec.structs import replace

from pgdurable_celery import internals, tracing
from pgdurable_celery.activities.failures import GivenBack, describe
from pgdurable_celery.adoption import intercepting, planning
from pgdurable_celery.adoption.calls import Adoption
from pgdurable_celery.adoption.messages import NO_WIRING, Message
from pgdurable_celery.adoption.outbox import Outbox
from pgdurable_celery.engine.calls import TaskCall
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph import codec, signatures
from pgdurable_celery.graph.encoding import ascii_text
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.workers import functions
from pgdurable_celery.store.workers.fleet import Profile
from pgdurable_celery.store.workers.tasks import TaskRow
from pgdurable_celery.store.workers.work import Verdict
from pgdurable_celery.worker import unseen
from pgdurable_celery.worker.runtime import RETRY_WAIT, TRANSIENT
from pgdurable_celery.worker.slot import refusals
from pgdurable_celery.worker.slot.attempts import CURRENT_ATTEMPT, Attempt
from pgdurable_celery.worker.slot.routes import Route
from pgdurable_celery.worker.slot.verdicts import Final, Revoked
from pgdurable_celery.worker.tickets import HEADER, Ticket

logger = logging.getLogger(__name__)

#: Half of what a join may gather.
_ROOM_FOR_RESULTS = 32 * 2**20
#: For how many seconds a task waits for a result backend that refuses its state.
_BACKEND_PATIENCE = 300
REVOKED = NodeError("TaskRevokedError", "its task was revoked", is_cancel=True)
_EXPIRED = replace(REVOKED, message="its task expired before it began")


class Delivery:
    """One attempt at an adopted task."""

    def __init__(self, attempt: Attempt, hostname: str = "") -> None:
        """Read the message. Raises `Final` if there is none."""
        call, runtime = attempt.call, attempt.runtime
        assert isinstance(call, TaskCall)
        assert call.message
        self._attempt, self._app, self._posting, self._hostname = attempt, runtime.app, call.message, hostname
        if not (stored := runtime.database.call(functions.read_task(call.run, call.message.key))):
            raise Final(
                "MessageMissing",
                f"no message was sent for {call.name}; a node of an adopted call runs only in the run of that call",
            )
        self._stored, self.message = stored, Message.load(stored.message)
        self.task: Any = runtime.app.tasks.get(call.name)
        self._name, self._is_trusted = call.name, call.role is None

    @functools.cached_property
    def request(self) -> dict[str, Any]:
        runtime = self._attempt.runtime
        request = self.message.request(runtime.accepted, is_trusted=self._is_trusted)
        delivery = request["delivery_info"]
        delivery["redelivered"] = bool(self._attempt.work.deaths or self.message.is_requeued)
        delivery["priority"] = (
            runtime.unset_priority if delivery["priority"] is None else delivery["priority"]
        )
        return request | {"task": self._name, "hostname": self._hostname}

    @functools.cached_property
    def _outbox(self) -> Outbox:
        for backend in (self._app.backend, *([self.task.backend] if self.task else [])):
            intercepting.watch(backend)
        return Outbox(self.request, self._posting, self._persist, self._stored.parts)

    @property
    def ticket(self) -> dict[str, Any]:
        queue = self.message.queue or self._attempt.runtime.queue
        return replace(
            Ticket.for_work(self._attempt.work, queue), task_id=self.message.id, is_adopted=True
        ).to_header()

    # Before the task

    def route(self, profile: Profile) -> Route | None:
        """None if the attempt has ended: the message is for later or for another worker, or is not to be run."""
        message = self.message
        if self._is_put_off(message.queue is not None and message.queue not in profile.queues) or (
            self.task and self.has_ended_early()
        ):
            return None
        hard, soft = message.headers.get("timelimit") or (None, None)
        limits = {
            "time_limit": hard or getattr(self.task, "time_limit", None),
            "soft_time_limit": soft or getattr(self.task, "soft_time_limit", None),
        }
        is_users = not self._name.startswith("pgdurable.")
        options = {"headers": {"stamps": True}} if message.headers.get("stamps") else {}
        args, kwargs = self.request["args"], self.request["kwargs"]
        queue = message.queue or self._attempt.runtime.queue
        task = self.task if message.queue else None  # Only the broker can take it through its exchange.
        return Route(
            self._name,
            args,
            kwargs,
            options,
            limits,
            queue,
            True,
            task,
            is_users,
            message.serializer,
            delivery=self,
        )

    def _is_put_off(self, is_elsewhere: bool) -> bool:
        # A revoked task is dropped at once, but only by a worker that knows it.
        is_dropped = self._stored.is_revoked and (self.task or is_elsewhere)
        wait, deaths = 0 if is_dropped else self._wait_for(self.message), self._attempt.work.deaths
        if wait or is_elsewhere:
            # If it is not due yet, it cannot have begun when its worker died.
            changes = {"queue": self.message.queue or "", "deaths": 0 if wait else deaths}
            self._attempt.settle(Verdict("retry", delay=wait, changes=changes))
        return self._attempt.verdict is not None

    def _wait_for(self, message: Message) -> float:
        eta, expires = (message.time_of(header, self._app) for header in ("eta", "expires"))
        return max(min(eta, expires or eta) - self._attempt.runtime.now(), 0) if eta else 0

    def has_ended_early(self) -> bool:
        """Do what a worker's main process does with a task that is revoked, has expired, or was in a process that died."""
        expires = self.message.time_of("expires", self._app)
        is_expired = expires is not None and expires <= self._attempt.runtime.now()
        may_repeat = self.task.acks_late or signatures.is_builtin(self._name) or self._name == planning.UNFOLD
        if self._stored.is_revoked or is_expired:
            revoke = functools.partial(internals.announce_revoked, is_expired=is_expired)
            self._as_main_process(revoke)
            self._finish(_EXPIRED if is_expired else REVOKED)
        elif self._attempt.work.deaths and not may_repeat and not self._goes_on_from_its_result():
            lost = WorkerLostError("Worker exited prematurely, or was cut off, while it had this task.")
            self._as_main_process(lambda request: request.on_failure(_info_of(lost)))
            cause = "its worker died, and only an acks_late task is run again; resume the run if it is safe to repeat"
            self._finish(NodeError("WorkerLost", cause), is_retry=True)
        return self._attempt.verdict is not None

    def _goes_on_from_its_result(self) -> bool:
        """Its process may have died after it stored a success. Then what it had sent on is lost, and is sent again."""
        backend, request = self.task.backend, Context(self.request)
        if request.ignore_result or isinstance(backend, DisabledBackend) or not backend.persistent:
            return False
        stored = self._persist(lambda: backend.get_task_meta(request.id, cache=False))
        done = (
            stored["status"] == states.SUCCESS
            and self._app.AsyncResult(self.message.id, backend=backend).date_done
        )
        # An older result is that of another call with the same id.
        if not (done and maybe_make_aware(done).timestamp() >= self._stored.called_at):
            return False
        result, self._outbox.has_returned = stored["result"], True
        lineage: dict[str, Any] = {"parent_id": request.id, "root_id": request.root_id or request.id}
        with self._outbox.open():
            for link in request.callbacks or ():
                self._app.signature(link).apply_async((result,), **lineage)
            if chain := request.chain:
                self._app.signature(chain[-1]).apply_async((result,), chain=chain[:-1], **lineage)
            backend.mark_as_done(request.id, result, request, store_result=False)
        self._finish(None, result)
        return True

    def _as_main_process(self, act: Callable[[Any], object]) -> None:
        runtime, self._outbox.has_returned = self._attempt.runtime, True
        with self._outbox.open():
            act(
                internals.request_of(
                    self._app, self.request, self._hostname, runtime.announcer.eventer(self._hostname)
                )
            )

    def publish(self, producer: Any, chord: dict[str, Any]) -> None:
        """Send it by the broker. The copy has no links and stores no state, so that only the stored message counts."""
        message, request = self.message, self.request
        ours = {
            "group": chord.get("group_id"),
            "group_index": 0,
            "retries": self._attempt.work.retries,
            HEADER: self.ticket,
        }
        headers = message.headers | ours | {"task": self._name, "eta": None, "ignore_result": True}
        body = (request["args"], request["kwargs"], NO_WIRING | {"chord": chord.get("chord")})
        way = {} if message.queue else {"exchange": message.exchange, "routing_key": message.routing_key}
        queue = message.queue or self._attempt.runtime.queue
        unseen.publish(
            self._app,
            producer,
            (headers, message.properties, body, None),
            queue,
            serializer=message.serializer,
            **way,
        )

    # The task

    def run(self, trace: Callable[[dict[str, Any]], Any]) -> Any:
        """Give the request to a tracer, and record how that ends. Returns what the tracer does."""
        attempt = self._attempt
        outer = CURRENT_ATTEMPT.set(attempt)
        try:
            tracing.label(attempt.call.run, attempt.call.node)
            with self._outbox.open():
                traced = returned, info, *_ = trace(self.request)
        finally:
            CURRENT_ATTEMPT.reset(outer)
        if info is None or info.state == states.IGNORED:
            self._finish(None, returned if info is None else None)
        elif info.state == states.REJECTED and info.retval.requeue and self.task.acks_late:
            again = dataclasses.replace(self.message, is_requeued=True)
            sent = {"key": self._posting.key, "tasks": [TaskRow(self._posting.key, again.id, again.dump())]}
            attempt.settle(replace(attempt.judge(info.retval), sent=sent))
        else:
            if info.state == states.REJECTED:
                rejected = Reject(info.retval.reason, requeue=False)
                self._as_main_process(
                    lambda request: request.on_failure(
                        _info_of(rejected), send_failed_event=False, return_ok=True
                    )
                )
            error = describe(getattr(info.retval, "exc", None) or info.retval, attempt.call)
            self._finish(
                replace(error, traceback=_traceback(returned) or error.traceback),
                is_retry=info.state == states.RETRY,
            )
        return traced

    def _persist(self, write: Callable[[], Any]) -> Any:
        """The task's work is done, and its caller waits for the result, so an outage of the backend is waited out."""
        give_up_at = time.monotonic() + _BACKEND_PATIENCE
        while True:
            try:
                return write()
            except refusals.BROKER_ERRORS as error:
                if refusals.lies_in_the_message(error) or time.monotonic() > give_up_at:
                    raise
                logger.warning(
                    "%s: the result backend has not taken the task's state: %r", self._attempt, error
                )
                time.sleep(RETRY_WAIT)

    # After the task

    def end_outside(self, error: BaseException) -> None:
        """Record an end that the main process has seen, and has told all but the result backend of."""
        backend: Any = (self.task or self._app).backend
        request = Context(self.request)
        stores = not request.ignore_result or getattr(self.task, "store_errors_even_if_ignored", False)
        self._outbox.has_returned = True
        with self._outbox.open():
            if isinstance(error, Revoked):
                backend.mark_as_revoked(request.id, "terminated", request=request, store_result=stores)
            else:
                backend.mark_as_failure(request.id, error, request=request, store_result=stores)
        self._finish(REVOKED if isinstance(error, Revoked) else describe(error, self._attempt.call))

    def _finish(self, error: NodeError | None, result: object = None, *, is_retry: bool = False) -> None:
        attempt, outbox, posting = self._attempt, self._outbox, self._posting
        following, rows = outbox.following, list[TaskRow]()
        error = error and replace(error, attempts=attempt.work.attempt, task_id=self.message.id)
        if is_retry and (again := self._own_next_message()):
            changes = {"retries": attempt.work.retries + 1, "queue": again.queue or "", "deaths": 0}
            verdict = Verdict("retry", error=error, delay=self._wait_for(again), changes=changes)
            rows = planning.rows_of(following, posting.key)
        elif error and not (is_retry and following):
            verdict = Verdict("fail", error=error, is_followed=attempt.is_followed)
            if following and (adoption := Adoption.of(self._app)):  # Celery would run them all the same.
                outbox.calls.append(adoption.call_of(following, is_whole=outbox.is_whole))
        else:
            value, rows = self._going_on(result)
            verdict = Verdict("succeed", value, is_followed=attempt.is_followed)
        sent = {
            "key": posting.key,
            "is_done": verdict.kind == "succeed" and self._name != signatures.FAIL_CHORD,
            "chord": posting.chord if outbox.parts else None,
            "parts": kombu_json.dumps(outbox.parts) if outbox.parts else None,
            "tasks": rows or None,
            "calls": outbox.calls or None,
            "input": " ".join(self.message.shown.values()),
        }
        try:
            recorded = attempt.settle(replace(verdict, sent=sent))
        except psycopg.DataError:  # The database's encoding lacks one of its characters.
            value = replace(
                verdict.value or Value(None), data=ascii_text(saferepr(result)), shape=Value(None).shape
            )
            recorded = attempt.settle(replace(verdict, value=value, sent=sent | {"input": None}))
        if verdict.kind == "retry" and recorded.kind == "release":
            self._revoke_if_cancelled()

    def _revoke_if_cancelled(self) -> None:
        """A retry has been refused. If that is for a cancel, the task would read RETRY for ever."""
        run = self._attempt.database.call(functions.read_run(self._attempt.call.run, None))
        if run and run.cancel_reason is not None:
            self._as_main_process(internals.announce_revoked)

    def _own_next_message(self) -> Message | None:
        match self._outbox.following:
            case [planning.Planned(message=Message() as message)] if (message.id, message.task) == (
                self.message.id,
                self._name,
            ):
                return message
        return None

    def _going_on(self, result: object) -> tuple[Value, list[TaskRow]]:
        """The node's value, and the rows of the messages that its task has sent on."""
        following, follows = self._outbox.following, self._posting.follows
        if follows and follows[1] == planning.outline(following):
            return self._shown(result), planning.rows_of(following, follows[0])
        stops = ("chain",) if follows else ()
        if not following:
            return replace(self._shown(result), stops=stops), []
        planner = planning.Planner(following, self._outbox.is_whole, self._posting)
        return Value(planner.graph(), is_graph=True, stops=stops), planner.rows

    def _shown(self, result: object) -> Value:
        """Celery's backend has the result itself. The run keeps a copy if it can, and otherwise a description."""
        if self._name == planning.UNFOLD and isinstance(result, Value):
            return result
        room = min(self._attempt.settings.max_result_bytes, _ROOM_FOR_RESULTS // self._posting.share)
        with contextlib.suppress(BadValue):
            if (
                not isinstance(result, Value)
                and codec.size(value := Value.from_python(result, limit=room)) <= room
            ):
                return value
        return Value(ascii_text(saferepr(result, min(room, 1024)))[: max(room, 20)])


def deliver_from_broker(attempt: Attempt, tracer: Any, carrier: dict[str, Any]) -> Any:
    """Run a claimed task whose copy has come by the broker. `carrier` is that copy's request."""

    def trace(request: dict[str, Any]) -> Any:
        return tracer(request["id"], request["args"], request["kwargs"], request)

    traced, attempt.is_followed = None, bool(carrier.get("chord"))
    try:
        delivery = Delivery(attempt, carrier["hostname"])
        if not delivery.has_ended_early():
            attempt.begin()
            traced = delivery.run(trace)
    except TRANSIENT as error:
        attempt.end(GivenBack(error))
    except Exception as error:  # noqa: BLE001 - a message that cannot be read, or a hook that fails
        attempt.end(refusals.cannot_prepare(error))
    finally:
        attempt.close()
        attempt.runtime.announcer.flush()
    if attempt.verdict and attempt.verdict.is_followed:  # The chord's body is the coordinator.
        with contextlib.suppress(*refusals.BROKER_ERRORS):
            attempt.runtime.app.backend.on_chord_part_return(Context(carrier), states.SUCCESS, None)
    # The main process would put a rejected copy back, or fail it a second time.
    is_rejected = traced and traced[1] and traced[1].state == states.REJECTED
    return internals.ignored() if traced is None or is_rejected else traced


def _info_of(error: Exception) -> Any:
    try:
        raise error
    except type(error):
        return internals.ExceptionInfo()


def _traceback(returned: object) -> str | None:
    """The tracer clears the frames of an exception, and keeps their text."""
    text = getattr(returned, "traceback", None)
    return ascii_text(text[-16_000:]) if isinstance(text, str) else None
