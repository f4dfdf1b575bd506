"""Starting, signalling and cancelling inside a framework's transaction."""

import asyncio
import contextlib

import psycopg
import psycopg2
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from pgdurable_celery import Durable, DurableError, RunNotFound, wait_for_signal
from tests.support.engines import engine_for

TRICKY = {"text": "100% of :name's {braces} $1 é"}


CONNECTIONS = {
    "psycopg": lambda site: psycopg.connect(site.url, row_factory=dict_row),
    "psycopg2": lambda site: psycopg2.connect(site.url),
    "connection": lambda site: engine_for(site, "psycopg").connect(),
    "session": lambda site: Session(engine_for(site, "psycopg")),
    "session-psycopg2": lambda site: Session(engine_for(site, "psycopg2")),
}


@pytest.fixture(params=CONNECTIONS)
def connection(request, site):
    with contextlib.closing(CONNECTIONS[request.param](site)) as opened:
        yield opened


def execute(connection, statement):
    if hasattr(connection, "cursor"):
        connection.cursor().execute(statement)
    else:
        connection.execute(sqlalchemy.text(statement))


def inputs(site):
    return [given for (given,) in site.rows("SELECT input FROM df.runs ORDER BY created_at")]


def test_a_start_works_where_constraints_are_immediate(site):
    with site.connect() as connection:
        connection.execute("SET CONSTRAINTS ALL IMMEDIATE")
        site.durable.start(wait_for_signal("go") >> "SELECT 1", "kept", connection=connection)
    assert inputs(site) == ["kept"]


def test_only_what_commits_exists(site, connection):
    site.durable.start("SELECT 1", "rolled back", connection=connection)
    connection.rollback()
    kept = site.durable.start("SELECT 1", TRICKY, key="k", connection=connection)
    execute(connection, "SAVEPOINT s")
    site.durable.start("SELECT 1", "rolled back to a savepoint", connection=connection)
    assert kept.cancel(connection=connection)
    execute(connection, "ROLLBACK TO s")
    with pytest.raises(RunNotFound):
        site.durable.get("ffffffff", connection=connection)
    assert (site.durable.get(key="k", connection=connection), inputs(site)) == (kept, [])
    connection.commit()
    assert (inputs(site), kept.status()) == ([TRICKY], "pending")


def test_a_default_connection_is_used_and_waiting_in_it_says_why_not(site, connection):
    run = Durable(connection=lambda: connection).start(wait_for_signal("go"))
    assert run.signal("go")
    with pytest.raises(DurableError, match="commit before waiting"):
        run.result()
    connection.rollback()
    assert inputs(site) == []


@pytest.mark.parametrize("kind", ["psycopg", "session-psycopg", "session-asyncpg"])
def test_asyncio(site, kind):
    async def scenario():
        if kind == "psycopg":
            connection = await psycopg.AsyncConnection.connect(site.url)
        else:
            connection = AsyncSession(engine_for(site, kind.removeprefix("session-"), create_async_engine))
        await Durable(connection=lambda: connection).aio.start("SELECT 1", "rolled back")
        await connection.rollback()
        run = await site.durable.aio.start("SELECT 1", TRICKY, key="k", connection=connection)
        assert await run.signal("go", connection=connection)
        await connection.commit()
        await connection.close()
        assert await (await site.durable.aio.get(key="k")).cancel()
        return await run.wait(), await run.explain()

    status, drawn = asyncio.run(scenario())
    assert (status, inputs(site)) == ("cancelled", [TRICKY])
    assert "SELECT 1 ⊘" in drawn


def test_thousands_start_in_one_statement(site):
    first = site.durable.start("SELECT 1", key="7")
    runs = site.durable.start_many("SELECT 1", range(3000), keys=range(3000))
    assert (len(set(runs)), runs[7], [run.created for run in runs].count(False)) == (3000, first, 1)
    assert site.value("SELECT count(DISTINCT created_at) FROM df.instances") == 2
    assert site.value("SELECT input FROM df.runs WHERE id = %s", runs[2999].id) == 2999


def test_an_awaited_call_joins_the_scoped_session_of_its_caller(site):
    session = scoped_session(sessionmaker(engine_for(site, "psycopg")))
    run = asyncio.run(Durable(connection=session).aio.start("SELECT 1"))
    session.commit()
    session.remove()
    assert site.durable.get(run.id).status() == "pending"
