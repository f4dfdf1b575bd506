"""The queries behind the command line, the Flower pages and the metrics."""

from __future__ import annotations

from datetime import datetime
from uuid import UUID

from msgspec import Struct

from pgdurable_celery.errors import NodeError
from pgdurable_celery.store.clients.filters import STATUSES
from pgdurable_celery.store.clients.queries import Query, about


class TaskProgress(Struct, frozen=True):
    """What a running task last said of itself."""

    done: int | float | None = None
    total: int | float | None = None
    note: str | None = None

    def __str__(self) -> str:
        count = " of ".join(f"{number:,}" for number in (self.done, self.total) if number is not None)
        return ", ".join(filter(None, (count, self.note)))


class Wait(Struct, frozen=True):
    """What a running node is waiting for."""

    node_id: str
    item: tuple[int, ...]
    #: `worker` (which is running it), `slot`, `limit`, `debounce`, `retry`, `timer`, `signal`, `child`, `resume`,
    #: `lock`, `deploy` or `report`.
    waits_for: str
    #: The worker's name, the queue, the limit and who holds it, the signal's name, the child's id, or who may have the lock.
    detail: str | None
    until: datetime | None
    since: datetime
    task_id: UUID | None
    input: str | None
    #: What a signal must be sent with.
    match: str | None = None
    progress: TaskProgress | None = None


class Overview(Struct, frozen=True):
    workflow: str | None
    key: str | None
    parent_id: str | None
    created_at: datetime
    ended_at: datetime | None
    now: datetime
    error: NodeError | None
    undo_failed: bool | None
    has_undone: bool
    #: By node, for how many of a map's items it has failed.
    failed_items: dict[str, int]
    cancel_reason: str | None = None


class Health(Struct, frozen=True):
    workers: dict[str, list[str]]  # their queues, by name
    queued: dict[str, int]
    waiting: int  # those queued, and those that no relay has sent yet
    oldest_ready: float
    timer_lag: float
    retries: int
    lost_claims: int
    lost_messages: int
    loop_failures: int
    #: By name, for all keys: how many permits are in use, and how many nodes wait.
    limits: dict[str, tuple[int, int]] = {}


class Worker(Struct, frozen=True):
    id: str
    name: str
    broker: str
    engine_queue: str


class Stuck(Struct, frozen=True):
    run_id: str
    seconds: float
    #: Why its last advance failed, if one did.
    cause: str | None


class LockHolder(Struct, frozen=True):
    description: str
    stops_reads: bool


def overview(run_id: str) -> Query[Overview | None]:
    fields = """json_build_object(
        'workflow', r.workflow, 'key', r.key, 'parent_id', r.parent_id, 'created_at', i.created_at,
        'ended_at', r.ended_at, 'now', now(), 'error', r.error,
        'undo_failed', r.undo_failed, 'has_undone', r.progress ->> 'undo_begun' IS NOT NULL,
        'cancel_reason', r.cancel_reason,
        'failed_items', (SELECT coalesce(json_object_agg(node_id, count), json_build_object()) FROM (
            SELECT error ->> 'node' AS node_id, count(*) FROM df._executions
            WHERE instance_id = i.id AND cardinality(item) > 0 AND error ->> 'node' = df._node_id(node) GROUP BY 1) f))"""
    return about(run_id, fields, Overview)


def counts() -> Query[dict[str, int]]:
    """Runs by status."""
    sql = """SELECT json_object_agg(wanted, (
        SELECT count(*) FROM df.instances i JOIN df._runs r ON r.id = i.id WHERE status = wanted AND r.namespace = {namespace}
    )) FROM json_array_elements_text({statuses}::json) wanted"""
    return Query(sql, dict[str, int], statuses=STATUSES)


def workflow_names() -> Query[list[str]]:
    """One index probe for each name, however many runs there are."""
    sql = """WITH RECURSIVE names(name) AS (
        SELECT min(workflow) FROM df._runs
        UNION ALL SELECT (SELECT min(workflow) FROM df._runs WHERE workflow > name) FROM names WHERE name IS NOT NULL
    ) SELECT to_json(ARRAY(
        SELECT name FROM names, LATERAL (SELECT FROM df._runs r WHERE workflow = name AND r.namespace = {namespace} LIMIT 1) ours
        LIMIT 500))"""
    return Query(sql, list[str])


def health() -> Query[Health]:
    return Query("SELECT df._health(p_namespace => {namespace})", Health)


def workers() -> Query[list[Worker]]:
    """The workers with a live lease."""
    sql = """SELECT to_json(ARRAY(SELECT live FROM (
        SELECT id, name, concat(profile ->> 'broker') AS broker, concat(profile ->> 'engine_queue') AS engine_queue
        FROM df._workers w WHERE w.namespace = {namespace} AND expires_at > now()) live))"""
    return Query(sql, list[Worker])


def unserved_namespaces() -> Query[list[str]]:
    """The other namespaces that have live runs and no worker."""
    sql = """SELECT to_json(ARRAY(
        SELECT d.namespace FROM df._due d WHERE d.namespace <> {namespace}
        EXCEPT SELECT w.namespace FROM df._workers w WHERE expires_at > now() ORDER BY 1))"""
    return Query(sql, list[str])


def stuck_runs(seconds: float, limit: int) -> Query[list[Stuck]]:
    """The runs whose last advance failed, and those that have been due for one for `seconds`."""
    sql = """SELECT to_json(ARRAY(SELECT run FROM (
        SELECT instance_id AS run_id, greatest(df._epoch(now()) - df._epoch(min(ready_at)), 0) AS seconds,
               min(payload -> 'error' ->> 'message') FILTER (WHERE kind = 'stall') AS cause
        FROM df._due d
        WHERE d.namespace = {namespace} AND kind NOT IN ('timer', 'work', 'signal', 'child', 'limit', 'errand')
          AND (state = 'ready' OR due_at IS NOT NULL OR kind = 'stall')
          AND (kind = 'stall' AND (attempt > 0 OR waiting_since < now() - interval '1 s')
               OR ready_at < now() - make_interval(secs => {seconds}::float8))
        GROUP BY 1 ORDER BY 3, 2 DESC LIMIT {limit}::integer) run))"""
    return Query(sql, list[Stuck], seconds=seconds, limit=limit)


def lock_holders(since: datetime | None) -> Query[list[LockHolder]]:
    """Without `since`, only those that lock a whole table. This reads none of the engine's tables, and so never waits."""
    sql = "SELECT to_json(ARRAY(SELECT h FROM df._lock_holders({since}::timestamptz) h))"
    return Query(sql, list[LockHolder], since=since and since.isoformat())


def held_up_since() -> Query[datetime | None]:
    """When the last began of the waits for a lock that have gone on for a second, of runs or of stored schedules."""
    sql = """SELECT max(since) FROM (
        SELECT waiting_since FROM df._due d
        WHERE d.namespace = {namespace} AND kind = 'stall' AND payload -> 'error' ->> 'sqlstate' = '55P03'
        UNION ALL SELECT now() - interval '2 s' FROM df._schedules s
        WHERE s.namespace = {namespace} AND starts_with(problem, 'it waits for a lock')
    ) held(since) WHERE since < now() - interval '1 s'"""
    return Query(sql, datetime | None)


def old_snapshots(seconds: float) -> Query[list[str]]:
    """The transactions that hold back vacuum. Another role's have no visible start, so their age is in transactions."""
    sql = """SELECT to_json(ARRAY(
        SELECT concat('the transaction of pid ', pid, ' (role ', usename, ', application ',
                      quote_literal(application_name), ') is ',
                      coalesce(round(extract(epoch FROM now() - xact_start)) || ' s', age(horizon) || ' transactions'), ' old')
        FROM pg_catalog.pg_stat_activity, coalesce(backend_xmin, backend_xid) horizon
        WHERE datname = current_database() AND usename IS NOT NULL AND horizon IS NOT NULL AND pid <> pg_backend_pid()
          AND (xact_start < now() - make_interval(secs => {seconds}::float8) OR age(horizon) > 3000)
        ORDER BY age(horizon) DESC LIMIT 3))"""
    return Query(sql, list[str], seconds=seconds)


def purge(age: float, limit: int) -> Query[int]:
    sql = "SELECT df._purge({age}::float8, {limit}::integer, p_namespace => {namespace})"
    return Query(sql, int, age=age, limit=limit)


def envelope_of(expression: str) -> Query[str]:
    """The graph that a SQL expression such as `'a' ~> 'b'` makes."""
    return Query("SELECT df._root(df._evaluate({expression}))::text", str, expression=expression)
