"""The commands that act on runs."""

import json
import signal

import pytest
from click.testing import CliRunner

from pgdurable_celery import Durable, fail, if_, map_, ref, sleep, sql, task, wait_for_signal
from pgdurable_celery.cli import actions, doctor, main, runs
from tests.support import tasks
from tests.support.site import wait_until_running
from tests.support.waiting import PATIENCE, until

pytestmark = pytest.mark.parametrize("run_ahead", [0.25])


# Before click 8.2, the two streams were mixed unless it was told not to.
RUNNER = CliRunner(**{"mix_stderr": False} if hasattr(CliRunner(), "mix_stderr") else {})


@pytest.fixture
def cli(fleet, monkeypatch):
    def invoke(*arguments, on=fleet, exits=0, **options):
        durable = getattr(on.app, "pgdurable", None) or Durable(on.app, database_url=on.url)
        if not durable.workflows:
            durable.workflow("echo", task(tasks.echo, ref("input")))
        for module in (runs, actions, doctor):
            monkeypatch.setattr(module, "load_durable", lambda: durable)
        ran = RUNNER.invoke(main, arguments, catch_exceptions=False, **options)
        assert ran.exit_code == exits, ran.output
        return json.loads(ran.stdout) if "--json" in arguments else ran.stdout + ran.stderr

    before = signal.getsignal(signal.SIGTERM)
    yield invoke
    signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_start_reads_a_file_as_any_editor_saves_it(cli, tmp_path, encoding):
    (file := tmp_path / "input.json").write_bytes('{\r\n  "name": "Zoë"\r\n}\r\n'.encode(encoding))
    for given in (f"@{file}", str(file), "-", '{"name": "Zoë"}'):
        report = cli("start", "echo", "--input", given, "--wait", "--json", input=file.read_bytes())
        assert report["result"] == {"name": "Zoë"}


def test_start_takes_sql_and_says_how_the_run_ended(cli, tag):
    assert cli("start", "'SELECT 6' |=> 'a' ~> 'SELECT $a * $input AS n';", "-i", "7", "--wait", "--json")[
        "result"
    ] == [{"n": 42}]
    failed = cli("start", "SELECT 1 / 0", "--attempts=1", "--wait", "--json", exits=3)
    assert (failed["status"], failed["error"]["sqlstate"]) == ("failed", "22012")
    assert "waiting for the signal" in cli(
        "start", "df.wait_for_signal('go')", "--wait", "--timeout=1", exits=5
    )
    assert [cli("start", "echo", "--key", tag, "--json")["created"] for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("arguments", "exits", "message"),
    [
        (["start", "ehco"], 1, "did you mean 'echo'?"),
        (["start", "df.nope()"], 1, "function df.nope() does not exist"),
        (["start", "echo", "-i", "{'a': 1}"], 2, "not valid JSON"),
        (["start", "echo", "-i", "@missing"], 2, "cannot read missing"),
        (["show", "nope"], 4, "no run with the id or key 'nope'"),
        (["resume"], 2, "give either a run"),
        (["purge", "--older-than", "soon"], 2, "not an age"),
    ],
)
def test_a_mistake_gets_one_line(cli, arguments, exits, message):
    assert message in cli(*arguments, exits=exits).splitlines()[-1]


def test_show_says_where_a_run_is_and_signal_moves_it(cli, fleet, tag):
    graph = map_([1, 2], "SELECT 1") >> if_(
        "SELECT true", wait_for_signal("go", 600).named("go"), 'SELECT "]-->x"'
    )
    run = fleet.durable.start(graph, key=tag, label="\x1b[2Jhi")
    wait_until_running(run, "go")
    drawn = cli("show", tag, color=True)
    assert "\x1b[2J" not in drawn
    for part in ("2 of 2 done", "waiting for the signal until 20", "skipped: IF #4 chose"):
        assert part in drawn
    assert [node["inferred_status"] for node in cli("show", run.id, "--json")["nodes"]] == [
        node.inferred_status for node in run.nodes()
    ]
    assert 'n00000007["SQL#58; SELECT #34;#93;#45;#45;#62;x#34;"]:::skipped' in cli("show", tag, "--mermaid")
    assert "waiting for 'go', so 'og' is kept" in cli("signal", tag, "og")
    assert "Note" not in cli("signal", tag, "go", '{"ok": true}')
    assert "completed" in cli("show", tag, "--watch")
    assert run.result()["data"] == {"ok": True}
    assert "has ended already (completed)" in cli("cancel", tag, exits=1)


def test_list_cancel_resume_and_purge(cli, own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    failed = [fleet.failure(task(tasks.flaky, f"{tag} {n}", 1), label="x", attempts=1)[0] for n in range(2)]
    asleep = fleet.durable.start(sleep(600))
    assert [each["id"] for each in cli("list", "--status=failed", "--since=1h", "--json", on=fleet)] == [
        run.id for run in failed[::-1]
    ]
    cli("resume", failed[0].id, "--result", "null", on=fleet)
    assert cli("resume", "--label=x", "--json", on=fleet) == {"resumed": [failed[1].id]}
    assert [run.result(PATIENCE) for run in failed] == [None, 2]
    assert cli("purge", "--older-than=0s", "--json", on=fleet) == {"purged": 2}
    cli("cancel", asleep.id, on=fleet)
    assert cli("list", on=fleet).splitlines()[1].split()[:2] == [asleep.id, "cancelled"]


def test_a_bulk_action_says_why_it_has_acted_on_none(cli, fleet, tag):
    run = fleet.durable.workflow(tag, sql("SELECT 1").compensate("SELECT 2") >> fail("no")).start()
    assert run.wait(PATIENCE) == "failed"
    assert "1 run(s) match, but none is paused or can be resumed" in cli("resume", "--workflow", tag)
    assert "fork it" in cli("resume", run.id, exits=1)
    assert cli("pause", "--workflow", tag, "--label=none") == "No run matches.\n"
    assert "No run is of a workflow 'publsh'. There are: " in cli("upgrade", "--workflow=publsh")


def test_upgrade_says_when_the_workers_lack_the_apps_definition(cli, own_fleet):
    fleet = own_fleet()
    fleet.worker(setup="durable.workflow('echo', 'SELECT 1 / 0')", concurrency=1)
    until(lambda: fleet.rows("SELECT FROM df.workflows()"))
    run = fleet.durable.start("echo")
    assert run.wait(PATIENCE) == "failed"
    said = cli("upgrade", run.id, on=fleet)
    assert "0 upgraded, 1 unchanged" in said
    assert "Restart the workers first, or pass --to echo" in said
    assert cli("upgrade", run.id, "--to=echo", on=fleet).splitlines() == [
        "1 upgraded, 0 unchanged",
        "1 of those have yet to be moved by a worker",
        "New step: echo (node 00000001)",
    ]


@pytest.mark.redis_backend
def test_doctor(cli, own_fleet):
    fleet = own_fleet()

    def problems(exits=1):
        return {
            name: found["detail"]
            for name, found in cli("doctor", "--json", on=fleet, exits=exits).items()
            if not found["ok"]
        }

    assert problems().keys() == {"workers"}
    worker = fleet.worker(concurrency=1)
    fleet.result("SELECT 1")
    assert problems(exits=0) == {}
    run = fleet.durable.start(task(tasks.echo).set(queue="nobody") & sleep(600))
    until(lambda: len(run.waits()) == 2)
    worker.kill()
    fleet.rows("UPDATE df._due SET due_at = now(), ready_at = now() - interval '1 min' WHERE kind = 'timer'")
    found = problems()
    assert found["queues"].startswith("no worker consumes nobody (1 waiting)")
    assert "overdue by 6" in found["timers"]


@pytest.mark.redis_backend
def test_doctor_counts_the_work_that_waits_for_a_slot(cli, own_fleet, tag):
    fleet = own_fleet()
    fleet.worker(concurrency=1)
    fleet.durable.start(task(tasks.gated, tag))
    until(lambda: fleet.marks(tag))
    fleet.durable.start_many("SELECT 1", range(40))
    assert cli("doctor", "--json", on=fleet)["queues"]["detail"].startswith("40 waiting")
    fleet.open_gate(tag)
