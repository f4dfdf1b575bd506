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
WARM_UP, WINDOW = 10, 20
COUNTS = """
SELECT extract(epoch FROM clock_timestamp())::float, (SELECT count(*) FROM df._attempts), xact_commit + xact_rollback,
    blks_hit + blks_read FROM pg_stat_database WHERE datname = current_database()"""


def measure(site, slots, seconds):
    durable = Durable(database_url=site.url)
    durable.migrate()
    with contextlib.ExitStack() as held:
        url = Route(pooler_port=held.enter_context(pgbouncer(site.url))).database_url(site.url)
        for count in slots:
            held.enter_context(
                celery_worker(site, f"--concurrency={count}", "--without-mingle", database_url=url)
            )
        runs = int(sum(slots) * (2 + (WARM_UP + WINDOW) / (10 * seconds)))  # Enough to outlast the window.
        durable.start_many(seq(*[task("nap", seconds)] * 10), range(runs))
        time.sleep(WARM_UP)
        with cpu.spent() as by_part:
            before = site.database.execute(COUNTS).fetchone()
            time.sleep(WINDOW)
            after = site.database.execute(COUNTS).fetchone()
    taken, steps, commits, pages = (last - first for first, last in zip(before, after, strict=True))
    return [
        f"{steps / taken:.0f}",
        f"{steps * seconds / (sum(slots) * taken):.0%}",
        f"{1000 * by_part['PostgreSQL'] / steps:.2f}",
        f"{commits / steps:.1f}",
        f"{pages / steps:.0f}",
        f"{1000 * (by_part['Worker'] + by_part['Pool children']) / steps:.2f}",
        f"{(by_part.total() - by_part['Client']) / taken:.2f}",
    ]


@click.command()
@click.option("--step", "steps", multiple=True, default=[0.2, 1.0], help="The seconds that each step sleeps.")
def main(steps):
    columns = [
        "Steps a second",
        "Slots busy",
        "PostgreSQL, ms a step",
        "Commits",
        "Pages",
        "Python, ms",
        "Cores in use",
    ]
    print(f"| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    with sites() as new_site:
        for seconds in steps:
            for name, slots in FLEETS.items():
                with new_site() as site:
                    print(
                        f"| {name}, steps of {seconds:g} s | {' | '.join(measure(site, slots, seconds))} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
