"""The database moves, goes silent or turns read-only, and a worker dies or is only cut off."""

import signal
import sys
import time

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from pgdurable_celery import seq, task
from tests.support import tasks
from tests.support.network import Proxy, promote, standby_of
from tests.support.site import Site, cli, insert
from tests.support.waiting import PATIENCE, until

NEVER = 3600  # A lease that no test outlasts.


def start_load(site, tag):
    runs = site.durable.start_many(seq(*[insert(tag) >> "SELECT pg_sleep(0.05)"] * 10), range(4), attempts=1)
    until(lambda: site.marks(tag))
    return runs


def assert_whole(site, runs, tag, what):
    began, so_far = time.monotonic(), len(site.marks(tag))
    until(lambda: len(site.marks(tag)) > so_far, 90)
    sys.stderr.write(f"Work went on {time.monotonic() - began:.1f} s after {what}\n")
    assert ({site.durable.get(run.id).wait(90) for run in runs}, len(site.marks(tag))) == ({"completed"}, 40)


@pytest.mark.parametrize("then", ["it is promoted", "the address leads back"])
def test_an_address_that_leads_to_a_standby(own_postgres, own_fleet, tag, then):
    with standby_of(own_postgres) as standby, Proxy(own_postgres) as proxy:
        fleet = own_fleet(proxy.url)
        fleet.worker(concurrency=2)
        runs = start_load(Site(own_postgres.url), tag)
        proxy.server = standby
        proxy.hang_up()
        until(lambda: "leads to a standby" in fleet.log())  # The message is what tells an operator the cure.
        assert "read-only or a standby" in cli(proxy.url, "doctor").output
        if then == "it is promoted":
            own_postgres.process.stop()
            promote(standby)
        else:
            proxy.server = own_postgres
        assert_whole(Site(proxy.server.url), runs, tag, then)


def test_of_several_hosts_the_primary_is_chosen(own_postgres, own_fleet):
    with standby_of(own_postgres) as standby:
        hosts = ",".join(conninfo_to_dict(each.url)["host"] for each in (standby, own_postgres))
        fleet = own_fleet(make_conninfo(own_postgres.url, host=hosts))
        fleet.worker(concurrency=1)
        assert fleet.result("SELECT 1 AS n") == [{"n": 1}]
        until(Site(standby.url).durable.list)  # A client can still read from one.


def test_connections_whose_packets_are_dropped_are_given_up(own_postgres, own_fleet, tag):
    with Proxy(own_postgres) as proxy:
        fleet, site = own_fleet(proxy.url), Site(own_postgres.url)
        fleet.worker(concurrency=2)
        runs = start_load(site, tag)
        proxy.drop_packets()
        began = time.monotonic()
        until(lambda: fleet.heard("complaint", error="DatabaseUnavailable"))
        assert_whole(site, runs, tag, "the loss was noticed")
        sys.stderr.write(f"All was done {time.monotonic() - began:.1f} s after the loss\n")


@pytest.mark.parametrize("scope", ["SYSTEM", "DATABASE postgres"])
def test_read_only_spends_no_attempts(own_postgres, own_fleet, run_ahead, tag, scope):
    fleet = own_fleet(own_postgres.url, run_ahead=run_ahead)
    fleet.rows("CREATE ROLE guest LOGIN; SELECT df.grant_usage('guest')")
    guest = Site(make_conninfo(fleet.url, user="guest"))
    runs = [
        site.durable.start(graph, attempts=1)
        for site in (fleet, guest)
        for graph in ("SELECT 1", insert(tag))
    ]
    with fleet.connect(autocommit=True, options="-c default_transaction_read_only=off") as admin:
        admin.execute(f"ALTER {scope} SET default_transaction_read_only = on")
        admin.execute("SELECT pg_reload_conf()")
        fleet.worker(concurrency=4)
        until(lambda: len(fleet.heard("ended", task="pgdurable.sql", state="IGNORED")) >= 8)
        admin.execute(f"ALTER {scope} RESET default_transaction_read_only")
        admin.execute("SELECT pg_reload_conf()")
    assert [(run.wait(PATIENCE), len(run.attempts())) for run in runs] == [("completed", 1)] * 4
    assert len(fleet.marks(tag)) == 2


def test_a_role_that_is_read_only_by_itself_fails_its_node(own_postgres, own_fleet, tag):
    fleet = own_fleet(own_postgres.url)
    fleet.rows("CREATE ROLE guest LOGIN; SELECT df.grant_usage('guest')")
    run = Site(make_conninfo(fleet.url, user="guest")).durable.start(insert(tag), attempts=1)
    fleet.rows("ALTER ROLE guest SET default_transaction_read_only = on")
    fleet.worker(concurrency=1)
    assert (run.wait(PATIENCE), run.attempts()[0].error.sqlstate) == ("failed", "25006")


@pytest.mark.parametrize("successor", ["another", "itself"])
def test_a_killed_workers_nodes_do_not_wait_for_its_lease(own_postgres, own_fleet, tag, successor):
    fleet = own_fleet(own_postgres.url, lease=NEVER)
    first = fleet.worker(concurrency=1)
    run = fleet.durable.start(task(tasks.gated, tag))
    until(lambda: fleet.marks(tag))
    if successor == "another":
        fleet.worker(concurrency=1)
    first.kill()
    if successor == "itself":  # Under the same name.
        first.start()
    began = time.monotonic()
    until(lambda: len(fleet.marks(tag)) == 2)
    sys.stderr.write(f"Work went on {time.monotonic() - began:.1f} s after a kill, by {successor}\n")
    fleet.open_gate(tag)
    assert run.wait(PATIENCE) == "completed"


@pytest.mark.parametrize("how", ["its sessions end", "it is frozen", "a solo worker's sessions end"])
def test_a_worker_that_is_only_cut_off_keeps_its_lease(own_postgres, own_fleet, tag, how):
    fleet = own_fleet(own_postgres.url, lease=NEVER)
    direct = f"import os; os.environ['PGDURABLE_DATABASE_URL'] = {own_postgres.url!r}"  # For the task itself.
    with Proxy(own_postgres) as proxy:
        pool = ["--pool=solo"] * ("solo" in how)
        first = fleet.worker(*pool, concurrency=1, setup=direct, database_url=proxy.url)
        run = fleet.durable.start(task(tasks.gated, tag))
        until(lambda: fleet.marks(tag))
        fleet.worker(concurrency=1)
        if how == "it is frozen":
            first.send(signal.SIGSTOP)
        else:
            proxy.server = None
            proxy.hang_up()
        until(lambda: fleet.value("SELECT min(beat_at) < now() - interval '7 s' FROM df._workers"))
        first.send(signal.SIGCONT)
        proxy.server = own_postgres
        fleet.open_gate(tag)
        assert (run.wait(PATIENCE), len(fleet.marks(tag))) == ("completed", 1)
