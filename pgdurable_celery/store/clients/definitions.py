"""What the pages read of one workflow."""

from __future__ import annotations

from typing import Any

from msgspec import Struct

from pgdurable_celery.store.clients.queries import Query


class Times(Struct, frozen=True):
    """In seconds, over a workflow's last thousand completed runs."""

    median: float | None
    slowest_twentieth: float | None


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
