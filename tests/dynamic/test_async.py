"""`async def` tasks, and the client for asyncio."""

import asyncio
import inspect

import psycopg
from celery import Celery

from pgdurable_celery import AsyncDurable, AsyncRun, Durable, Run, child, map_, ref, sleep, task
from pgdurable_celery.testing import Harness
from tests.support import tasks


def test_a_slot_awaits_all_its_tasks_on_one_loop(fleet):
    results = fleet.result(map_(list(range(12)), task("awaiting", ref("item"))))

    assert [each[:2] for each in results] == [[item, "00000002"] for item in range(12)]
    assert len({(pid, loop) for *_, pid, loop in results}) == len({pid for *_, pid, _ in results})


def test_autoretry_and_soft_time_limits_see_inside_it(fleet, tag):
    assert fleet.result(task("awaiting_retries", tag), attempts=1) == "third time"
    assert fleet.failure(task("awaiting_too_long", tag + "2"), attempts=1)[1].type == "SoftTimeLimitExceeded"
    assert fleet.marks(tag + "2") == ["cleaned up"]


LEAVING = """
import asyncio
from tests.support.tasks import write_mark
kept, timers, go = [], {}, asyncio.Event()

async def later(note):
    await go.wait()
    write_mark("woke", note)

@app.task(name="leave")
async def leave(note, fails):
    kept.append(asyncio.create_task(later(note)))
    timers[note] = asyncio.get_running_loop().call_later(3600, write_mark, "woke", note)
    await asyncio.gather(later(note), boom()) if fails else None

async def boom():
    raise ValueError("on purpose")

@app.task(name="wake")
async def wake():
    go.set()
    await asyncio.wait(kept)
    return [note for note, timer in timers.items() if not timer.cancelled()]
"""


def test_what_a_failed_task_has_left_on_the_loop_is_cancelled(own_fleet):
    fleet = own_fleet()
    fleet.worker(setup=LEAVING, concurrency=1)
    fleet.result(task("leave", "a client's", False))
    fleet.failure(task("leave", "the failed task's", True), attempts=1)
    assert fleet.result(task("wake")) == fleet.marks("woke") == ["a client's"]


def test_the_harness_awaits_follows_graphs_and_knows_names(site):
    app = Celery(set_as_current=False)
    for each in (tasks.awaiting, tasks.count_down):
        app.task(name=each.name, shared=False)(inspect.unwrap(each.run))
    durable = Durable(app, database_url=site.url)
    durable.workflow("launch", task("count_down", ref("input")))
    with Harness.around(durable) as harness:
        run = harness.run(child("launch", 3).named("said") >> task("awaiting", ref("said")))
        assert run.result()[0] == "lift-off"


def test_it_has_every_method_of_the_blocking_client():
    declarations = {"aio", "workflow", "function", "on_end"}
    for blocking, awaited in ((Run, AsyncRun), (Durable, AsyncDurable)):
        for name in {name for name in dir(blocking) if not name.startswith("_")} - declarations:
            is_awaited = inspect.isasyncgenfunction if name == "stream" else inspect.iscoroutinefunction
            assert is_awaited(getattr(awaited, name)), name
            assert not inspect.iscoroutinefunction(getattr(blocking, name)), name


def test_it_reads_through_an_asynchronous_default_connection(site):
    async def read():
        async with await psycopg.AsyncConnection.connect(site.url) as connection:
            durable = Durable(database_url=site.url, connection=connection).aio
            run = await durable.start(sleep(1))
            return (
                [each.node_type for each in await run.nodes()],
                await run.waits(),
                await durable.list() == [run],
            )

    assert asyncio.run(read()) == (["SLEEP"], [], True)
