"""Which calls are adopted, in which transaction, and with whose rights."""

import psycopg2
import pytest
import sqlalchemy.orm
from celery import Celery, group, shared_task
from psycopg.conninfo import make_conninfo

from pgdurable_celery import ConfigurationError, Durable, DurableError, from_canvas, internals
from pgdurable_celery.testing import Harness
from tests.adoption import tasks
from tests.support.waiting import PATIENCE

NOWHERE = {"broker_url": "memory://", "result_backend": "cache+memory://"}


def client(site, **options):
    t = tasks.make(NOWHERE, site.url)
    Durable(t.app, **{"database_url": site.url, "adopt": "*", **options})
    return t


def nothing():
    pass


def started(site):
    return [name for (name,) in site.rows("SELECT workflow FROM df.runs ORDER BY created_at")]


@pytest.mark.parametrize(
    ("adopt", "expected"),
    [
        (None, ["billing.chosen"]),
        ("*", ["billing.charge", "billing.chosen", "mail.send"]),
        (["billing.*"], ["billing.charge", "billing.chosen", "billing.elsewhere"]),
        (" mail.send, other.* ", ["billing.chosen", "mail.send", "other.task"]),
    ],
)
@pytest.mark.parametrize("is_from_environment", [False, True])
def test_which_tasks_are_adopted(site, monkeypatch, adopt, expected, is_from_environment):
    if is_from_environment and adopt:
        monkeypatch.setenv("PGDURABLE_ADOPT", ",".join(adopt) if isinstance(adopt, list) else adopt)
    app = Celery(set_as_current=False, broker="memory://")
    Durable(app, database_url=site.url, adopt=None if is_from_environment else adopt)
    own = {
        "billing.charge": {},
        "billing.chosen": {"durable": True},
        "billing.left_out": {"durable": False},
        "mail.send": {},
    }
    for name, options in own.items():
        app.task(name=name, shared=False, **options)(nothing)
    for name in (*own, "billing.elsewhere", "other.task", "celery.backend_cleanup"):
        app.send_task(name)
    assert sorted(started(site)) == sorted(expected)


@pytest.mark.parametrize("given", [True, 1, [1]])
def test_adopt_takes_names(given):
    with pytest.raises(ConfigurationError, match=r'adopt \(PGDURABLE_ADOPT\) is not valid.*"\*"'):
        Durable(adopt=given)


def test_an_eager_app_needs_no_database():
    t = tasks.make(NOWHERE | {"task_always_eager": True}, "")
    Durable(t.app, adopt="*")
    result = (t.add.s(1, 2) | group(t.add.s(1), t.add.s(2)) | t.total.s()).delay()
    t.app.control.revoke(task_id="any")
    assert (t.add.delay(1, 2).get(), result.result) == (3, 9)


@pytest.fixture(params=["psycopg", "psycopg2", "sqlalchemy"])
def opened(request, site):
    """A connection that opens transactions by itself, and a way to run SQL on it."""
    if request.param == "sqlalchemy":
        engine = sqlalchemy.create_engine(
            "postgresql+psycopg://", creator=site.connect, poolclass=sqlalchemy.NullPool
        )
        connection = sqlalchemy.orm.Session(engine)
        yield connection, lambda text: connection.execute(sqlalchemy.text(text))
    else:
        connection = site.connect() if request.param == "psycopg" else psycopg2.connect(site.url)
        yield connection, lambda text: connection.cursor().execute(text)
    connection.close()


def test_a_call_joins_a_transaction_that_has_written(site, opened):
    connection, execute = opened
    t = client(site, connection=connection)
    for end, expected in ((connection.rollback, []), (connection.commit, ["add", "total"])):
        execute("INSERT INTO marks (tag) VALUES ('order')")
        t.add.delay(1, 2)
        group(t.total.s([1]), t.add.s(1, 2)).delay()
        assert started(site) == []
        end()
        assert sorted(started(site)) == expected


def test_a_call_after_the_commit_is_not_lost(site, opened):
    connection, execute = opened
    t = client(site, connection=connection)
    t.add.delay(1, 2)
    execute("SELECT 1")  # As an ORM does when it reads an attribute after a commit.
    t.total.delay([1])
    connection.rollback()
    assert started(site) == ["add", "total"]


def test_a_call_joins_a_transaction_that_was_asked_for(site):
    with site.connect() as connection, connection.transaction(force_rollback=True):
        client(site, connection=connection).add.delay(1, 2)
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://", creator=site.connect, poolclass=sqlalchemy.NullPool
    )
    with sqlalchemy.orm.Session(engine) as session:
        session.begin()
        client(site, connection=session).add.delay(1, 2)
    assert started(site) == []


def test_another_role_needs_the_right_to_tasks_and_cannot_send_pickles(own_fleet, tag):
    fleet, role = own_fleet(), f"web_{tag}"
    fleet.rows(f"CREATE ROLE {role} LOGIN PASSWORD 'secret'; SELECT df.grant_usage('{role}')")
    t = fleet.client(database_url=make_conninfo(fleet.url, user=role, password="secret"))
    with pytest.raises(DurableError, match="grant_tasks"):
        t.add.delay(1, 2)
    fleet.rows("SELECT df.grant_tasks(%s)", role)
    others = fleet.t.add.apply_async((1, 2), countdown=3600)
    t.app.control.broadcast = lambda *_, **__: None  # Whoever has the broker can revoke anything.
    t.app.control.revoke(others.id)
    fleet.worker()
    link = t.add.s(1)
    linked = link.freeze()
    assert (t.add.apply_async((1, 2), link=link).get(PATIENCE), linked.get(PATIENCE)) == (3, 4)
    assert t.app.pgdurable.get(task_id=linked.id).result(PATIENCE) == 4
    with pytest.raises(Exception, match="only runs of the workers' own role may carry"):
        t.pickled.delay(range(3)).get(PATIENCE)
    assert fleet.run_of(others).status() == "running"
    assert not fleet.value("SELECT df.find_task(%s)", others.id, user=role, password="secret")


def test_the_harness_runs_adopted_calls(site):
    t = client(site)
    with Harness.around(t.app.pgdurable) as workflows:
        workflows.stub(t.total, 10)
        result = (group(t.add.s(1, 2), t.add.s(3, 4)) | t.total.s() | t.add.s(1).set(countdown=3600)).delay()
        workflows.drain()
        assert result.state == "PENDING"
        workflows.skip(3601)
        assert result.result == 11


def test_from_canvas_reads_a_generator_of_shared_tasks():
    @shared_task(name="tests.adoption.square")
    def square(number):
        return number * number

    with internals.as_current_app(Celery(set_as_current=False)):
        assert len(from_canvas(group(square.s(number) for number in range(4))).children) == 4
