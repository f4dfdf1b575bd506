"""Where a run's time has gone, for its timeline."""

from __future__ import annotations

from datetime import datetime

from msgspec import Struct

from pgdurable_celery.store.clients.queries import Query, about

_LONGEST = 40


class Span(Struct, frozen=True):
    #: Work is `running`, `completed` or `failed`. The rest is `wait`, `backoff` or `queued`.
    kind: str
    started_at: datetime
    ended_at: datetime


class NodeTime(Struct, frozen=True):
    #: None for the time between steps, in which nothing ran or waited for anything but the fleet.
    node_id: str | None
    started_at: datetime
    ended_at: datetime
    attempts: int
    #: In seconds, of all its attempts and of all its waits.
    work: float
    waited: float
    #: Only those that failed, and the longest.
    spans: list[Span]


def of_run(run_id: str, *, is_pruned: bool) -> Query[list[NodeTime] | None]:
    """If a loop's early iterations are no longer kept, the time between steps cannot be known."""
    sql = f"""to_json(ARRAY(WITH waits AS MATERIALIZED (SELECT * FROM df.waits(i.id)), logged AS (
        SELECT df._node_id(node) AS node_id, attempt, coalesce(started_at, ended_at) AS started_at, ended_at,
               error IS NOT NULL AS failed, lag(ended_at) OVER (PARTITION BY node, item, task_id ORDER BY ended_at) AS tried_at
        FROM df._attempts WHERE instance_id = i.id
    ), spans AS (
        SELECT node_id, CASE WHEN attempt = 0 THEN 'wait' WHEN failed THEN 'failed' ELSE 'completed' END AS kind,
               started_at, ended_at FROM logged
        UNION ALL SELECT node_id, 'backoff', tried_at, started_at FROM logged WHERE tried_at < started_at
        UNION ALL SELECT df._node_id(node), 'wait', to_timestamp((progress ->> 'waiting_since')::float8),
                         to_timestamp((progress ->> 'waited_until')::float8)
        FROM df._executions e WHERE instance_id = i.id AND progress ->> 'waited_until' IS NOT NULL AND NOT EXISTS (
            SELECT FROM df._attempts a
            WHERE (a.instance_id, a.node, a.item, a.generation) = (i.id, e.node, e.item, e.generation))
        UNION ALL SELECT node_id,
            CASE WHEN waits_for = 'worker' THEN 'running' WHEN waits_for = 'retry' THEN 'backoff'
                 WHEN waits_for IN ('signal', 'timer', 'child', 'report') THEN 'wait' ELSE 'queued' END, since, now()
        FROM waits JOIN df.nodes n ON (n.instance_id, n.id) = (i.id, node_id) WHERE n.left_node IS NULL
    ), gaps AS (
        SELECT unnest(tstzmultirange(tstzrange(i.created_at, greatest(coalesce(r.ended_at, now()), i.created_at)))
            - coalesce(range_agg(tstzrange(started_at, greatest(started_at, ended_at))), tstzmultirange())) AS gap
        FROM spans WHERE kind <> 'queued'
    ), ranked AS (
        SELECT *, kind IN ('running', 'completed', 'failed') AS is_work,
               greatest(extract(epoch FROM ended_at - started_at), 0)::float8 AS took,
               row_number() OVER (PARTITION BY node_id ORDER BY kind = 'failed' DESC, ended_at - started_at DESC) AS rank
        FROM (TABLE spans UNION ALL SELECT NULL, 'queued', lower(gap), upper(gap) FROM gaps WHERE NOT {{is_pruned}}::boolean) s
    ) SELECT t FROM (
        SELECT node_id, min(started_at) AS started_at, max(ended_at) AS ended_at, count(*) FILTER (WHERE is_work) AS attempts,
               coalesce(sum(took) FILTER (WHERE is_work), 0) AS work, coalesce(sum(took) FILTER (WHERE NOT is_work), 0) AS waited,
               json_agg(json_build_object('kind', kind, 'started_at', started_at, 'ended_at', ended_at))
                   FILTER (WHERE rank <= {_LONGEST}) AS spans
        FROM ranked GROUP BY 1) t))"""
    return about(run_id, sql, list[NodeTime], fraction=float, is_pruned=is_pruned)
