"""The examples, run as their README says, each in a copy with a database and a worker of its own."""

import json
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest

from pgdurable_celery.local import processes, servers
from tests.support.programs import psql
from tests.support.site import ROOT, error_of
from tests.support.waiting import PATIENCE, until


def test_the_shop_ships_an_approved_order_and_refunds_a_rejected_one(project, empty_site):
    shop = project("django_shop", DJANGO_SETTINGS_MODULE="shop.settings")
    address = f"127.0.0.1:{processes.free_port()}"
    shop.python("-m", "django", "migrate")
    shop.server("-m", "django", "runserver", "--noreload", address, ready="Quit the server")

    def request(path, **form):
        with urlopen(f"http://{address}{path}", urlencode(form).encode() or None, PATIENCE) as response:
            return json.load(response)

    assert request("/orders", item="tea", quantity=3) == {"id": 1, "state": "placed"}
    assert request("/orders", item="teapot", quantity=1) == {"id": 2, "state": "placed"}
    shop.worker("shop")
    until(lambda: empty_site.value("SELECT count(*) FROM shop_payment") == 2)
    assert request("/orders/1/review", approve="yes") == {"in_time": True}
    assert request("/orders/2/review", approve="no") == {"in_time": True}

    assert empty_site.durable.get(key="order-1").wait(PATIENCE) == "completed"
    assert error_of(empty_site.durable.get(key="order-2")).message == "not approved"
    assert [request(f"/orders/{n}")["state"] for n in (1, 2)] == ["shipped", "refunded"]
    payments = empty_site.rows("SELECT order_id, cents FROM shop_payment ORDER BY 1, 2")
    assert payments == [(1, 1800), (2, -3250), (2, 3250)]


@pytest.mark.parametrize("adopt", ["", "*"])
def test_the_librarys_own_tests_pass_with_adoption_off_and_on(project, empty_site, tag, adopt):
    library = project(
        "adopting", DJANGO_SETTINGS_MODULE="library.settings", PGDURABLE_ADOPT=adopt, C_FORCE_ROOT="1"
    )
    library.environment["CELERY_RESULT_BACKEND"] = "django-db"
    with (library.folder / "library/settings.py").open("a") as settings:
        settings.write(
            f"CELERY_BROKER_TRANSPORT_OPTIONS = {servers.key_prefix_settings(tag)['broker_transport_options']}"
        )
    library.python("-m", "django", "migrate")
    library.worker("library")
    library.server("-m", "celery", "-A", "library", "beat", "--loglevel=INFO", ready="beat: Starting")
    assert "7 passed" in library.python("-m", "pytest", "-p", "no:django", "test_library.py")
    started = {
        run.info.workflow.removeprefix("library.tasks.") for run in empty_site.durable.list(limit=1000)
    }
    assert started == ({"archive", "consume", "count_library", "count_words", "export"} if adopt else set())


def test_the_ingest_starts_on_its_schedule_and_resumes_after_the_fix(project, empty_site):
    port = processes.free_port()
    ingest = project(
        "ingest",
        INGEST_API=f"http://127.0.0.1:{port}",
        INGEST_CRON="* * * * * *",
        PGDURABLE_HTTP_ALLOW="127.0.0.1",
    )
    empty_site.durable.migrate()
    empty_site.rows((ingest.folder / "schema.sql").read_text())
    api = ingest.server("api.py", str(port), ready="Serving")
    worker = ingest.worker("ingest")
    run = until(lambda: empty_site.durable.list(workflow="ingest"))[-1]
    assert "InvalidOperation" in str(error_of(run))

    # Later ticks would fetch pages too: leave only the first run, and no tick in the near future.
    worker.kill()
    empty_site.rows("SELECT df.cancel(id) FROM df.runs WHERE status IN ('pending', 'running')")
    ingest.environment["INGEST_CRON"] = "0 0 29 2 *"
    source = ingest.folder / "ingest.py"
    source.write_text(source.read_text().replace("Decimal(price)", 'Decimal(price.replace(",", ""))'))
    seen = len(api.output())
    ingest.worker("ingest")

    assert run.resume().wait(PATIENCE) == "completed"
    assert empty_site.rows("SELECT count(*), max(cents) FROM products") == [(12, 125_000)]
    assert [page for page in (1, 2, 3) if f"page={page}" in api.output()[seen:]] == [3]


def test_the_dba_script_backfills_schedules_a_vacuum_and_starts_runs_from_a_trigger(
    project, empty_site, redis
):
    dba = project(".", PGDURABLE_BROKER_URL=redis.url)
    empty_site.durable.migrate()
    dba.worker("pgdurable_celery.app")
    ran = psql(empty_site, dba.folder / "dba.sql")
    assert ran.returncode == 0, ran.stderr

    batches = "SELECT count(*) FROM accounts WHERE id <= 5000 AND domain = 'example.com' GROUP BY xmin::text"
    assert empty_site.rows(batches) == [(1000,)] * 5
    assert empty_site.rows("SELECT key FROM df.runs WHERE key ~ 'welcome'") == [("welcome-5002",)]
    assert empty_site.rows("SELECT account_id FROM welcomes") == [(5002,)]

    vacuum = empty_site.durable.get(key="vacuum-accounts")
    until(lambda: ("WAIT_SCHEDULE", "running") in [(n.node_type, n.inferred_status) for n in vacuum.nodes()])
    vacuum.signal("now")
    until(lambda: empty_site.value("SELECT pg_stat_get_vacuum_count('accounts'::regclass)"))


def test_the_sync_keeps_each_tenants_latest_version(project, empty_site):
    sync = project("sync")
    sync.python("-m", "pgdurable_celery", "migrate")
    empty_site.rows((sync.folder / "schema.sql").read_text())
    sync.worker("sync")
    printed = sync.python("sync.py")
    tenants, versions, syncs = zip(*empty_site.rows("SELECT * FROM copies ORDER BY 1"), strict=True)
    assert (tenants, versions, printed) == ((7, 8, 9), (20,) * 3, f"60 webhooks, {sum(syncs)} syncs\n")
    assert sum(syncs) < 60
    assert "crm" in sync.python("-m", "pgdurable_celery", "limits")


def test_dunning_runs_get_a_new_step_while_they_sleep(project, empty_site):
    durable = empty_site.durable
    durable.migrate()
    empty_site.rows((ROOT / "examples/dunning/schema.sql").read_text())
    old = project("dunning").worker("dunning")
    paid, unpaid = durable.start_many("dunning", [{"invoice": 17}, {"invoice": 18}])
    until(
        lambda: all({each.waits_for for each in run.waits()} == {"signal", "timer"} for run in (paid, unpaid))
    )
    old.kill()
    deployed = project("dunning", DUNNING_VERSION="2")
    deployed.worker("dunning")

    assert (
        deployed.python("-m", "pgdurable_celery", "upgrade", "--workflow=dunning")
        == "2 upgraded, 0 unchanged\n"
    )
    assert durable.signal("paid", tags={"invoice": 17}) == [paid]
    paid.wait(PATIENCE)
    until(lambda: empty_site.hurry() or unpaid.status() == "completed")
    assert empty_site.rows(
        "SELECT invoice, array_agg(kind ORDER BY sent_at) FROM notices GROUP BY 1 ORDER BY 1"
    ) == [
        (17, ["reminder"]),
        (18, ["reminder", "text", "warning", "suspension"]),
    ]
