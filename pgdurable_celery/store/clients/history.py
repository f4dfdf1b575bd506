"""What the pages read of a run's executions: the step log, and the latest execution of each node."""

from __future__ import annotations

from datetime import datetime
from typing import Any

from msgspec import Struct

from pgdurable_celery.engine.lineage import Generation
from pgdurable_celery.engine.state import Item
from pgdurable_celery.errors import NodeError
from pgdurable_celery.store.clients.queries import Query, Status, about

MAX_LISTED = 200
_PART = "p(first integer, last integer, item integer[], places integer[], counts bigint[], place integer)"
_IN_ITERATIONS = (
    "(cardinality(p.places) = 0 OR p.counts = ARRAY(SELECT generation[place] FROM unnest(p.places) place))"
)
_OWN = f"instance_id = i.id AND node = p.first AND item = p.item AND {_IN_ITERATIONS}"
_INSIDE = (
    f"instance_id = i.id AND node = n AND item BETWEEN p.item AND p.item || 2147483647 AND {_IN_ITERATIONS}"
)
_NODES = """(SELECT p.first, p.last UNION ALL SELECT * FROM df._returned_in(i.id, p.first, p.last, p.item) WHERE p.last > p.first
) ranges, generate_series(ranges.first, ranges.last) n"""
# The attempts and waits of the part `p`. OFFSET 0 has them looked up by node, so that no other item is read.
_SPANS = f"""SELECT s.* FROM {_NODES}, LATERAL (
    SELECT node, item, generation, attempt, coalesce(started_at, ended_at) AS started_at, ended_at, error, value
    FROM df._attempts WHERE {_INSIDE}
    UNION ALL SELECT node, item, generation, 0, to_timestamp((progress ->> 'waiting_since')::float8),
        to_timestamp((progress ->> 'waited_until')::float8), error, value
    FROM df._executions WHERE {_INSIDE} AND progress ->> 'waiting_since' IS NOT NULL OFFSET 0) s"""


class Part(Struct, frozen=True):
    """A subtree, in one item of each map around it and one iteration of each loop."""

    first: int
    last: int
    item: Item
    #: For each of those loops, the place of its count in a generation, and the count.
    places: tuple[int, ...]
    counts: tuple[int, ...]
    #: The place of its own count, if it is a loop.
    place: int = 1


class Facts(Struct, frozen=True):
    started_at: datetime | None
    ended_at: datetime | None
    attempts: int
    #: The type of the error that ended its last attempt or wait, and of how many steps the last attempt has failed.
    last_error: str | None
    failures: int
    #: The first and the last of its iterations that are kept, and its last item.
    first_count: int | None
    last_count: int | None
    last_item: int | None
    has_returned: bool
    #: These are of its root's execution, unless a later iteration has overwritten that.
    status: str | None
    error: NodeError | None
    generation: Generation | None
    items_started: int | None


class Returned(Struct, frozen=True):
    """A graph that a task has returned."""

    first: int
    last: int
    task: int
    item: Item
    #: The length of its task's generation.
    depth: int


class Latest(Struct, frozen=True):
    item: Item
    generation: Generation


class Text(Struct, frozen=True):
    text: str
    #: The length of the whole.
    size: int


class Attempt(Struct, frozen=True):
    attempt: int
    task_id: str
    worker: str | None
    started_at: datetime | None
    ended_at: datetime
    error: NodeError | None
    stamp: str


class FailedStep(Struct, frozen=True):
    node_id: str
    item: Item
    error: str


class Child(Struct, frozen=True):
    id: str
    status: Status
    item: Item | None


class Kept(Struct, frozen=True):
    """A signal that no node has taken yet."""

    address: str
    data: str
    among: int


def facts(run_id: str, parts: list[Part]) -> Query[list[Facts] | None]:
    sql = f"""to_json(ARRAY(
        SELECT f FROM ROWS FROM (json_to_recordset({{parts}}::json) AS {_PART[1:]}) WITH ORDINALITY p, LATERAL (
            SELECT *, EXISTS (SELECT FROM df._returned WHERE instance_id = i.id AND task = p.first AND item = p.item
                              AND {_IN_ITERATIONS}) AS has_returned
            FROM (
                SELECT min(started_at) AS started_at, max(ended_at) AS ended_at, count(*) FILTER (WHERE attempt > 0) AS attempts,
                       (array_agg(error) FILTER (WHERE age = 1))[1] AS last_error,
                       count(*) FILTER (WHERE age = 1 AND error NOT IN ('Abandoned', 'GivenBack')) AS failures,
                       min(count) AS first_count, max(count) AS last_count, max(item[cardinality(p.item) + 1]) AS last_item
                FROM (SELECT item, attempt, started_at, ended_at, error ->> 'type' AS error, generation[p.place] AS count,
                             row_number() OVER (PARTITION BY node, item ORDER BY ended_at DESC) AS age FROM ({_SPANS}) s) s
            ) spans LEFT JOIN (
                SELECT status, df._public_error(error) - 'traceback' AS error, generation,
                       progress -> 'items' -> 'started' AS items_started FROM df._executions WHERE {_OWN}
            ) own ON true
        ) f ORDER BY ordinality))"""
    return about(run_id, sql, list[Facts], parts=parts)


def returned_under(run_id: str, task: int, item: Item) -> Query[list[Returned] | None]:
    """The graph that a task has returned, and those that its tasks have in turn for the same item, in order."""
    return _returned(
        run_id,
        "task = {node}::integer AND item = f.item",
        "task BETWEEN f.first AND f.last AND item = f.item",
        task,
        item,
    )


def returned_above(run_id: str, node: int) -> Query[list[Returned] | None]:
    """The returned graphs that a node is in, the outermost first."""
    around = "last = (SELECT min(last) FROM df._returned WHERE instance_id = i.id AND last >= {0}) AND first <= {0}"
    return _returned(run_id, around.format("{node}::integer"), around.format("f.task"), node, ())


def _returned(run_id: str, start: str, step: str, node: int, item: Item) -> Query[list[Returned] | None]:
    rows = "SELECT first, last, task, item, cardinality(generation) AS depth FROM df._returned WHERE instance_id = i.id AND"
    sql = f"""to_json(ARRAY(WITH RECURSIVE found AS (
        SELECT g.* FROM json_to_record({{of}}::json) f(item integer[]), LATERAL ({rows} {start}) g
        UNION ALL SELECT g.* FROM found f, LATERAL ({rows} {step} OFFSET 0) g
    ) SELECT found FROM found ORDER BY first))"""
    return about(run_id, sql, list[Returned], node=node, of={"item": item})


def nodes_of(run_id: str, graphs: list[Returned], row: Any) -> Query[list[list[Any]] | None]:
    sql = """to_json(ARRAY(SELECT (
        SELECT json_agg(n) FROM (
            SELECT id AS node_id, node_type, query, result_name, left_node, right_node
            FROM df._returned g, df._flatten(g.graph::jsonb, g.first) WHERE g.instance_id = i.id AND g.last = wanted::integer) n
    ) FROM json_array_elements_text({lasts}::json) wanted))"""
    return about(run_id, sql, list[list[row]], lasts=[each.last for each in graphs])


def latest(run_id: str, node: int, item: Item) -> Query[Latest | None]:
    """Of a node's executions within an item, the first that has failed, or else the last."""
    own = "instance_id = i.id AND node = {node}::integer AND item BETWEEN p.item AND p.item || 2147483647"
    sql = f"""(SELECT to_json(e) FROM json_to_record({{of}}::json) p(item integer[]), LATERAL (
        SELECT item, generation, error ->> 'node' = df._node_id(node) AS has_failed FROM df._executions WHERE {own}
        UNION ALL SELECT item, generation, NULL FROM df._attempts WHERE {own}
    ) e ORDER BY CASE WHEN has_failed AND cardinality(e.item) > 0 THEN e.item END, e.item DESC, generation DESC LIMIT 1)"""
    return about(run_id, sql, Latest, node=node, of={"item": item})


def _of(run_id: str, part: Part, sql: str, into: Any, **more: object) -> Query[Any]:
    return about(
        run_id, f"(SELECT {sql} FROM json_to_record({{part}}::json) {_PART})", into, part=part, **more
    )


def _text(whole: str) -> str:
    return f"""(SELECT json_build_object('text', coalesce(left(whole, {{most}}::integer), whole), 'size', length(whole))
        FROM (SELECT ({whole})::text OFFSET 0) t(whole) WHERE whole IS NOT NULL)"""


def run_input(run_id: str, most: int | None) -> Query[Text | None]:
    return about(run_id, _text("r.input -> 'data'"), Text, most=most)


def run_output(run_id: str, most: int | None) -> Query[Text | None]:
    return about(run_id, _text("df._whole(r.id, r.result) -> 'data'"), Text, most=most)


def step_input(run_id: str, part: Part, most: int | None) -> Query[Text | None]:
    last = f"SELECT input FROM df._attempts WHERE {_OWN} ORDER BY ended_at DESC LIMIT 1"
    return _of(run_id, part, _text(last), Text, most=most)


def item_input(run_id: str, body: Part, name: str, most: int | None) -> Query[Text | None]:
    bound = f"SELECT df._whole(i.id, value) -> 'data' FROM df._bindings WHERE {_OWN} AND name = {{name}}"
    return _of(run_id, body, _text(bound), Text, name=name, most=most)


def result(run_id: str, part: Part, most: int | None, *, is_shown: bool) -> Query[Text | None]:
    """With `is_shown`, this is the execution that `df.nodes` shows. Of an earlier iteration, only steps have results."""
    whole = f"""coalesce(
        (SELECT df._whole_result(i.id, result)::text FROM df.nodes
         WHERE (instance_id, id) = (i.id, df._node_id(p.first)) AND status = 'completed' AND {{is_shown}}::boolean),
        (SELECT (df._whole(i.id, value) -> 'data')::text FROM df._executions WHERE {_OWN} AND status = 'completed'),
        (SELECT (df._whole(i.id, value) -> 'data')::text FROM ({_SPANS} ORDER BY ended_at DESC NULLS LAST LIMIT 1) s
         WHERE p.first = p.last))"""
    return _of(run_id, part, _text(whole), Text, is_shown=is_shown, most=most)


def attempts(run_id: str, part: Part, most: int) -> Query[list[Attempt] | None]:
    found = f"""SELECT attempt, task_id, worker, started_at, ended_at, df._public_error(error) AS error, stamp
        FROM df._attempts WHERE {_OWN} AND attempt > 0 ORDER BY ended_at DESC LIMIT {most}"""
    return _of(run_id, part, f"to_json(ARRAY(SELECT a FROM ({found}) a))", list[Attempt])


def failed_steps(run_id: str, part: Part) -> Query[list[FailedStep] | None]:
    """The steps in a map that have failed, at any depth."""
    found = f"""SELECT e.* FROM {_NODES}, LATERAL (
        SELECT df._node_id(node) AS node_id, item, df._shorten(error ->> 'message', 300) AS error FROM df._executions
        WHERE {_INSIDE} AND error ->> 'node' = df._node_id(node) AND cardinality(item) > cardinality(p.item) OFFSET 0
    ) e ORDER BY item, node_id LIMIT {MAX_LISTED}"""
    return _of(run_id, part, f"to_json(ARRAY(SELECT e FROM ({found}) e))", list[FailedStep])


def children(
    run_id: str, part: Part, since: datetime | None, until: datetime | None
) -> Query[list[Child] | None]:
    """The runs that a part has started in this time, with those that did not complete first.

    A run from before schema version 3 does not say which node started it.
    """
    found = f"""SELECT c.id, s.status, c.parent_item AS item FROM df._runs c JOIN df.instances s ON s.id = c.id
        WHERE c.parent_id = i.id AND starts_with(c.key, 'on_end:') IS NOT TRUE
          AND coalesce(c.parent_node BETWEEN p.first AND p.last AND c.parent_item BETWEEN p.item AND p.item || 2147483647, true)
          AND (cardinality(p.places) = 0
               OR tstzrange({{since}}::timestamptz - interval '0.1 s', {{until}}::timestamptz) @> c.created_at)
        ORDER BY s.status = 'completed', 3, c.created_at DESC LIMIT {MAX_LISTED}"""
    times = {"since": since and since.isoformat(), "until": until and until.isoformat()}
    return _of(run_id, part, f"to_json(ARRAY(SELECT c FROM ({found}) c))", list[Child], **times)


def kept_signals(run_id: str, most: int) -> Query[list[Kept] | None]:
    found = f"""SELECT name AS address, df._shorten((data -> 'data')::text, 200) AS data, among FROM (
        SELECT *, count(*) OVER () AS among FROM df._signals WHERE instance_id = i.id ORDER BY id LIMIT {most}) s"""
    return about(run_id, f"to_json(ARRAY(SELECT s FROM ({found}) s))", list[Kept])


def variables(run_id: str, hidden: str) -> Query[dict[str, str] | None]:
    """The names outside any map, but for those that begin with `hidden`."""
    found = """SELECT DISTINCT ON (name) name, df._shorten((df._whole(i.id, value) -> 'data')::text, 300) AS text
        FROM df._bindings WHERE instance_id = i.id AND cardinality(item) = 0 AND NOT starts_with(name, {hidden})
        ORDER BY name, bound_at DESC NULLS LAST, node"""
    return about(
        run_id, f"(SELECT json_object_agg(name, text) FROM ({found}) v)", dict[str, str], hidden=hidden
    )


def variable(run_id: str, name: str) -> Query[Text | None]:
    return about(run_id, _text("df._value(i.id, {name}) -> 'data'"), Text, name=name, most=None)
