"""What a step costs the database, counted from libpq's own trace of a slot's connection."""

import contextlib
import re

import pytest
from celery import signals

from pgdurable_celery import seq, task
from pgdurable_celery.worker.slot import attempts
from tests.proof.stage import Stage

#: With a slice of a microsecond, every step outlasts it.
QUICK, SLOW = 3600, 1e-6


def cost_of(stage, steps, log):
    """The transactions and the statements of one run, apart from the client's start."""
    slot = stage.slots[0]
    stage.start(stage.client.workflow(f"{steps} steps {log.name}", seq(*[task("work", 1)] * steps)))
    with slot.connections.session() as session:
        connection = session.connection.pgconn
    with log.open("w") as file:
        connection.trace(file.fileno())
        slot.step()
        while slot.loop:
            slot.step()
        connection.untrace()
    assert stage.run.status() == "completed"
    said = log.read_text()
    return len(re.findall(r"ReadyForQuery\s+I", said)), len(re.findall(r"\tF\t\d+\t(?:Execute|Query)", said))


@pytest.mark.parametrize(
    ("run_ahead", "of_two_steps", "of_ten_more"),
    [(QUICK, (4, 15), (10, 10)), (SLOW, (4, 20), (10, 70))],
    ids=["quick", "slow"],
)
def test_commits_and_statements(site, tmp_path, monkeypatch, run_ahead, of_two_steps, of_ten_more):
    monkeypatch.setattr(attempts, "_FRESH", 3600)  # Or a slow machine would ask again before a step.
    # With a handler that another test has left, each result would go to the backend too.
    monkeypatch.setattr(signals.before_task_publish, "receivers", [])
    with contextlib.closing(Stage(site, run_ahead)) as stage:
        monkeypatch.setattr(
            stage.slots[0].backlog, "exists", lambda: False
        )  # There is no main process to say so.
        cost_of(stage, 10, tmp_path / "warming")
        short, long = (cost_of(stage, steps, tmp_path / f"{steps}") for steps in (2, 12))
    assert (short, tuple(more - less for less, more in zip(short, long, strict=True))) == (
        of_two_steps,
        of_ten_more,
    )
