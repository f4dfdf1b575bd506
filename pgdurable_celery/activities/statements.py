"""Sending a user's statement, with the engine's own before and after it, in one round trip."""

from __future__ import annotations

from collections.abc import Sequence

from psycopg import generators
from psycopg.abc import PQGen
from psycopg.pq import ExecStatus
from psycopg.pq.abc import PGconn, PGresult

from pgdurable_celery.activities.rows import Fetched
from pgdurable_celery.errors import BadValue, NonRetryable
from pgdurable_celery.store.connections import Session, raise_for_error


def fetch(
    session: Session, sql: str, max_bytes: int, before: Sequence[str] = (), after: Sequence[str] = ()
) -> tuple[Fetched, list[PGresult]]:
    """The statement's rows, and the results of `after`. An error of ours leaves the session unusable."""
    pgconn = session.pgconn
    pgconn.enter_pipeline_mode()
    for statement in (*before, sql, *after):
        pgconn.send_query_params(statement.encode(), None)  # This protocol refuses a second statement.
    pgconn.pipeline_sync()
    cells, results = session.connection.wait(_exchange(pgconn, len(before), len(after), max_bytes))
    pgconn.exit_pipeline_mode()
    raise_for_error(results)
    own = results[len(before)]
    columns = [((own.fname(column) or b"").decode(), own.ftype(column)) for column in range(own.nfields)]
    affected = own.command_tuples if own.status == ExecStatus.COMMAND_OK else None
    return Fetched(columns, cells, affected), results[len(before) + 1 : -1]


def _exchange(
    pgconn: PGconn, before: int, after: int, max_bytes: int
) -> PQGen[tuple[list[list[bytes | None]], list[PGresult]]]:
    """Rows are read one by one, so that a huge result is refused before it is in memory."""
    yield from generators.send(pgconn)
    results: list[PGresult] = []
    for _ in range(before):
        results += yield from generators.fetch_many(pgconn)
    if not results or results[-1].status == ExecStatus.COMMAND_OK:
        pgconn.set_single_row_mode()
    cells: list[list[bytes | None]] = []
    size = row_overhead = 0
    while result := (yield from generators.fetch(pgconn)):
        if result.status == ExecStatus.SINGLE_TUPLE:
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
        elif result.status in {ExecStatus.COPY_IN, ExecStatus.COPY_OUT}:
            raise NonRetryable("COPY from STDIN or to STDOUT cannot be a node; use INSERT or SELECT")
        else:
            results.append(result)
    for _ in range(after + 1):  # The last is the end of the pipeline.
        results += yield from generators.fetch_many(pgconn)
    return cells, results
