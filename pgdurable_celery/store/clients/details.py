"""What the pages read of one node, and of one workflow."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from pgdurable_celery.store.clients.queries import Query, Status, about

MAX_LISTED = 200


class ItemState(Struct, frozen=True):
    """One execution of a node that is in a map."""

    item: tuple[int, ...]
    status: str
    #: The start of the item itself.
    input: str | None
    error: str | None


class Outcome(Struct, frozen=True):
    status: str
    #: As JSON, with every digit.
    result: str | None
    error: str | None
    stamp: str | None


class ChildState(Struct, frozen=True):
    id: str
    status: Status
    item: tuple[int, ...] | None


class Times(Struct, frozen=True):
    """In seconds, over a workflow's last thousand completed runs."""

    median: float | None
    slowest_twentieth: float | None


def items(run_id: str, node: int, body: int, item: tuple[int, ...] | None) -> Query[list[ItemState] | None]:
    """That item of a node, or else those that have failed. `body` is that of the nearest map."""
    sql = f"""to_json(ARRAY(SELECT e FROM (
        SELECT item, status, left(error ->> 'message', 300) AS error, (
            SELECT left((value -> 'data')::text, 300) FROM df._bindings b
            WHERE (b.instance_id, b.node, b.item) = (i.id, {{body}}::integer, e.item)
            ORDER BY bound_at NULLS FIRST LIMIT 1) AS input
        FROM df._executions e WHERE instance_id = i.id AND node = {{node}}::integer
          AND CASE WHEN {{item}} IS NULL THEN error IS NOT NULL ELSE item = {{item}}::integer[] END
        ORDER BY item LIMIT {MAX_LISTED}) e))"""
    return about(run_id, sql, list[ItemState], node=node, body=body, item=_array(item))


def shown_item(run_id: str, node: int) -> Query[list[int] | None]:
    """The item that `df.nodes` shows for a node in a map."""
    sql = "(SELECT item FROM df._executions WHERE instance_id = i.id AND node = {node}::integer ORDER BY item DESC LIMIT 1)"
    return about(run_id, sql, list[int], node=node)


def outcome(run_id: str, node: int, item: tuple[int, ...]) -> Query[Outcome | None]:
    of_item = """(SELECT json_build_object(
        'status', status, 'result', (df._whole(i.id, value) -> 'data')::text, 'error', error ->> 'message', 'stamp', stamp)
        FROM df._executions WHERE (instance_id, node, item) = (i.id, {node}::integer, {item}::integer[]))"""
    of_node = """(SELECT json_build_object(
        'status', status, 'result', df._whole_result(instance_id, result)::text, 'error', error,
        'stamp', to_jsonb(n) #>> '{{status_details,execution_id}}')
        FROM df.nodes n WHERE (instance_id, id) = (i.id, df._node_id({node}::integer)))"""
    return about(run_id, of_item if item else of_node, Outcome, node=node, item=_array(item))


def statement(run_id: str, node_id: str) -> Query[str | None]:
    sql = "(SELECT query FROM df.nodes WHERE (instance_id, id) = (i.id, {node}))"
    return about(run_id, sql, str, node=node_id)


def attempts(run_id: str, node_id: str, item: tuple[int, ...], row: Any) -> Query[list[Any] | None]:
    found = "SELECT a FROM df.node_attempts(i.id, {node}) a WHERE item = {item}::integer[] ORDER BY ended_at DESC LIMIT 20"
    return about(run_id, f"to_json(ARRAY({found}))", list[row], node=node_id, item=_array(item))


def children(run_id: str, node: int) -> Query[list[ChildState] | None]:
    """A node's child runs, with those that did not complete first.

    A run from before schema version 3 does not say which node started it.
    """
    found = f"""to_json(ARRAY(SELECT c FROM (
        SELECT c.id, s.status, c.parent_item AS item FROM df._runs c JOIN df.instances s ON s.id = c.id
        WHERE c.parent_id = i.id AND starts_with(c.key, 'on_end:') IS NOT TRUE
          AND coalesce(c.parent_node = {{node}}::integer, true)
        ORDER BY s.status = 'completed', 3, c.created_at DESC
        LIMIT {MAX_LISTED}) c))"""
    return about(run_id, found, list[ChildState], node=node)


def times(workflow: str) -> Query[Times]:
    sql = """SELECT json_build_object(
        'median', percentile_cont(0.5) WITHIN GROUP (ORDER BY took),
        'slowest_twentieth', percentile_cont(0.95) WITHIN GROUP (ORDER BY took))
    FROM (SELECT extract(epoch FROM ended_at - created_at)::float8 AS took FROM df._runs r
          WHERE workflow = {workflow} AND r.namespace = {namespace} AND ended_at IS NOT NULL AND error IS NULL
          ORDER BY created_at DESC LIMIT 1000) recent"""
    return Query(sql, Times, float, workflow=workflow)


def graph(workflow: str, row: Any) -> Query[list[Any]]:
    """The nodes of its current definition or, if no worker has published one, of its newest run."""
    columns = "id AS node_id, node_type, query, result_name, left_node, right_node"
    newest = f"""SELECT {columns} FROM df.nodes WHERE instance_id = (
        SELECT id FROM df._runs r WHERE workflow = {{workflow}} AND r.namespace = {{namespace}}
        ORDER BY created_at DESC LIMIT 1)"""
    current = f"SELECT {columns} FROM df._flatten((SELECT graph FROM df._workflows WHERE digest = published))"
    sql = f"""SELECT CASE WHEN published IS NULL THEN to_json(ARRAY(SELECT n FROM ({newest}) n))
                ELSE to_json(ARRAY(SELECT n FROM ({current}) n)) END
        FROM df._current_digest({{namespace}}, {{workflow}}) published"""
    return Query(sql, list[row], workflow=workflow)


def _array(item: tuple[int, ...] | None) -> str | None:
    return None if item is None else "{" + ",".join(map(str, item)) + "}"
