"""The tasks that random functions call, and what Python makes of such a function."""

import psycopg
from celery import Celery

from pgdurable_celery import current_step

app = Celery("oracle", set_as_current=False)
CALLS = []


class Broke(ValueError):
    pass


class Worse(Broke):
    pass


def _note(*call):
    CALLS.append(repr(call))


@app.task(name="oracle.echo", shared=False)
def echo(given):
    _note("echo", given)
    return given.copy() if isinstance(given, list) else given


@app.task(name="oracle.pair", shared=False)
def pair(a, b):
    _note("pair", a, b)
    return a, b


@app.task(name="oracle.picky", shared=False)
def picky(n):
    _note("picky", n)
    if n % 7 in {5, 6}:
        raise (Worse if n % 7 == 5 else KeyError)(n)
    return n + 1


def record_in(worker_app, durable):
    """Give a worker these tasks, and have them note their calls in its database."""

    def note(*call):
        with psycopg.connect(
            durable.settings.database_url, autocommit=True, prepare_threshold=None
        ) as connection:
            step = current_step()
            connection.execute(
                "INSERT INTO marks (tag, note) VALUES (%s, %s)",
                [step.run_id, f"{step.idempotency_key} {call!r}"],
            )

    globals()["_note"] = note
    for each in (echo, pair, picky):
        worker_app.task(name=each.name, shared=False)(each.run)


def in_python(function, given):
    """Its result or error, and its calls."""
    CALLS.clear()
    try:
        ending = repr(function(**given))
    except Exception as error:  # noqa: BLE001
        ending = f"{type(error).__name__}: {str(error) or type(error).__name__}"
    calls, CALLS[:] = CALLS[:], []
    return ending, calls
