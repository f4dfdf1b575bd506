"""Sending a user's statement, and reading its rows."""

from __future__ import annotations

from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from pgdurable_celery.activities.rows import Fetched
from pgdurable_celery.errors import BadValue, NonRetryable
from pgdurable_celery.store.database.connections import Session, Statements


def fetch(
    session: Session,
    sql: str,
    max_bytes: int,
    before: Statements = (),
    after: Statements = (),
    always: Statements = (),
) -> tuple[Fetched, list[PGresult]]:
    """The statement's rows, and the results of `after`. An error of ours leaves the session unusable."""
    cells: list[list[bytes | None]] = []

    def read(pgconn: PGconn) -> PQGen[list[PGresult]]:
        """Row by row, so that a huge result is refused before it is in memory."""
        pgconn.set_single_row_mode()
        size = row_overhead = 0
        while (result := (yield from generators.fetch(pgconn))) and result.status == ExecStatus.SINGLE_TUPLE:
            row = [result.get_value(0, column) for column in range(result.nfields)]
            row_overhead = row_overhead or 3 + sum(
                len(result.fname(column) or b"") + 4 for column in range(result.nfields)
            )
            size += row_overhead + sum(len(cell or b"") for cell in row)
            if size > max_bytes:
                raise BadValue(
                    f"the result is over max_result_bytes ({max_bytes}); keep the rows in a table, or use LIMIT"
                )
            cells.append(row)
        if result and result.status in {ExecStatus.COPY_IN, ExecStatus.COPY_OUT}:
            raise NonRetryable("COPY from STDIN or to STDOUT cannot be a node; use INSERT or SELECT")
        return [result, *(yield from generators.fetch_many(pgconn))] if result else []

    own, *later = session.pipeline(before, sql, [], after, read, always)
    columns = [((own.fname(column) or b"").decode(), own.ftype(column)) for column in range(own.nfields)]
    affected = own.command_tuples if own.status == ExecStatus.COMMAND_OK else None
    return Fetched(columns, cells, affected), later
