"""From a statement's rows, as PostgreSQL prints them, to the stored result."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from psycopg import postgres
from psycopg.adapt import Transformer
from psycopg.pq import Format

from pgdurable_celery.graph import codec
from pgdurable_celery.graph.encoding import Shape
from pgdurable_celery.graph.values import Value, read_json

_VOID = 2278
_TIMESTAMP = re.compile(r"(\d{4}-\d\d-\d\d) ([\d:.]+)(?:([+-]\d\d)(:\d\d(?::\d\d)?)?)?")


class Fetched(NamedTuple):
    columns: Sequence[tuple[str, int]]  # names and type oids
    rows: Sequence[Sequence[bytes | None]]
    affected: int | None  # of a statement that returns no rows


def to_value(fetched: Fetched, first_value: Callable[[str], Any]) -> Value:
    """`first_value` runs a query, on the connection that the rows came from."""
    types = _type_names({oid for _, oid in fetched.columns}, first_value)
    columns = [(name, _reader(types[oid])) for name, oid in fetched.columns]
    # Of two columns with one name the last wins, but the first keeps its place.
    rows = [
        {
            name: None if cell is None else read(cell.decode())
            for (name, read), cell in zip(columns, row, strict=True)
        }
        for row in fetched.rows
    ]
    data: dict[str, Any] = {"rows": rows, "row_count": len(rows)}
    if fetched.affected is not None:
        data["rows_affected"] = fetched.affected
    return Value(data, Shape(rows=tuple({name: types[oid] for name, oid in fetched.columns}.items())))


def _type_names(oids: set[int], first_value: Callable[[str], Any]) -> dict[int, str]:
    names = {_VOID: "void"}
    for oid in oids:
        if known := postgres.types.get(oid):
            names[oid] = known.regtype + ("" if oid == known.oid else "[]")
    if others := oids - names.keys():
        # Qualified, since the name may be used in a cast under another search_path.
        found = first_value(f"""
            SELECT json_object_agg(t.oid, format(
                '%s.%I%s', e.typnamespace::regnamespace, e.typname, CASE WHEN e.oid <> t.oid THEN '[]' END))::text
            FROM pg_catalog.pg_type t
            JOIN pg_catalog.pg_type e ON e.oid = CASE WHEN t.typinput = 'array_in'::regproc THEN t.typelem ELSE t.oid END
            WHERE t.oid IN ({", ".join(map(str, others))})""")
        names |= codec.load_as(dict[int, str], found or "{}")
    return {oid: names.get(oid, "text") for oid in oids}


def _float(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _timestamp(text: str) -> str:
    found = _TIMESTAMP.fullmatch(text)
    return f"{found[1]}T{found[2]}{found[3] + (found[4] or ':00') if found[3] else ''}" if found else text


_READERS: dict[str, Callable[[str], object]] = {
    "boolean": lambda text: text == "t",
    "smallint": int,
    "integer": int,
    "bigint": int,
    "oid": int,
    "real": _float,
    "double precision": _float,
    "json": read_json,
    "jsonb": read_json,
    "timestamp with time zone": _timestamp,
    "timestamp without time zone": _timestamp,
    "void": lambda _: None,
}


def _reader(type_name: str) -> Callable[[str], object]:
    """Any type without a reader of its own is kept as its text, which casts back to it."""
    if type_name.endswith("[]") and type_name != "box[]":  # Boxes alone are not split at commas.
        split = Transformer().get_loader(postgres.types["text"].array_oid, Format.TEXT).load
        read = functools.partial(_read_members, _reader(type_name[:-2]))
        return lambda text: read(split(text.encode()))
    return _READERS.get(type_name, str)


def _read_members(read: Callable[[str], object], member: Any) -> object:
    if isinstance(member, list):
        return [_read_members(read, each) for each in member]
    return None if member is None else read(member)
