"""What a start costs the app that makes it, and how soon an idle fleet begins one."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg

from bench import cpu
from bench.contenders import celery_worker
from pgdurable_celery import Durable

CLIENTS = 16
#: Each flush of the log takes 10 ms, as with a replica in another zone.
SLOW_FLUSH = "-c commit_delay=10000 -c commit_siblings=0"


def commit_time(site, start):
    """The median, in milliseconds."""

    def client(_):
        with psycopg.connect(site.url, options=SLOW_FLUSH) as connection:
            for _ in range(50):
                connection.execute("INSERT INTO steps VALUES (0)")
                start(connection)
                began = time.perf_counter()
                connection.commit()
                yield time.perf_counter() - began

    with ThreadPoolExecutor(CLIENTS) as threads:
        times = threads.map(lambda number: list(client(number)), range(CLIENTS))
        return 1000 * statistics.median(each for own in times for each in own)


def main(new_site):
    with new_site() as site:
        durable = Durable(database_url=site.url)
        durable.migrate()
        with celery_worker(site, database_url=site.url):
            waits = []
            for number in range(60):
                time.sleep(0.2 + number / 997)  # Out of step with any poll.
                waits.append(
                    site.time(lambda: site.value("SELECT df.start('INSERT INTO steps VALUES (0)')"), 1)
                )
            waits = waits[10:]
            print(
                f"An idle fleet has done the first step of a start from SQL in {statistics.median(waits):.3f} s, "
                f"and at most {max(waits):.3f} s. It uses {cpu.idle_share():.1%} of a core."
            )
        plain = commit_time(site, lambda _: None)
        starting = commit_time(site, lambda connection: durable.start("SELECT 1", connection=connection))
        print(
            f"With {CLIENTS} clients and a flush of 10 ms, a commit takes {plain:.0f} ms, "
            f"and {starting:.0f} ms with a start in it."
        )
