"""The client's queries about limits."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import astuple

from pgdurable_celery.graph import placeholders
from pgdurable_celery.graph.flow import Limit, RateLike
from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.clients.queries import Query


class LimitReport(Struct, frozen=True):
    """One limit, for one key."""

    name: str
    key: str | None
    concurrency: int | None
    rate: str | None
    #: By `set_limit`, which wins over the code.
    is_set: bool
    in_use: int
    waiting: int
    #: The first ten of the runs that have its permits.
    holders: list[str]


class Numbers(Struct, frozen=True):
    concurrency: int | None = None
    rate_count: int | None = None
    rate_period: float | None = None

    def over(self, under: Numbers) -> Numbers:
        pairs = zip(astuple(self), astuple(under), strict=True)
        return Numbers(*(below if above is None else above for above, below in pairs))

    def __str__(self) -> str:
        seconds = self.rate_period or 0
        period = {1.0: "s", 60.0: "m", 3600.0: "h"}.get(seconds, f"{seconds:g}s")
        parts = {
            f"{self.concurrency} at once": self.concurrency,
            f"{self.rate_count}/{period}": self.rate_count,
        }
        return ", ".join(text for text, number in parts.items() if number is not None)


class Listed(Struct, frozen=True):
    """One key of a limit or, without one, the whole limit. Its numbers are those of the code and of each override."""

    name: str
    key: str | None
    in_use: int
    waiting: int
    holders: list[str]
    in_code: Numbers
    for_all: Numbers
    for_key: Numbers

    @property
    def own(self) -> Numbers:
        return self.for_all if self.key is None else self.for_key

    @property
    def without_own(self) -> Numbers:
        return self.in_code if self.key is None else self.for_all.over(self.in_code)


class Listing(Struct):
    count: int
    limits: list[Listed]


def search(
    text: str, limit: int, start: tuple[str, str | None] | None, *, only_waiting: bool = False
) -> Query[Listing]:
    """The rows from `start` on that have this text in their name or key, in an order that no change of use upsets."""
    sql = """WITH own AS (SELECT * FROM df._buckets b WHERE submitted_by = df._current_role() AND b.namespace = {namespace}),
    settings AS (
        SELECT name, substr(nullif(key, ''), 2) AS key, concurrency, rate_count, rate_period FROM df._limit_settings s
        WHERE submitted_by = df._current_role() AND s.namespace = {namespace}
    ), found AS (
        SELECT name, key, ARRAY[name, coalesce('=' || key, '')] AS place FROM (
            SELECT name, key, has_waiters FROM own UNION ALL SELECT name, NULL, has_waiters FROM own
            UNION ALL SELECT name, key, false FROM settings) known
        WHERE strpos(df._folded(concat(name, ' ', key)), df._folded({text})) > 0 AND (has_waiters OR NOT {waiting}::boolean)
        GROUP BY 1, 2
    ), page AS (
        SELECT * FROM found WHERE {name} IS NULL OR place >= ARRAY[{name}, coalesce('=' || {key}, '')]
        ORDER BY place LIMIT {limit}::integer
    ), used AS (
        SELECT o.name, o.key, o.in_use, u.waiting, u.holders
        FROM (SELECT array_agg(id), array_agg(handle) FROM own WHERE name IN (SELECT name FROM page)) a(ids, handles),
            df._bucket_users(ids, handles) u JOIN own o USING (id)
    )
    SELECT json_build_object('count', (SELECT count(*) FROM found), 'limits', ARRAY(SELECT l FROM (
        SELECT name, key, u.*,
            coalesce((SELECT holders FROM used WHERE name = p.name AND key IS NOT DISTINCT FROM p.key),
                     ARRAY[]::text[]) AS holders,
            coalesce((SELECT json_build_object('concurrency', concurrency, 'rate_count', rate_count, 'rate_period', rate_period)
                      FROM own WHERE name = p.name ORDER BY key IS DISTINCT FROM p.key LIMIT 1), json_build_object()) AS in_code,
            coalesce((SELECT to_json(s) FROM settings s WHERE name = p.name AND key IS NULL), json_build_object()) AS for_all,
            coalesce((SELECT to_json(s) FROM settings s WHERE name = p.name AND key = p.key), json_build_object()) AS for_key
        FROM page p, LATERAL (
            SELECT coalesce(sum(in_use), 0) AS in_use, coalesce(sum(waiting), 0) AS waiting FROM used
            WHERE name = p.name AND (p.key IS NULL OR key = p.key)) u ORDER BY place) l))"""
    name, key = start or (None, None)
    return Query(sql, Listing, float, text=text, limit=limit, name=name, key=key, waiting=only_waiting)


def set_(limit: Limit | str, concurrency: int | None, rate: RateLike | None, key: object) -> Query[str]:
    rule = Limit(_name(limit), concurrency, rate).rule
    text = None if rule.rate_count is None else f"{rule.rate_count}/{rule.rate_period:f}s"
    sql = "SELECT df._set_limit({namespace}, {name}, {concurrency}::integer, {rate}, {key})"
    return Query(sql, str, name=rule.name, concurrency=concurrency, rate=text, key=_key(key))


def reset(limit: Limit | str, key: object) -> Query[bool]:
    sql = "SELECT df._reset_limit({namespace}, {name}, {key})"
    return Query(sql, bool, name=_name(limit), key=_key(key))


def report(limit: Limit | str | None) -> Query[list[LimitReport]]:
    sql = "SELECT to_json(ARRAY(SELECT l FROM df._limits({namespace}) l WHERE name = coalesce({name}, name)))"
    return Query(sql, list[LimitReport], name=limit and _name(limit))


def deadlocks() -> Query[list[str]]:
    """The limits that are in a deadlock. A run that has not begun holds nothing, so it cannot be part of one."""
    sql = """SELECT to_json(ARRAY(
        SELECT df._describe_bucket(id) FROM (
            SELECT DISTINCT blocked_on FROM df._due d
            WHERE blocked_on IS NOT NULL AND line <> 'new' AND d.namespace = {namespace} LIMIT 200
        ) b(id) WHERE df._is_deadlocked(id) LIMIT 10))"""
    return Query(sql, list[str])


def _name(limit: Limit | str) -> str:
    return limit.name if isinstance(limit, Limit) else limit


def _key(given: object) -> str | None:
    return None if given is None else placeholders.as_text(Value.from_python(given, "the key").data)
