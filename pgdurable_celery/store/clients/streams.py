"""The client's queries about streams and asks."""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from typing import Literal

from msgspec import Struct

from pgdurable_celery.graph.values import Value
from pgdurable_celery.store.clients.queries import Query, about

Reason = Literal["retried", "failed", "stopped"]


class Wanted(Struct, frozen=True):
    run: str
    name: str
    after: int = 0


class StoredEvent(Struct, frozen=True):
    offset: int
    value: Value
    attempt: int
    superseded: Reason | None
    node: int
    item: tuple[int, ...]
    emitted_at: datetime


class Page(Struct, frozen=True):
    #: Its run will write no more, unless it is resumed.
    has_ended: bool
    last: int
    events: list[StoredEvent]

    def is_news_after(self, offset: int) -> bool:
        return self.has_ended or self.last != offset


class News(Struct, frozen=True):
    seen: str
    runs: list[str]


def read(wanted: Collection[Wanted]) -> Query[list[Page | None]]:
    return Query("SELECT df._read_streams({wanted}::json)", list[Page | None], wanted=list(wanted))


def news(seen: str | None, runs: Collection[str]) -> Query[News]:
    return Query(
        "SELECT df._stream_news({seen}::pg_snapshot, {runs}::json)", News, seen=seen, runs=list(runs)
    )


def lengths(run_id: str, limit: int) -> Query[list[tuple[str, int]] | None]:
    """The name and the last offset of the streams that were written to most recently."""
    sql = """to_json(ARRAY(SELECT json_build_array(name, last) FROM df._streams
        WHERE instance_id = i.id AND NOT starts_with(name, df._answer_stream(''))
        ORDER BY written_by DESC LIMIT {limit}::integer))"""
    return about(run_id, sql, list[tuple[str, int]], limit=limit).or_empty()


def ask(run_id: str, name: str, data: Value, match: str | None, key: str | None) -> Query[str | None]:
    sql = "df._ask(i.id, r.handle, df._address({name}, {match}), {data}::json, {key})"
    return about(run_id, sql, str, name=name, data=data, match=match, key=key)
