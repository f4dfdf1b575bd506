"""Each contender starts its workers, and yields a function that submits one run of a shape."""

import contextlib
import functools
import itertools
import multiprocessing
import os
import secrets
import sys

from celery import Celery, chain, group

from bench import step
from pgdurable_celery import Durable, Limit, join, ref, seq, sql, task
from pgdurable_celery.local import processes


def celery_worker(site, *arguments, **settings):
    environment = site.environment | {
        f"PGDURABLE_{name.upper()}": str(given) for name, given in settings.items()
    }
    options = (f"--concurrency={step.SLOTS}", "--loglevel=WARNING", *arguments)
    command = [sys.executable, "-m", "celery", "-A", "bench.celery_app", "worker", *options]
    name = f"{secrets.token_hex(4)}@bench"
    with Celery(broker=site.redis_url, set_as_current=False) as app:
        ping = functools.partial(app.control.ping, [name], timeout=0.2, limit=1)
        command.append(f"--hostname={name}")
        return processes.Process(command, site.folder / f"{name}.log", is_ready=ping, environment=environment)


@contextlib.contextmanager
def fleet(site, *arguments, **settings):
    with contextlib.ExitStack() as held:
        held.enter_context(celery_worker(site, *arguments, **settings))
        if site.environment.get("BENCH_OWN_QUEUE"):
            held.enter_context(celery_worker(site, *arguments, "--queues=own", **settings))
        yield


def in_app(variable, contender):
    """The contender, in an app that bench/celery_app.py sets up differently."""

    def start(site):
        site.environment[variable] = "1"
        return contender(site)

    return start


def node_of(kind, seconds=None):
    statement = (
        f"INSERT INTO steps SELECT $input FROM pg_sleep({seconds})"
        if seconds
        else "INSERT INTO steps VALUES ($input)"
    )
    node = sql(statement) if kind == "sql" else task("insert", ref("input"))
    return node.limit(Limit("roomy", concurrency=100)) if kind == "limited" else node


@contextlib.contextmanager
def ours(site, kind, *arguments, **settings):
    durable, node = Durable(database_url=site.url), node_of(kind, site.environment.get("BENCH_STEP_SECONDS"))
    durable.migrate()
    for name, widths in step.SHAPES.items():
        durable.workflow(name, seq(*(node if width == 1 else join(*[node] * width) for width in widths)))
    with fleet(site, *arguments, database_url=site.url, **settings):
        yield lambda shape, run: durable.workflows[shape].start(run)


@contextlib.contextmanager
def own_graphs(site):
    """Each run's arguments are in its graph, as they are in a canvas that `from_canvas` has converted."""
    durable, numbers = Durable(database_url=site.url), itertools.count()
    durable.migrate()

    def submit(shape, _):
        node = task("insert", next(numbers))
        durable.start(seq(*(node if width == 1 else join(*[node] * width) for width in step.SHAPES[shape])))

    with fleet(site, database_url=site.url):
        yield submit


@contextlib.contextmanager
def plain_celery(site, send):
    with (
        Celery(broker=site.redis_url, backend=site.redis_url, set_as_current=False) as app,
        fleet(site),
    ):
        if site.environment.get("BENCH_OWN_QUEUE"):
            app.conf.task_routes = {"insert": {"queue": "own"}}
        yield functools.partial(send, app)
        # Or each result would unsubscribe when it is collected, perhaps after Redis has stopped.
        app.backend.result_consumer.subscribed_to.clear()


@contextlib.contextmanager
def adopted(site):
    with (
        Celery(broker=site.redis_url, backend=site.redis_url, set_as_current=False) as app,
        contextlib.ExitStack() as held,
    ):
        Durable(app, database_url=site.url, adopt=["insert"]).migrate()
        held.enter_context(fleet(site, database_url=site.url, adopt="*"))
        yield functools.partial(as_canvas, app)
        app.backend.result_consumer.subscribed_to.clear()


def as_canvas(app, shape, run):
    one = app.signature("insert", [run], immutable=True)
    if shape == "single":
        one.delay()
        return
    stages = (
        one.clone() if width == 1 else group(one.clone() for _ in range(width))
        for width in step.SHAPES[shape]
    )
    chain(*stages, app=app).apply_async()


def as_chords(app, shape, run):
    """The messages of `run_ahead=0` with no state kept, which is the limit for that setting."""
    app.send_task("next_chord", [run, step.SHAPES[shape]], ignore_result=True)


@contextlib.contextmanager
def dbos(site):
    from dbos import DBOSClient  # noqa: PLC0415 - an extra

    command, log = [sys.executable, "-m", "bench.dbos_app"], site.folder / "dbos.log"
    worker = processes.Process(
        command, log, is_ready=lambda: " ready." in worker.output(), environment=site.environment
    )
    with worker:
        client = DBOSClient(system_database_url=site.url)
        yield lambda shape, run: client.enqueue({"queue_name": "runs", "workflow_name": "run"}, run, shape)
        client.destroy()


@contextlib.contextmanager
def absurd(site):
    import absurdctl  # noqa: PLC0415 - an extra
    from absurd_sdk import Absurd  # noqa: PLC0415

    site.database.execute(absurdctl.BUNDLED_SCHEMA_SQL)
    client, command = Absurd(site.url), [sys.executable, "-m", "bench.absurd_app"]
    client.create_queue()
    with contextlib.closing(client), contextlib.ExitStack() as held:
        for number in range(step.SLOTS):
            log = site.folder / f"absurd {secrets.token_hex(4)} {number}.log"
            is_ready = functools.partial(lambda log: " ready." in log.read_text(), log)
            held.enter_context(
                processes.Process(command, log, is_ready=is_ready, environment=site.environment)
            )
        yield lambda shape, run: client.spawn("run", run, queue="default")


def _insert_many(run, count):
    for _ in range(count):
        step.insert(run)


@contextlib.contextmanager
def no_engine(site):
    """Four processes that insert, with no order kept between a wide run's steps."""
    with multiprocessing.get_context("fork").Pool(step.SLOTS, os.environ.update, [site.environment]) as pool:

        def submit(shape, run):
            steps = sum(step.SHAPES[shape])
            for first in range(0, steps, 50):
                pool.apply_async(_insert_many, (run, min(50, steps - first)))

        yield submit


CONTENDERS = {
    "canvas": functools.partial(plain_celery, send=as_canvas),
    "adopted": adopted,
    "sql": functools.partial(ours, kind="sql"),
    "tasks": functools.partial(ours, kind="task"),
    "tasks, a graph for each run": own_graphs,
    "tasks, each with a limit": functools.partial(ours, kind="limited"),
    "sql, run_ahead=0": functools.partial(ours, kind="sql", run_ahead=0),
    "tasks, run_ahead=0": functools.partial(ours, kind="task", run_ahead=0),
    "bare chords": functools.partial(plain_celery, send=as_chords),
    "canvas, production": in_app("BENCH_PRODUCTION", functools.partial(plain_celery, send=as_canvas)),
    "tasks, production": in_app("BENCH_PRODUCTION", functools.partial(ours, kind="task")),
    "canvas, own queue": in_app("BENCH_OWN_QUEUE", functools.partial(plain_celery, send=as_canvas)),
    "tasks, own queue": in_app("BENCH_OWN_QUEUE", functools.partial(ours, kind="task")),
    "absurd": absurd,
    "dbos": dbos,
    "no engine": no_engine,
}
#: An Absurd task has no parallel steps.
ONLY_SEQUENCES = {"absurd"}


def baseline(name):
    """Canvas, in the same app."""
    alike = "canvas," + name.partition(",")[2]
    return alike if alike in CONTENDERS else "canvas"
