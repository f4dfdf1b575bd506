"""Runs as a dialog sees them, before it offers an action and again before it acts."""

from __future__ import annotations

from msgspec import Struct

from pgdurable_celery.store.clients.filters import Conditions
from pgdurable_celery.store.clients.queries import LIVE, Query, Status

_SEEN = """r.id, i.status, r.is_paused AS paused, extract(epoch FROM r.ended_at)::text AS ending, r.workflow, r.parent_id,
    r.is_detached, r.progress ->> 'undo_begun' IS NOT NULL AS has_undone, r.cancel_reason IS NOT NULL AS is_cancelled"""
_RUN = """LATERAL (SELECT * FROM df._runs WHERE id = f.id OFFSET 0) r,
    LATERAL (SELECT * FROM df.instances WHERE id = f.id OFFSET 0) i"""


class Awaited(Struct, frozen=True, array_like=True):
    name: str
    match: str | None
    #: It differs for each time that a node waits.
    mark: str


class Seen(Struct, frozen=True):
    id: str
    status: Status
    paused: bool = False
    #: It differs for each time that the run ends.
    ending: str | None = None
    workflow: str | None = None
    parent_id: str | None = None
    is_detached: bool = False
    has_undone: bool = False
    is_cancelled: bool = False
    signals: tuple[Awaited, ...] = ()

    @property
    def is_live(self) -> bool:
        return self.status in LIVE


def matching(only: Conditions, most: int, *, with_signals: bool = False) -> Query[list[Seen]]:
    signals = """ARRAY(SELECT json_build_array(detail, match, left(md5(concat(node_id, item, extract(epoch FROM since))), 12))
        FROM df.waits(f.id) WHERE {signals}::boolean AND waits_for = 'signal') AS signals"""
    sql = f"""SELECT to_json(ARRAY(SELECT s FROM (SELECT {_SEEN}, {signals}
        FROM df._find({{only}}::jsonb, {{namespace}}, {{most}}::integer, NULL) f, {_RUN} ORDER BY r.created_at) s))"""
    return Query(sql, list[Seen], only=only, most=most, signals=with_signals)


def descendants(ids: list[str], most: int) -> Query[list[Seen]]:
    sql = f"""WITH RECURSIVE family(id) AS (
        SELECT id FROM df._runs WHERE parent_id = ANY (ARRAY(SELECT json_array_elements_text({{ids}}::json)))
        UNION SELECT c.id FROM family f, LATERAL (SELECT id FROM df._runs WHERE parent_id = f.id OFFSET 0) c
    ) SELECT to_json(ARRAY(SELECT s FROM (SELECT {_SEEN} FROM (TABLE family LIMIT {{most}}::integer) f, {_RUN}) s))"""
    return Query(sql, list[Seen], ids=ids, most=most)


def lock(ids: list[str]) -> Query[int]:
    """Hold off their advances until the commit. The oldest go first, as a parent must before its children."""
    sql = """SELECT count(*) FROM (SELECT FROM df.instances
        WHERE id = ANY (ARRAY(SELECT json_array_elements_text({ids}::json))) ORDER BY created_at, id FOR UPDATE) locked"""
    return Query(sql, int, ids=ids)
