"""Real servers and workers. Each pytest process starts its own, once, when a test first needs them."""

import contextlib
import os
import secrets

import psycopg
import pytest
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestWorker

from pgdurable_celery.local import servers
from tests.support import alternatives, examples, states
from tests.support import web as web_server
from tests.support.containers import LocalContainer
from tests.support.site import MARKS, Fleet, Site

# Taken out of the environment, so that nothing under test reaches them by default.
GIVEN = {
    name: os.environ.pop(name) for name in list(os.environ) if name.startswith(("PGDURABLE_", "CELERY_"))
}
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # boto must look for nothing beyond moto.
VERSION = int(os.environ.get("TEST_POSTGRES_VERSION", "0"))


def pytest_itemcollected(item):
    if "route" in item.fixturenames:
        item.add_marker("routed")


@pytest.fixture(scope="session")
def postgres():
    with servers.postgres(
        GIVEN.get("PGDURABLE_DATABASE_URL"), version=VERSION, fsync="off", max_connections=200
    ) as server:
        yield server


@pytest.fixture(scope="session")
def redis():
    with servers.redis_server(GIVEN.get("PGDURABLE_BROKER_URL")) as server:
        yield server


@pytest.fixture(scope="session")
def new_database(postgres):
    """A context manager for a copy of a migrated database."""
    with servers.scratch_database(postgres.url) as url:
        template = Site(url)
        template.durable.migrate()
        template.rows(MARKS + states.TRIGGER)
        name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
        yield lambda: servers.scratch_database(postgres.url, template=name)


@pytest.fixture
def site(new_database):
    """A migrated database with no worker."""
    with new_database() as url:
        yield Site(url)


@pytest.fixture
def empty_site(postgres):
    with servers.scratch_database(postgres.url) as url:
        yield Site(url)


@pytest.fixture(scope="session")
def route(postgres, redis):
    """How workers reach the servers. CONTRIBUTING.md lists the variables that change it."""
    broker, has_pooler = os.environ.get("TEST_BROKER"), os.environ.get("TEST_POOLER") == "pgbouncer"
    with contextlib.ExitStack() as held:
        yield alternatives.Route(
            broker in {"rabbitmq", "quorum"} and held.enter_context(alternatives.rabbitmq()),
            has_pooler and held.enter_context(alternatives.pgbouncer(postgres.url)),
            is_quorum=broker == "quorum",
            sentinel=broker == "sentinel" and held.enter_context(alternatives.sentinel(redis.url)),
            backend=os.environ.get("TEST_BACKEND"),
            sqs_port=broker == "sqs" and held.enter_context(alternatives.sqs()),
        )


@pytest.fixture(scope="session")
def shared_fleet(new_database, redis, route):
    fleets = {}
    with contextlib.ExitStack() as held:

        def get(run_ahead):
            if run_ahead not in fleets:
                fleet = Fleet(
                    held.enter_context(new_database()),
                    redis.url,
                    held,
                    route,
                    run_ahead=run_ahead,
                    unknown_task_timeout=2,
                )
                fleet.worker("--queues=celery,other")
                fleets[run_ahead] = fleet
            return fleets[run_ahead]

        yield get


@pytest.fixture(params=[0.25, 0], ids=["ahead", "chords"])
def run_ahead(request):
    return request.param


@pytest.fixture
def celery_broker(redis):
    return CeleryTestBroker(LocalContainer(redis.process, redis.url))


@pytest.fixture
def celery_backend(redis):
    return CeleryTestBackend(LocalContainer(redis.process, redis.url))


@pytest.fixture
def celery_setup_app(shared_fleet, run_ahead):
    return shared_fleet(run_ahead).app


@pytest.fixture
def celery_worker(shared_fleet, run_ahead, celery_setup_app):
    return CeleryTestWorker(LocalContainer(shared_fleet(run_ahead).workers[0]), celery_setup_app)


@pytest.fixture
def fleet(celery_setup, shared_fleet, run_ahead):
    """A prefork worker that tests share, with run-ahead on and then off."""
    assert celery_setup.ready()
    fleet = shared_fleet(run_ahead)
    seen = len(fleet.log())
    yield fleet
    fleet.end_all_runs()
    print(fleet.log()[seen:][-6000:])  # noqa: T201 - shown if the test fails


@pytest.fixture
def own_fleet(new_database, redis, route):
    """Makes a fleet with no workers yet, for a test that sets them up in its own way or harms them."""
    fleets = []
    with contextlib.ExitStack() as held:

        def make(url=None, redis_url=redis.url, **settings):
            fleets.append(
                Fleet(url or held.enter_context(new_database()), redis_url, held, route, **settings)
            )
            return fleets[-1]

        yield make
        for fleet in fleets:
            print(fleet.log()[-6000:])  # noqa: T201


@pytest.fixture
def own_postgres():
    """A migrated server for a test to harm."""
    with servers.postgres(version=VERSION, fsync="off", max_connections=25) as server:
        site = Site(server.url)
        site.durable.migrate()
        site.rows(MARKS)
        yield server


@pytest.fixture
def own_redis():
    with servers.redis_server() as server:
        yield server


@pytest.fixture
def tag():
    return secrets.token_hex(4)


@pytest.fixture
def project(empty_site, redis, tmp_path, tag):
    with examples.copied(empty_site, redis, tmp_path, tag) as make:
        yield make


@pytest.fixture
def web():
    with web_server.serving() as server:
        yield server
