"""Running on schema versions 1 and 2, from the deploy until `pgdurable migrate`.

All that the code knows of those versions is here. They have no step log and no order but age. A row is
ready if it is due and has no queue, and work that has one was sent there.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from pgdurable_celery.errors import SchemaError
from pgdurable_celery.graph import configs
from pgdurable_celery.graph.plan import Place, Plan
from pgdurable_celery.settings import DEFAULT_NAMESPACE

LAST_VERSION = 2

#: A task of the first release, whose messages may still be in the broker.
LANE_TASK = "pgdurable.lane"

_SLOT = "json_to_record({}::json) slot(token uuid, worker uuid, pid integer, queues text[])"
_WORK = (
    "json_build_object('id', d.id, 'task_id', d.id, 'call', claim, 'attempt', d.attempt, 'retries', d.retries"
)
_TAKE_WORK = f"""
    SELECT json_build_object('work', {_WORK}, 'is_opaque', d.is_opaque))
    FROM (SELECT * FROM df._due WHERE queue IS NULL AND due_at <= clock_timestamp() ORDER BY due_at LIMIT 1
          FOR UPDATE SKIP LOCKED) d,
         LATERAL (SELECT df._claim(d.id, d.attempt, d.retries, slot.token, slot.worker, slot.pid) AS claim
                  WHERE d.kind = 'work' {{}} OFFSET 0) c
    WHERE claim IS NOT NULL"""
_SEND = """
    WITH sent AS (
        UPDATE df._due
        SET queue = CASE WHEN NOT $4 THEN $3 END, opaque_queue = CASE WHEN $4 THEN $3 END, is_opaque = $4,
            lost_at = df._lost_at(0), due_at = CASE WHEN $4 THEN clock_timestamp() + make_interval(secs => $5) END,
            token = NULL, worker = NULL, claimed_at = NULL
        WHERE id = $1 AND token = $2 RETURNING 1)
    SELECT '{}' FROM sent"""
# An opaque message that could not be published has no token to be released by.
_RELEASE = """
    WITH unsent AS (
        UPDATE df._due SET is_opaque = false, due_at = now() + '1 s' WHERE id = $1 AND is_opaque AND claimed_at IS NULL)
    SELECT '{}' WHERE df._release($2, $3)"""


def _settle(
    work: object, token: object, verdict: Any, value: object, changes: Any, slot: Any
) -> tuple[Any, ...]:
    if verdict.kind == "send":
        return _SEND, work, token, changes["queue"], changes["is_opaque"], verdict.delay
    if verdict.kind == "release":
        return _RELEASE, work, token, verdict.max_deaths
    if verdict.kind == "hand_over":
        return "SELECT '{}' WHERE df._hand_over($1, $2, $3)", work, token, verdict.delay
    if verdict.kind == "retry":
        counts = changes["attempt"], changes["retries"]
        queue = changes.get("queue") if verdict.is_followed else None
        sql = "SELECT '{}' WHERE df._record_retry($1, $2, $3, $4, $5, $6, $7, $8)"
        return sql, work, token, verdict.error, *counts, verdict.delay, queue, changes.get("payload")
    taking = _TAKE_WORK.format(
        "AND slot.token IS NOT NULL AND d.instance_id = (SELECT instance_id FROM df._due WHERE id = $1)"
    )
    sql = f"""SELECT CASE WHEN df._record($1, $2, $3, $4, $5, slot.queues[1], true) THEN coalesce(({taking}), '{{}}') END
              FROM {_SLOT.format("$6")}"""
    outcome = {"value": value, "error": verdict.error}
    return sql, work, token, outcome, verdict.error, verdict.is_atomic, slot or {}


#: What stands in for each function that they lack, or that takes other arguments there: SQL for the same
#: arguments, or else what makes SQL and its arguments from them. They lack all named arguments.
STAND_INS: dict[str, str | Callable[..., tuple[Any, ...]]] = {
    "_beat": "SELECT json_build_object('version', df._schema_version(), 'pids', pids) "
    "FROM df._heartbeat($1, $2, $3, $4, $5) pids WHERE pids IS NOT NULL",
    "_look": """SELECT json_build_object(
        'ready', (SELECT count(*) FROM (SELECT FROM df._due WHERE queue IS NULL AND due_at <= now() LIMIT $2) ready),
        'next_in', (SELECT df._epoch(min(due_at)) - df._epoch(now()) FROM df._due WHERE queue IS NULL AND due_at > now()),
        'has_sent', true), $1::text, $3::text""",
    "_take_markers": "SELECT coalesce(json_agg(json_build_object('queue', key, 'sent_at', value)), '[]') "
    "FROM json_each(df._take_markers($1))",
    "_take": f"""SELECT coalesce(({_TAKE_WORK.format("")}), (
        SELECT json_build_object('run', run) FROM json_array_elements(df._relay(slot.queues[1], 1) -> 'runs') run
    )) FROM {_SLOT.format("$1")}""",
    "_claim_sent": f"""SELECT {_WORK}) FROM {_SLOT.format("$4")}, df._claim($1, $2, $3, slot.token, slot.worker, slot.pid) claim,
        (SELECT $1 AS id, $2 AS attempt, $3 AS retries) d WHERE json_typeof(claim) = 'object'""",
    "_seize": f"""SELECT {_WORK}) FROM {_SLOT.format("$3")}, df._seize($1, $2, slot.token, slot.worker, slot.pid) seized,
        LATERAL (SELECT $1 AS id, * FROM json_to_record(seized) s(attempt integer, retries integer)) d,
        LATERAL (SELECT seized -> 'call') c(claim) WHERE seized IS NOT NULL""",
    "_settle": _settle,
    # Make ready any work that a worker of the first release had set aside for itself.
    "_lock": """WITH freed AS (
        UPDATE df._due SET queue = NULL, pooled_at = NULL, due_at = now() WHERE id = ANY (ARRAY(
            SELECT id FROM df._due WHERE instance_id = $1 AND kind = 'work'
              AND (queue IS NOT NULL AND due_at <= now() OR pooled_at IS NOT NULL) FOR UPDATE SKIP LOCKED)))
        SELECT df._lock_run($1, $2), $3::text, $4::text, $5::text""",
    "_save": "SELECT to_json(df._save($1, $2, $3, NULL, $4, $5, $6, $7, $8, $9, $10, $11)), $12::text",
    "_start_in": "SELECT to_json(df._start($1, $2, $3, $4, $5, $6, $7, $8, $9))",
    "_due_schedules": "SELECT '[]', $1::text, $2::text",
    "_rest_schedule": "SELECT 'null', $1::text, $2::text",
    "_erase": "SELECT '[]', $1::text",
    "_report_progress": "SELECT 'null', $1::text",
    "_free_unserved": "SELECT 'null'",
    "_forget_buckets": "SELECT 0, $1::text, $2::text",
    "_renew_released": "SELECT '[]', $1::text, $2::text",
    "_unfolded_runs": "SELECT $1::json",
    "_read_run": "SELECT 'null', $1::text, $2::text",
    "_is_undecided": "SELECT 'false', $1::text, $2::text, $3::text",
    "_stall": "SELECT 'null', $1::text, $2::text, $3::text",
    "_suspects": "SELECT '{}'",
}

_ENDS_WITH = {
    ("RACE", "left"), ("RACE", "right"), ("THEN", "right"), ("IF", "left"), ("IF", "right"),
    ("TIMEOUT", "left"), ("COMPENSATE", "left"), ("CATCH", "right"),
}  # fmt: skip


def stand_in(function: str, args: tuple[object, ...]) -> tuple[str | None, tuple[object, ...]]:
    known = STAND_INS.get(function)
    if not callable(known):
        return known, args
    sql, *fitted = known(*args)
    return sql, tuple(fitted)


#: A filter of runs, from FROM to WHERE, with the conditions that the first release had.
MATCHING = """FROM df.instances i JOIN df._runs r ON r.id = i.id
    WHERE ({status} IS NULL OR i.status = ANY (string_to_array({status}, ',')))
      AND ({workflow} IS NULL OR r.workflow = {workflow})
      AND ({label} IS NULL OR i.label = {label}) AND ({parent} IS NULL OR r.parent_id = {parent})
      AND ({since} IS NULL OR i.created_at >= {since}::timestamptz) AND ({until} IS NULL OR i.created_at < {until}::timestamptz)
      AND ({undo_failed} IS NULL OR r.undo_failed = {undo_failed}::boolean)
      AND ({search} IS NULL OR i.id = lower({search}) OR strpos(lower(concat(r.key, ' ', i.label)), lower({search})) > 0)"""


def fit_rows(rows: Sequence[Any], plan: Plan) -> None:
    for row in rows:
        if row.kind == "work":
            row.queue, row.due_at, row.wins = "", row.ready_at, _nodes_beaten_by(plan[row.node])


def fit_graph(envelope: str) -> str:
    """Workers of the first release look for a child's graph in its query."""

    def fitted(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("node_type") == "CHILD" and (graph := (node.get("options") or {}).pop("graph", None)):
            node["query"] = json.dumps(json.loads(node.get("query") or "{}") | {"graph": json.dumps(graph)})
        return node

    return json.dumps(json.loads(envelope, object_hook=fitted)) if '"CHILD"' in envelope else envelope


def refuse_new_features(arguments: Mapping[str, object]) -> None:
    if arguments.get("namespace", DEFAULT_NAMESPACE) != DEFAULT_NAMESPACE:
        raise needs_migration("the namespace setting")
    if isinstance(graph := arguments.get("graph"), str) and (feature := next(_new_features(graph), None)):
        raise needs_migration(feature)
    starts: Any = arguments.get("starts", ())
    if arguments.get("flow") or any(any(start.flow.values()) for start in starts if start.flow):
        raise needs_migration("a run's priority, fairness, debounce or tags")


def needs_migration(feature: str) -> SchemaError:
    return SchemaError(f"{feature} needs schema version {LAST_VERSION + 1}: run `pgdurable migrate`")


def _new_features(envelope: str) -> Iterator[str]:
    """What a worker of the first release would get wrong."""
    if not re.search("gather|LIMIT|CHILD|after|celery_refs|is_atomic|match", envelope):
        return
    for place in Plan(envelope).places:
        config = place.config
        features = {
            "for_each": isinstance(config, configs.Map) and not config.gather,
            "a limit": place.kind == "LIMIT",
            "after()": place.options.after,
            "a ref in set()": place.options.celery_refs,
            "atomic()": isinstance(config, configs.Task) and config.is_atomic,
            "a signal's match": isinstance(config, configs.Signal) and config.match,
            "a child by name": isinstance(config, configs.Child) and not config.graph,
        }
        yield from (name for name, is_used in features.items() if is_used)
        if isinstance(config, configs.Child) and config.graph:
            yield from _new_features(config.graph)


def fit_query(sql: str, arguments: dict[str, Any], feature: str | None) -> tuple[str, dict[str, Any]]:
    """A client's query, for a schema in which every run has the default namespace and every value is whole."""
    if feature:
        raise needs_migration(feature)
    refuse_new_features(arguments)
    if "graph" in arguments:
        arguments = arguments | {"graph": fit_graph(arguments["graph"])}
    sql = re.sub(r"df\._whole\w*\([\w.]+, ([\w.]+)\)", r"\1", sql)
    sql = sql.replace("df.waits(", "df.node_waits(")
    sql = re.sub(r"(, )?p_namespace => \{namespace\}", "", sql.replace("_start_many_in", "_start_many"))
    return re.sub(r"\w+\.namespace\b", f"'{DEFAULT_NAMESPACE}'::text", sql), arguments


def _nodes_beaten_by(place: Place) -> str | None:
    """These versions stop a race's losers by a range of nodes, which the winner's due row must name."""
    race = None
    while (above := place.parent) and (above.kind, place.slot) in _ENDS_WITH:
        place, race = above, above if above.kind == "RACE" else race
    return f"[{race.number},{race.last}]" if race else None
