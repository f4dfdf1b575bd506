"""The client's queries about limits."""

from __future__ import annotations

from msgspec import Struct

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
