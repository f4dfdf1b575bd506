"""`make fleet`: how busy many slots stay behind PgBouncer, and what a step costs the database beside one worker's."""

import contextlib
import time

import click

from bench import cpu
from bench.contenders import celery_worker
from bench.site import sites
from pgdurable_celery import Durable, seq, task
from tests.support.alternatives import Route, pgbouncer

FLEETS = {"1 worker, 13 slots": [13], "16 workers, 200 slots": [13, 12] * 8}
COLUMNS = ["Steps a second", "Slots busy", "PostgreSQL, ms", "Commits", "Pages", "Python, ms", "Cores in use"]
WARM_UP, WINDOW = 20, 20
COUNTS = """
SELECT extract(epoch FROM clock_timestamp())::float, xact_commit + xact_rollback, blks_hit + blks_read
FROM pg_stat_database WHERE datname = current_database()"""
# A step is taken to have slept just before it ended. One that crosses an end of the window counts in part.
SECONDS_ASLEEP = """
SELECT sum(greatest(least(at, %(last)s) - greatest(at - %(seconds)s, %(first)s), 0))
FROM df._attempts, LATERAL (SELECT extract(epoch FROM ended_at)::float) t(at)"""


@contextlib.contextmanager
def fleet(site, slots):
    with pgbouncer(site.url, idle_timeout=600) as port, contextlib.ExitStack() as workers:
        url = Route(pooler_port=port).database_url(site.url)
        for count in slots:
            options = (f"--concurrency={count}", "--without-mingle", "--without-gossip")
            workers.enter_context(celery_worker(site, *options, database_url=url))
        yield


def measure(site, durable, slots, seconds):
    flow = durable.workflow(f"naps of {seconds}", seq(*[task("nap", seconds)] * 10))
    for _ in range(slots):  # Spread out, or all the slots would want the two cores at the same moment.
        flow.start()
        time.sleep(seconds / slots)
    flow.start_many(range(int(slots / seconds * (WARM_UP + WINDOW) / 10) + slots))  # They outlast the window.
    time.sleep(WARM_UP)
    with cpu.spent() as by_part:
        before = site.database.execute(COUNTS).fetchone()
        time.sleep(WINDOW)
        after = site.database.execute(COUNTS).fetchone()
    time.sleep(seconds + 1)
    window = {"first": before[0], "last": after[0], "seconds": seconds}
    steps = site.database.execute(SECONDS_ASLEEP, window).fetchone()[0] / seconds
    durable.cancel(workflow=flow)
    taken, commits, pages = (last - first for first, last in zip(before, after, strict=True))
    return [
        f"{steps / taken:.0f}",
        f"{steps * seconds / (slots * taken):.0%}",
        f"{1000 * by_part['PostgreSQL'] / steps:.1f}",
        f"{commits / steps:.1f}",
        f"{pages / steps:.0f}",
        f"{1000 * (by_part['Worker'] + by_part['Pool children']) / steps:.1f}",
        f"{(by_part.total() - by_part['Client']) / taken:.1f}",
    ]


@click.command()
@click.option("--step", "steps", multiple=True, default=[0.2, 4.0], help="The seconds that each step sleeps.")
def main(steps):
    print(f"| | {' | '.join(COLUMNS)} |\n|---|{'---|' * len(COLUMNS)}")
    with sites() as new_site:
        for name, slots in FLEETS.items():
            with new_site() as site:
                durable = Durable(database_url=site.url)
                durable.migrate()
                with fleet(site, slots):
                    for seconds in steps:
                        cells = measure(site, durable, sum(slots), seconds)
                        print(f"| {name}, steps of {seconds:g} s | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
