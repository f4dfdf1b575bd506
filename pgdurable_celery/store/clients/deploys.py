"""What live runs and schedules need of the code that is deployed."""

from __future__ import annotations

from msgspec import Struct

from pgdurable_celery.store.clients.queries import Query


class Need(Struct, frozen=True):
    #: `task` or `workflow`.
    kind: str
    name: str
    #: How many runs or schedules need it, and one of those.
    count: int
    example: str

    def __str__(self) -> str:
        return f"the {self.kind} {self.name} (needed by {self.count:,}, such as {self.example})"


class Deployed(Struct, frozen=True):
    """What the live workers have."""

    tasks: list[str]
    #: By name, each workflow's current graph.
    workflows: dict[str, str]
    scheduled: list[str]


def deployed() -> Query[Deployed]:
    sql = """WITH live AS (SELECT * FROM df._workers WHERE namespace = {namespace} AND expires_at > now()),
    named AS (SELECT DISTINCT jsonb_object_keys(workflows) AS name FROM live)
    SELECT json_build_object(
        'tasks', ARRAY(SELECT DISTINCT unnest(tasks) FROM live),
        'workflows', (SELECT coalesce(json_object_agg(name, graph::text), json_build_object())
                      FROM named, df._workflow({namespace}, name)),
        'scheduled', ARRAY(SELECT DISTINCT key FROM live, jsonb_each_text(workflows), df._workflows w
                           WHERE digest = value AND w.settings -> 'is_scheduled' = 'true'))"""
    return Query(sql, Deployed)


def unmet(tasks: list[str], workflows: list[str]) -> Query[list[Need]]:
    sql = "SELECT to_json(ARRAY(SELECT n FROM df._unmet({namespace}, {tasks}::jsonb, {workflows}::jsonb) n))"
    return Query(sql, list[Need], tasks=tasks, workflows=workflows)


def outdated(graphs: dict[str, str]) -> Query[dict[str, int]]:
    """By workflow, how many live runs are on another graph than these."""
    sql = "SELECT df._outdated({namespace}, {graphs}::jsonb)"
    return Query(sql, dict[str, int], graphs=graphs)
