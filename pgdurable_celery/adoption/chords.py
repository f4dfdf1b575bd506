"""Closing a chord. Its members report to the database, which outlives a result backend such as Redis.

When all have ended, their reports are given to the backend's own code, which sends the body or calls its errbacks.
"""

from __future__ import annotations

import uuid
from typing import Any

from celery import signature, states
from celery.app.task import Context
from celery.exceptions import ChordError
from celery.result import GroupResult
from celery.utils.functional import regen
from kombu.utils import json as kombu_json

from pgdurable_celery.adoption.outbox import OUTBOX
from pgdurable_celery.errors import DurableError
from pgdurable_celery.graph import signatures


def part_of(backend: Any, request: Any, state: str, result: object) -> list[Any]:
    """A member's report. Raises what the backend would if it cannot encode the result."""
    return [request.id, request.group_index, state, backend.encode(backend.encode_result(result, state))]


def close(task: Any, header: list[Any], body: Any, size: int, how: dict[str, Any]) -> None:
    """The body of the engine's two tasks for this. `header` has the members' results, as tuples."""
    app, backend, outbox = task.app, task.backend, OUTBOX.get()
    if not outbox or outbox.parts_given is None:
        raise DurableError("a chord can be closed only by its run")
    parts = {part[0]: part for text in outbox.parts_given for part in kombu_json.loads(text)}
    if len(parts) < size:
        try:
            raise ChordError(f"only {len(parts)} of the chord's {size} members have reported how they ended")
        except ChordError as error:
            if task.name == signatures.FAIL_CHORD:  # The engine has failed a member, as when it keeps dying.
                backend.chord_error_from_stack(signature(body, app=app), error)
            raise
    # A new id each time, so that nothing counts twice if this is done again.
    group_id, body = str(uuid.uuid4()), signature(body, app=app)
    results = [_result_of(each, app) for each in header]
    is_nested = not how.pop("is_lazy") and any(isinstance(each, GroupResult) for each in results)
    # The Redis backend stores a header only if it is a list.
    backend.apply_chord(
        (group_id, results if is_nested else regen(iter(results))), body, countdown=None, **how
    )
    _stop_watching(backend, results)
    backend.set_chord_size(group_id, len(parts))
    own_id = task.request.id
    try:
        for task_id, index, state, encoded in parts.values():
            result = backend.decode(encoded)
            result = backend.exception_to_python(result) if state in states.EXCEPTION_STATES else result
            # A nested header is read from the backend, which may have lost it.
            if is_nested and backend.get_state(task_id) == states.PENDING:
                backend.store_result(task_id, result, state)
            task.request.id = task_id  # The last member is the body's parent.
            request = Context(id=task_id, group=group_id, group_index=index, chord=body)
            type(backend).on_chord_part_return(backend, request, state, result)
    finally:
        task.request.id = own_id
    if outbox.chord_error and task.name == signatures.CLOSE_CHORD:
        raise outbox.chord_error


def _result_of(as_tuple: Any, app: Any) -> Any:
    """A group gets a new id. Those in one header all have the header's, and older Celery would take them for one."""
    (task_id, _), members = as_tuple
    if members is None:
        return app.AsyncResult(task_id)
    return app.GroupResult(str(uuid.uuid4()), [_result_of(each, app) for each in members])


def _stop_watching(backend: Any, results: list[Any]) -> None:
    """A `GroupResult` would keep its members subscribed for as long as the process lives."""
    for result in results:
        if isinstance(result, GroupResult):
            _stop_watching(backend, result.results or [])
        else:
            backend.remove_pending_result(result)
