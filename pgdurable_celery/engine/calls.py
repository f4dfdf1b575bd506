"""Work with all its references filled in, so that whoever runs it needs nothing of the graph."""

from __future__ import annotations

from typing import Any
from uuid import UUID

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from pgdurable_celery.engine.retry import Retry
from pgdurable_celery.errors import BadValue, NodeError
from pgdurable_celery.graph import codec, configs, http_text, models, sql_text
from pgdurable_celery.graph.encoding import PLAIN
from pgdurable_celery.graph.plan import Place
from pgdurable_celery.graph.refs import Scope
from pgdurable_celery.graph.values import Value

_SHOWN = 500


class Call(Struct, frozen=True, omit_defaults=True, kw_only=True, tag=True):
    run: str
    node: str
    idempotency_key: str
    retry: Retry
    item: tuple[int, ...] = ()
    options: dict[str, Any] = {}  # Celery's
    #: The run's edition when the call was made. After an upgrade, the node's number may mean another node.
    edition: UUID | None = None
    trace: str | None = None
    #: The headers that a task would have had if the run's starter had sent it.
    context: Value | None = None
    role: str | None = None  # None is the workers' own
    tenant: str | None = None
    is_racing: bool = False
    #: It has limits of its own.
    is_limited: bool = False
    #: Nothing follows it in its branch.
    is_last: bool = False
    #: Its outcome may wait to be folded in with others: it is in a join or a map, and in no race or timeout.
    may_wait: bool = False
    #: Only its start is here, for people to read. Whoever runs it has the engine fill it in again.
    is_abridged: bool = False

    def __post_init__(self) -> None:
        if self.options:  # Stored fractions are read as Decimal, and Celery takes floats.
            force_setattr(self, "options", codec.load_as(dict, codec.dumps(self.options), float))


class SqlCall(Call, frozen=True, kw_only=True):
    sql: str
    database: str | None = None  # None is the engine's
    search_path: str | None = None  # None is its login's


class FormPart(Struct, frozen=True):
    name: str
    data_b64: str
    filename: str | None
    content_type: str | None


class HttpCall(Call, frozen=True, kw_only=True):
    method: str
    url: str
    headers: dict[str, str]
    timeout: float
    body: str | None = None
    parts: tuple[FormPart, ...] = ()
    raise_for_status: bool = False
    retry_statuses: tuple[int, ...] = ()
    #: Nothing can read its result, so nothing would notice a status outside 2xx.
    is_unread: bool = False
    #: What the stand-ins for this run's secrets begin with.
    secret_mark: str = ""


class TaskCall(Call, frozen=True, kw_only=True):
    name: str
    arguments: Value  # [args, kwargs]
    task_id: str | None = None
    message: configs.Posting | None = None
    #: For a `link_error` callback, which gets this in front of its arguments unless it is immutable.
    failure: NodeError | None = None
    takes_failure: bool = True
    #: For such a callback, the name of the task that failed, and its [args, kwargs].
    failed_call: tuple[str, Value] | None = None
    canvas: configs.Membership | None = None
    has_intervals: bool = False
    is_atomic: bool = False
    #: A function calls it, so its arguments and its result keep their tuples, keys, sets and enums.
    is_exact: bool = False
    #: Set when the task first calls `self.retry`.
    retries_itself: bool = False


AnyCall = SqlCall | HttpCall | TaskCall


def is_adopted(call: AnyCall) -> bool:
    return isinstance(call, TaskCall) and call.message is not None


def abridged(call: AnyCall, max_bytes: int | None) -> AnyCall:
    """Cut a large call short, so that the nodes which share a large value do not each store a copy."""
    text = codec.dumps(call) if max_bytes else ""
    if len(text) <= (max_bytes or 0) or "\\u0000" in text:  # The store must see a NUL, to refuse it.
        return call
    if isinstance(call, SqlCall):
        return replace(call, sql=call.sql[:_SHOWN], is_abridged=True)
    if isinstance(call, HttpCall):
        return replace(call, headers={}, body=None, parts=(), is_abridged=True)
    start = Value(codec.dumps(call.arguments.data)[:_SHOWN])
    return replace(call, arguments=start, failed_call=None, is_abridged=True)


def retry_for(place: Place, run_attempts: int) -> Retry:
    policy = place.options.retry
    if policy:
        attempts = policy.attempts or run_attempts
        return Retry(attempts, policy.delay, policy.max_delay, policy.jitter, policy.never, is_explicit=True)
    own = place.config.attempts if isinstance(place.config, configs.Task) else None
    return Retry(own or run_attempts)


def sql_call(place: Place, scope: Scope, database: str | None, **common: Any) -> SqlCall:
    return SqlCall(
        sql=sql_text.substitute(place.settings(configs.Sql).text, scope), database=database, **common
    )


def http_call(place: Place, scope: Scope, **common: Any) -> HttpCall:
    config = place.settings(configs.Http)
    headers = {
        name: http_text.header(text, scope)
        for name, text in (config.headers or {}).items()
        if isinstance(text, str)
    }
    content_type = next((text for name, text in headers.items() if name.lower() == "content-type"), "")
    body = config.body and http_text.body(config.body, content_type, scope)
    if config.json_body:
        body = codec.dumps(Value.from_python(models.plain(config.json_body.resolve(scope).to_python())).data)
        headers |= {} if content_type else {"Content-Type": "application/json"}
    parts = [
        FormPart(
            name=http_text.header(part.name, scope),
            data_b64=http_text.base64_data(part.data_b64, scope),
            filename=part.filename and http_text.header(part.filename, scope),
            content_type=part.content_type,
        )
        for part in config.parts or ()
    ]
    return HttpCall(
        method=config.method,
        url=http_text.url(config.url, scope),
        headers=headers,
        timeout=config.timeout_seconds,
        body=body,
        parts=tuple(parts),
        raise_for_status=config.raise_for_status,
        is_unread=not place.is_read,
        retry_statuses=place.options.retry.statuses if place.options.retry else (),
        **common,
    )


def task_call(place: Place, scope: Scope, previous: Value | None, **common: Any) -> TaskCall:
    config = place.settings(configs.Task)
    match config.arguments.resolve(scope).members():
        case [args, kwargs] if isinstance(args.data, list) and isinstance(kwargs.data, dict):
            if previous:
                args = Value.from_list([previous, *args.members()])
            arguments = Value.from_list([args, kwargs])
            has_intervals = arguments.shape is not PLAIN and '"interval' in codec.dumps(arguments.shape)
            return TaskCall(
                name=config.task,
                arguments=arguments,
                task_id=config.task_id,
                message=config.message,
                canvas=config.canvas,
                is_atomic=config.is_atomic,
                is_exact=config.source is not None,
                has_intervals=has_intervals,
                **common,
            )
    raise BadValue("a task's arguments must be a list and an object")
