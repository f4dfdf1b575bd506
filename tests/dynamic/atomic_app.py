"""An app whose tasks write through the connection that its Durable has. `TEST_SETUP` names the driver."""

import json
import os
import signal

import psycopg
import psycopg2
import sqlalchemy
from asgiref.sync import sync_to_async
from sqlalchemy.orm import scoped_session, sessionmaker

from pgdurable_celery import Durable, current_step
from tests.support import hearing  # noqa: F401
from tests.support.engines import engine_for
from tests.support.site import Site
from tests.support.tasks import app, wait_at, write_mark

DRIVER, _, URL = os.environ["TEST_SETUP"].partition(" ")
site = Site(URL or os.environ["PGDURABLE_DATABASE_URL"])
app.conf.update(json.loads(os.environ["TEST_CELERY"]))
opened = {}

if DRIVER == "django":
    import django
    from django.conf import settings
    from django.db import connection

    options = dict(site.parameters)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname"), "OPTIONS": options}
    settings.configure(DATABASES={"default": database})
    django.setup()
elif DRIVER == "sqlalchemy":
    connection = scoped_session(sessionmaker(engine_for(site, "psycopg")))
else:

    def connection():
        if not opened or opened[0].closed:
            opened[0] = (
                psycopg2.connect(site.url)
                if DRIVER == "psycopg2"
                else psycopg.connect(site.url, autocommit=True)
            )
        return opened[0]


durable = Durable(app, connection=connection)


def execute(statement):
    if DRIVER == "sqlalchemy":
        connection.execute(sqlalchemy.text(statement))
    else:
        (connection if DRIVER == "django" else connection()).cursor().execute(statement)


@app.task(name="upsert_async", autoretry_for=[ValueError])
async def upsert_async(tag):
    insert = f"INSERT INTO marks (tag, note) VALUES ('{tag}', 'written')"
    await sync_to_async(execute)(insert) if DRIVER == "django" else execute(insert)


@app.task(name="upsert")
def upsert(tag, then=None):
    execute(f"INSERT INTO marks (tag, note) VALUES ('{tag}', 'written')")
    is_first = write_mark(f"{tag} tries") == 1
    if DRIVER == "django":
        connection.on_commit(lambda: write_mark(f"{tag} hook"))
    if then == "raise" and is_first:
        raise ValueError("not yet")
    if then == "die" and is_first:
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "cut off" and is_first:
        execute("SELECT pg_terminate_backend(pg_backend_pid())")
    if then == "read only":
        execute("SET TRANSACTION READ ONLY")
        execute("DELETE FROM marks")
    if then == "wait":
        wait_at(tag)
    if then == "commit":
        (connection if DRIVER in {"django", "sqlalchemy"} else connection()).commit()
    if then in {"COMMIT", "ROLLBACK"}:
        execute(then)
    if then == "bad hook":
        connection.on_commit(lambda: 1 / 0)
    if then == "start":
        durable.start(f"INSERT INTO marks (tag) VALUES ('{tag} started')")
    return tag


@app.task(name="execute")
def execute_task(statement):
    execute(statement)


@app.task(name="erase")
def erase(tag):
    execute(f"INSERT INTO marks (tag, note) VALUES ('{tag}', 'erased')")
    durable.get(current_step().run_id).delete(cancel=True)
