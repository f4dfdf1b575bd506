"""What PostgreSQL raises is the same error of ours, whichever driver the caller's connection has."""

import asyncio
import contextlib

import psycopg
import psycopg2
import pytest
from django.conf import settings
from django.db.utils import ConnectionHandler
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from pgdurable_celery import BadValue, ConfigurationError, DurableError, GraphError, SchemaError
from tests.support.engines import engine_for

# Django's connection is used here with no project around it.
pytestmark = pytest.mark.filterwarnings("ignore:Accessing the database during app initialization")


def django_connection(site):
    if not settings.configured:
        settings.configure()
    options = dict(site.parameters)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    return ConnectionHandler({"default": database})["default"]


SYNC = {
    "psycopg": lambda site: psycopg.connect(site.url),
    "psycopg2": lambda site: psycopg2.connect(site.url),
    "django": django_connection,
    "session-psycopg2": lambda site: Session(engine_for(site, "psycopg2")),
}
ASYNC = {
    "session-psycopg": lambda site: AsyncSession(engine_for(site, "psycopg", create_async_engine)),
    "session-asyncpg": lambda site: AsyncSession(engine_for(site, "asyncpg", create_async_engine)),
    "connection-asyncpg": lambda site: engine_for(site, "asyncpg", create_async_engine).connect(),
}
REFUSING = """
CREATE OR REPLACE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
AS $$ BEGIN RAISE 'the cause' USING HINT = 'The cure.', ERRCODE = '{}'; END $$;
CREATE OR REPLACE TRIGGER refuse BEFORE INSERT ON df.instances EXECUTE FUNCTION refuse();
"""


@pytest.fixture(params=[*SYNC, *ASYNC])
def start(request):
    async def start_async(site):
        async with ASYNC[request.param](site) as connection:
            await site.durable.aio.start("SELECT 1", connection=connection)

    def start_sync(site):
        with contextlib.closing(SYNC[request.param](site)) as connection:
            site.durable.start("SELECT 1", connection=connection)

    return start_sync if request.param in SYNC else lambda site: asyncio.run(start_async(site))


def test_a_missing_schema(start, empty_site):
    with pytest.raises(SchemaError, match="run `pgdurable migrate`"):
        start(empty_site)


def test_each_state_has_one_error_and_message(start, site):
    for state, kind, message in [
        ("DF001", GraphError, "the cause. The cure."),
        ("P0001", DurableError, "the cause. The cure."),
        ("22023", ConfigurationError, "the cause. The cure."),
        ("22P02", BadValue, "the cause. The cure."),
        ("42501", DurableError, "the cause: have the schema's owner run df.grant_usage() for this role"),
    ]:
        site.rows(REFUSING.format(state))
        with pytest.raises(DurableError) as raised:
            start(site)
        assert (raised.type, str(raised.value)) == (kind, message)


def test_the_callers_retry_loop_still_sees_the_drivers_own_error(start, site):
    site.rows(REFUSING.format("40001"))
    with pytest.raises(Exception, match="the cause") as raised:
        start(site)
    assert not isinstance(raised.value, DurableError)
