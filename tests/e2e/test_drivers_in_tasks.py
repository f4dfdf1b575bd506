"""A task's database error keeps its SQLSTATE, whichever driver raised it."""

from pgdurable_celery import task

DIVIDING = """
import asyncio, sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine
from tests.support.engines import engine_for
from tests.support.site import Site

@app.task(name="divide")
def divide(driver, is_bare):
    async def query():
        site = Site(os.environ["PGDURABLE_DATABASE_URL"])
        async with engine_for(site, driver, create_async_engine).connect() as connection:
            if is_bare:
                await (await connection.get_raw_connection()).driver_connection.execute("SELECT 1 / 0")
            else:
                await connection.execute(sqlalchemy.text("SELECT 1 / 0"))

    asyncio.run(query())
"""


def test_a_sqlstate_is_stored_and_can_stop_retries(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=DIVIDING, concurrency=1)
    for driver in ("asyncpg", "psycopg"):
        for is_bare in (True, False):
            _, error = fleet.failure(task("divide", driver, is_bare).retry(3, never=["22012"]))
            assert (error.sqlstate, error.attempts) == ("22012", 1)
