"""A database with a client on it, and a fleet of real workers around one."""

import contextlib
import json
import os
import secrets
from collections import Counter
from pathlib import Path

import psutil
import psycopg
import pytest
from celery import Celery
from click.testing import CliRunner

from pgdurable_celery import Durable, RunFailed, sql
from pgdurable_celery.cli import main
from pgdurable_celery.local import processes, servers
from pgdurable_celery.store.clients import operations
from tests.support.alternatives import DIRECT
from tests.support.waiting import PATIENCE, until

ROOT = Path(__file__).parents[2]
MARKS = """
CREATE TABLE marks (id bigserial, tag text, note text, at timestamptz DEFAULT clock_timestamp());
CREATE INDEX ON marks (tag);
GRANT ALL ON marks, marks_id_seq TO PUBLIC;
"""


class Site:
    def __init__(self, url):
        self.url = url
        self.parameters = psycopg.conninfo.conninfo_to_dict(url)
        self.durable = Durable(database_url=url)

    def connect(self, **options):
        return psycopg.connect(self.url, **options)

    def rows(self, sql, *params, **options):
        with self.connect(autocommit=True, **options) as connection:
            cursor = connection.execute(sql, params or None)
            return cursor.fetchall() if cursor.description is not None else None

    def value(self, sql, *params, **options):
        return self.rows(sql, *params, **options)[0][0]

    def marks(self, tag):
        return [note for (note,) in self.rows("SELECT note FROM marks WHERE tag = %s ORDER BY id", tag)]

    def open_gate(self, gate):
        self.rows("INSERT INTO marks (tag) VALUES (%s)", f"open {gate}")

    def result(self, graph, *args, **options):
        return self.durable.start(graph, *args, **options).result(PATIENCE)

    def failure(self, graph, *args, **options):
        """A run that fails, and its error."""
        run = self.durable.start(graph, *args, **options)
        return run, error_of(run)

    def start_sql(self, expression, **options):
        return self.durable.get(self.value(f"SELECT df.start({expression})", **options))

    def count(self, status):
        return self.value("SELECT count(*) FROM df.instances WHERE status = %s", status)

    def end_all_runs(self):
        """Without their undo steps, since one that waits would hold its limits through the tests that follow."""
        self.rows(
            """SELECT df._cancel(id, 'its test has ended', false) FROM df.instances
               WHERE status IN ('pending', 'running')"""
        )

    def hurry(self, where="true", *params):
        """Bring forward what waits for its time."""
        self.rows(
            f"""UPDATE df._due SET due_at = now(), ready_at = least(ready_at, now()), written_by = pg_current_xact_id()
                WHERE id IN (SELECT id FROM df._due WHERE due_at > now() AND {where} FOR UPDATE SKIP LOCKED)""",
            *params,
        )

    def health(self):
        """The figures behind the metrics."""
        return self.durable._gateway.ask(operations.health())

    def is_executing(self, text):
        active = """SELECT count(*) FROM pg_stat_activity
            WHERE state = 'active' AND pid <> pg_backend_pid() AND strpos(query, %s) > 0"""
        return self.value(active, text) > 0


def sized(full, quick):
    """`make soak` runs the tests that use this at the size that the manual speaks of."""
    return full if os.environ.get("TEST_SIZE") == "full" else quick


def cli(url, *arguments, **environment):
    return CliRunner().invoke(main, arguments, env={"PGDURABLE_DATABASE_URL": url, **environment})


def insert(tag, note=""):
    return sql(f"INSERT INTO marks (tag, note) VALUES ('{tag}', '{note}') RETURNING note")


def error_of(run):
    with pytest.raises(RunFailed) as raised:
        run.result(PATIENCE)
    return raised.value.error


def rows_about(site, run_ids):
    """The tables of the schema that have a row of any of these runs."""
    columns = """SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'df'
        AND (column_name IN ('instance_id', 'abandoned_by') OR column_name = 'id' AND table_name IN ('_runs', 'instances'))"""
    found = "SELECT FROM df.{} WHERE {} = ANY (%s) LIMIT 1"
    return [table for table, column in site.rows(columns) if site.rows(found.format(table, column), run_ids)]


def by_name(run):
    return {node.result_name: node for node in run.nodes() if node.result_name}


def statuses(run):
    return {name: node.inferred_status for name, node in by_name(run).items()}


def wait_until_running(run, name, timeout=PATIENCE):
    until(lambda: statuses(run)[name] == "running", timeout)


class Fleet(Site):
    def __init__(
        self,
        url,
        redis_url,
        held: contextlib.ExitStack,
        route=DIRECT,
        celery=None,
        transport=None,
        **settings,
    ):
        super().__init__(url)
        self.held, self.redis_url = held, redis_url
        self.folder = held.enter_context(servers.scratch_folder())
        self.prefix = f"pgdurable-test-{secrets.token_hex(4)}:"
        self.celery = {
            **route.celery(redis_url, self.prefix, self.folder),
            "task_routes": {"foreign.*": {"queue": "foreign"}},
            **(celery or {}),
        }
        if route.is_quorum:  # Such a queue has two priorities of its own, and refuses to be given more.
            self.celery.pop("task_queue_max_priority", None)
        self.celery["broker_transport_options"] |= transport or {}
        self.settings = {
            "database_url": route.database_url(url),
            "http_allow": "127.0.0.1",
            "max_result_bytes": 2**20,
            **settings,
        }
        self.app = Celery("client", set_as_current=False)
        self.app.conf.update(self.celery)
        if self.celery["result_backend"] == "django-db":  # Only the workers set Django up.
            self.app.conf.result_backend = None
        self.workers = []
        (self.folder / "heard").touch()
        held.callback(self.flush_broker)

    def environment(self, setup="", root=ROOT, **settings):
        named = {f"PGDURABLE_{key.upper()}": str(given) for key, given in (self.settings | settings).items()}
        return named | {
            "TEST_CELERY": json.dumps(self.celery),
            "TEST_SETUP": setup,
            "TEST_REDIS": self.redis_url,
            "C_FORCE_ROOT": "1",  # Some tests accept pickle, on their private Redis, and CI runs as root.
            "TEST_FOLDER": str(self.folder),
            "PYTHONPATH": str(root),
        }

    def flower(self, *arguments, port=None, **environment):
        """Start `pgdurable flower`, and return its address."""
        port, app = port or processes.free_port(), "tests.support.worker_app"
        log = self.folder / f"flower{port}.log"
        self.held.enter_context(
            processes.flower(app, log, self.environment() | environment, port, *arguments)
        )
        return f"http://127.0.0.1:{port}"

    def worker(
        self, *arguments, app="tests.support.worker_app", setup="", concurrency=4, root=ROOT, **settings
    ):
        """Start one more, with the code in the folder `root`."""
        name = f"w{len(self.workers)}"
        environment = self.environment(setup, root, **settings)
        options = (f"--hostname={name}@test", f"--concurrency={concurrency}", *arguments)
        process = processes.worker(app, self.folder / f"{name}.log", environment, *options, cwd=root)
        self.workers.append(process)
        self.held.callback(process.kill)
        process.start()
        return process

    def restart(self, worker):
        worker.kill()
        worker.start()

    def heard(self, event, **facts):
        """What the workers have written down with these facts. See `hearing`."""
        *lines, _ = (self.folder / "heard").read_text().split("\n")  # The last may be half written.
        notes = (json.loads(line) for line in lines if line.startswith(f'{{"event": "{event}"'))
        return [each for each in notes if facts.items() <= each.items()]

    def is_idle(self):
        """Whether every task that a live process has begun has ended, the slots' loops among them."""
        begun, ended = (Counter(each["pid"] for each in self.heard(event)) for event in ("began", "ended"))
        return not any(psutil.pid_exists(pid) for pid in begun - ended)

    def log(self):
        return "".join(worker.log.read_text(errors="replace") for worker in self.workers)

    def flush_broker(self):
        servers.flush_redis(self.redis_url, self.prefix)
