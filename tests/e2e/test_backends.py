"""Result backends other than Redis."""

import sqlite3

import pytest

from pgdurable_celery import seq, task
from tests.support.waiting import PATIENCE, until


@pytest.mark.parametrize(
    ("backend", "tables"),
    [
        ("db+sqlite:///{}/results", ["celery_taskmeta"]),
        ("django-db", ["django_celery_results_taskresult", "django_celery_results_chordcounter"]),
    ],
)
def test_no_step_polls_a_backend_or_leaves_a_row_in_it(own_fleet, run_ahead, backend, tables, tag):
    fleet = own_fleet(run_ahead=run_ahead)
    fleet.celery["result_backend"] = backend.format(fleet.folder)
    fleet.worker(setup="app.tasks['mark'].track_started = True", concurrency=1)
    abandoned = fleet.durable.start(task("gated", tag) & task("gated", tag))
    until(lambda: fleet.marks(tag))
    abandoned.cancel()
    fleet.open_gate(tag)
    run = fleet.durable.start(
        seq(task("mark", "watched"), task("flaky", "retried", 1), "SELECT 1", task("echo", 5))
    )
    assert run.result(PATIENCE) == 5
    assert fleet.heard("received", task="celery.chord_unlock") == []
    with sqlite3.connect(fleet.folder / "results") as results:
        assert results.execute(f"SELECT task_id, status FROM {tables[0]}").fetchall() == [
            (str(run.attempts()[0].task_id), "SUCCESS")
        ]
        assert not any(results.execute(f"SELECT * FROM {table}").fetchall() for table in tables[1:])
