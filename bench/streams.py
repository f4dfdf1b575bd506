"""How fast a task can emit, how soon a reader sees an event, and what idle readers cost."""

import asyncio
import statistics
import time

from bench import cpu
from bench.contenders import celery_worker
from pgdurable_celery import Durable, task, wait_for_signal

EVENTS, READERS = 100_000, 1000


def delays(run):
    return [time.time() - each.data for each in run.stream()]


async def beside_idle_readers(durable):
    async def read(run):
        return [each async for each in run.stream()]

    idle = await durable.aio.start_many(wait_for_signal("never"), range(READERS))
    readers = [asyncio.create_task(read(run)) for run in idle]
    while await durable.aio.count(status="pending"):
        await asyncio.sleep(0.5)
    with cpu.spent() as by_part:
        await asyncio.sleep(5)
    seen = await asyncio.to_thread(delays, durable.start(task("emit_times", 200, 0.037)))
    for each in readers:
        each.cancel()
    return seen, (by_part["Client"] + by_part["PostgreSQL"]) / 5


def main(new_site):
    with new_site() as site:
        durable = Durable(database_url=site.url)
        durable.migrate()
        with celery_worker(site, database_url=site.url):
            durable.start(task("emit_times", 10, 0)).wait()  # Warm up.
            began = time.perf_counter()
            count = len(delays(durable.start(task("emit_times", EVENTS, 0))))
            print(
                f"One task emitted, and one reader read, {count / (time.perf_counter() - began):,.0f} events a second."
            )
            seen, share = asyncio.run(beside_idle_readers(durable))
            print(
                f"Beside {READERS:,} idle readers, an event was seen after {statistics.median(seen):.3f} s, and at most "
                f"{max(seen):.3f} s. While all were idle, their process and PostgreSQL used {share:.1%} of a core."
            )
