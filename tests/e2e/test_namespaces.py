"""Two apps on one database, or two databases on one broker."""

import json
import os
import subprocess
import sys

import psycopg
import pytest

from pgdurable_celery import ConfigurationError, Durable, child, task
from pgdurable_celery.testing import Harness
from tests.support.site import cli
from tests.support.waiting import PATIENCE, until

APP = """
@app.task(name="whose")
def whose():
    return durable.settings.namespace

durable.workflow("tick", __import__("pgdurable_celery").task(whose), schedule="* * * * * *")
"""


def client(site, namespace):
    return Durable(database_url=site.url, namespace=namespace)


def doctor(fleet, check, **settings):
    environment = fleet.environment(**settings) | {"PGDURABLE_DATABASE_URL": fleet.url}
    command = [sys.executable, "-m", "pgdurable_celery", "-A", "tests.support.worker_app", "doctor", "--json"]
    printed = subprocess.run(command, env=os.environ | environment, capture_output=True, check=False)
    return json.loads(printed.stdout)[check]


def test_workers_schedules_and_nested_starts_keep_to_their_namespace(own_fleet):
    first = own_fleet()
    second = own_fleet(first.url, namespace="billing")
    for fleet in (first, second):
        fleet.worker(setup=APP, concurrency=1)
    for name in ("default", "billing"):
        durable = client(first, name)
        runs = durable.start_many(task("whose") & child(task("whose")), range(10))
        assert [run.result(PATIENCE) for run in runs] == [[name, name]] * 10
        (started,) = durable.start("SELECT df.start(df.task('whose')) AS id").result(PATIENCE)
        from_sql = first.start_sql("df.task('whose')", options=f"-c pg_durable.namespace={name}")
        tick = until(lambda durable=durable: durable.list(workflow="tick"))[0]
        assert {run.result(PATIENCE) for run in (durable.get(started["id"]), from_sql, tick)} == {name}
    assert "warning" not in doctor(first, "fleets")


def test_keys_lists_and_purges_keep_to_their_namespace(site):
    ours, theirs = site.durable, client(site, " billing ")
    runs = [durable.start("SELECT 1", key="k") for durable in (ours, theirs)]
    assert [run.created for run in runs] == [True, True]
    for durable, run, name in zip((ours, theirs), runs, ("default", "billing"), strict=True):
        assert (durable.get(key="k"), durable.list()) == (run, [run])
        found = site.rows(
            "SELECT df.find('k'), instance_id FROM df.list_instances()",
            options=f"-c pg_durable.namespace={name}",
        )
        assert found == [(run.id, run.id)]
    assert "the namespace billing has live runs and no worker" in cli(site.url, "doctor").output
    site.rows("UPDATE df.instances SET status = 'completed'; UPDATE df._runs SET ended_at = '2001-01-01'")
    cli(site.url, "purge", "--older-than", "1d", PGDURABLE_NAMESPACE="billing")
    assert (ours.list(), theirs.list()) == (runs[:1], [])


def test_the_harness_runs_in_its_clients_namespace(site):
    with Harness.around(client(site, "billing")) as workflows:
        assert workflows.run(child("SELECT current_setting('pg_durable.namespace') AS name")).result() == [
            {"name": "billing"}
        ]


def test_a_name_that_is_not_one_is_refused(site):
    with pytest.raises(ConfigurationError, match="namespace"):
        client(site, "it's")
    with pytest.raises(psycopg.DataError, match="use up to 63 letters"):
        site.rows("SET pg_durable.namespace = 'a b'; SELECT df.start('SELECT 1')")


def test_unlike_fleets_in_one_namespace_are_warned_of(own_fleet):
    first = own_fleet()
    first.worker(concurrency=1)
    second = own_fleet(first.url)
    second.worker("--hostname=other@test", concurrency=1)
    until(lambda: "give each app its own namespace" in second.log())
    assert "are unlike fleets" in doctor(first, "fleets")["detail"]


@pytest.mark.parametrize("other", ["database", "namespace"])
def test_fleets_that_share_a_queue_are_warned_of(own_fleet, new_database, other):
    fleet = own_fleet()
    with new_database() as url:
        fleet.worker(setup=APP, concurrency=1)
        theirs = {"database_url": url} if other == "database" else {"namespace": "billing"}
        second = fleet.worker(concurrency=1, **theirs)
        until(lambda: "is also consumed by w0@test" in second.output())
        assert "is also consumed by w1@test" in doctor(fleet, "fleets")["detail"]
        second.stop()
    assert fleet.result(task("whose")) == "default"
