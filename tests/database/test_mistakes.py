"""A newcomer's usual mistakes. Each message should name the cause, and the cure where there is one."""

from urllib.parse import quote, urlencode

import psycopg
import pytest
from celery import Celery
from celery.result import AsyncResult

from pgdurable_celery import (
    BadValue,
    ConfigurationError,
    DatabaseUnavailable,
    Durable,
    GraphError,
    RunNotFound,
    SchemaError,
    http,
    join,
    ref,
    sql,
    task,
    wait_for_signal,
)

app = Celery("mistakes", set_as_current=False)
ORDER = sql("SELECT 1 AS id").named("order")


@app.task(name="double", shared=False)
def double(number):
    return number * 2


def test_no_migration(empty_site):
    with pytest.raises(SchemaError, match="no pgdurable schema: run `pgdurable migrate`"):
        empty_site.durable.start("SELECT 1")


def test_a_database_that_does_not_exist(site):
    url = site.url.replace(site.parameters["dbname"], "shpo")
    with pytest.raises(DatabaseUnavailable, match='database "shpo" does not exist'):
        Durable(database_url=url).start("SELECT 1")


@pytest.mark.parametrize("url", ["shop", "sqlite:///shop.db"])
def test_a_url_that_is_not_for_postgresql(url):
    with pytest.raises(ConfigurationError, match="database_url is not a PostgreSQL URL; write postgresql://"):
        Durable(database_url=url).start("SELECT 1")


@pytest.mark.parametrize("scheme", ["postgres", "postgresql+psycopg2", "postgresql+asyncpg"])
def test_heroku_and_sqlalchemy_urls_just_work(site, scheme):
    url = f"{scheme}:///?{urlencode(site.parameters, quote_via=quote)}"
    assert Durable(database_url=url).start("SELECT 1").status() == "pending"


def test_a_misspelt_setting():
    with pytest.raises(ConfigurationError, match="no setting 'databse_url'; did you mean database_url"):
        Durable(databse_url="postgresql:///shop")


@pytest.mark.parametrize("step", ["SELECT $ordr.id", task(double, ref("ordr.id"))], ids=["sql", "ref"])
def test_a_misspelt_name(site, step):
    with pytest.raises(GraphError, match="nothing binds the name 'ordr'; did you mean 'order'"):
        site.durable.start(ORDER >> step)


def test_a_misspelt_celery_option():
    with pytest.raises(GraphError, match=r"cannot set 'queu'; it can set .*queue"):
        task(double, 1).set(queu="slow")


@pytest.mark.parametrize("outcome", [double(2), AsyncResult("id", app=app)], ids=["called", "delayed"])
def test_calling_a_task_instead_of_passing_it(outcome):
    with pytest.raises(GraphError, match="pass the task instead of calling it"):
        ORDER >> outcome
    with pytest.raises(GraphError, match="pass the task instead of calling it"):
        task(outcome)


def test_a_bare_task_as_a_step():
    with pytest.raises(GraphError, match=r"write task\(double, \*args\)"):
        ORDER >> double


def test_an_argument_that_is_not_json(site):
    with pytest.raises(GraphError, match=r"an argument of double.* cannot be stored: object is not"):
        site.durable.start(task(double, object()))


def test_an_input_that_is_not_json(site):
    with pytest.raises(BadValue, match=r"input\['tags'\] cannot be stored: set is not"):
        site.durable.start("SELECT 1", {"tags": {"new"}})


def test_waiting_inside_the_transaction_that_started_the_run(site):
    with site.connect() as connection:
        run = site.durable.start("SELECT 1", connection=connection)
        with pytest.raises(RunNotFound, match="commit first"):
            run.result(5)


def test_a_misspelt_workflow_name(site):
    site.durable.workflow("checkout", ORDER)
    assert site.durable.start("checkout").refresh().workflow == "checkout"
    with pytest.raises(
        GraphError, match="no worker has published a workflow named 'chekout'; start a worker"
    ):
        site.durable.start("chekout")


def test_chaining_with_a_pipe():
    with pytest.raises(GraphError, match="write a >> b for a sequence"):
        ORDER | ORDER


def test_a_ref_in_an_f_string():
    with pytest.raises(TypeError, match=r"SQL or HTTP write \$order.id"):
        sql(f"SELECT {ref('order.id')}")


def test_a_ref_in_a_python_condition():
    with pytest.raises(TypeError, match=r"branch on it with if_\(\)"):
        bool(ref("order.id"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: task(double), "missing 1 required positional argument: 'number'"),
        (lambda: task("charged 3"), "pass the task instead of calling it"),
        (lambda: Durable("postgresql:///shop"), r"Durable\(app, database_url="),
        (
            lambda: Durable().workflow("nightly", "SELECT 1", schedule=["daily"]),
            "a cron expression such as",
        ),
        (lambda: task(double, numbr=1), "unexpected keyword argument 'numbr'$"),
        (lambda: join([ORDER, ORDER]), r"write join\(\*nodes\)"),
        (lambda: wait_for_signal("go", timeout="1h"), "seconds or a timedelta, not '1h'"),
        (lambda: Durable().start("SELECT 1", customer=7), r"as in start\({'customer': \.\.\.}\)"),
        (lambda: list(ref("input")), r"go through it with map_\(\)"),
    ],
)
def test_a_slip_in_the_api_names_its_cure(mistake, message):
    with pytest.raises((GraphError, ConfigurationError, TypeError), match=message):
        mistake()


def test_a_reference_written_as_text_in_a_tasks_arguments():
    with pytest.warns(UserWarning, match=r"pass ref\('order.id'\)"):
        task(double, "$order.id")
    assert ref("order")["lines"][0].expression == ref("order.lines.0").expression


def test_asyncpgs_spelling_of_ssl():
    settings = Durable(database_url="postgresql+asyncpg://db/shop?ssl=require").settings
    assert settings.database_url == "postgresql://db/shop?sslmode=require"


def test_a_reference_written_as_text_in_a_json_body():
    with pytest.warns(UserWarning, match=r"use ref\('input.id'\)"):
        http("https://example.com", json={"text": ["Video $input.id is live"]})


@pytest.mark.parametrize(
    ("given", "hint"), [("'k'", "That is a key"), ("df.find('typo')", "no run has the key")]
)
def test_a_key_in_place_of_an_id_in_sql(site, given, hint):
    site.durable.start("SELECT 1", key="k")
    with pytest.raises(psycopg.Error, match=hint):
        site.rows(f"SELECT df.pause({given})")
