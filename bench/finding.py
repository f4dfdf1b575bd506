"""The part of `make growth` that is about filters and stored schedules. `python -m bench.finding` runs it alone."""

import statistics
import time
import timeit
from datetime import UTC, datetime, timedelta

from bench import cpu
from bench.contenders import celery_worker
from bench.site import sites
from pgdurable_celery import Durable
from tests.support.history import add_ended_runs

RUNS, SCHEDULES = 1_000_000, 100_000
# One run in a hundred has failed, and each of 10,000 customers has a hundred runs.
VARIETY = """
UPDATE df._runs SET tags = jsonb_build_object('customer', ('x' || id)::bit(32)::int % 10000),
    error = CASE WHEN ('x' || id)::bit(32)::int % 100 = 0 THEN '{"type": "Declined", "message": "no"}'::json END;
UPDATE df.instances i SET status = 'failed' FROM df._runs r WHERE r.id = i.id AND r.error IS NOT NULL;
INSERT INTO df._tags SELECT df._tag('customer', tags ->> 'customer'), created_at, id, submitted_by FROM df._runs;
"""


def filters(site, durable):
    add_ended_runs(site.url, RUNS, then=VARIETY)
    long_ago = datetime.now(UTC) - timedelta(seconds=RUNS / 2)
    hour = timedelta(hours=1)
    print(f"\n| Among {RUNS:,} runs | Matches | First page, ms | Count, ms |\n|---|---|---|---|")
    for name, only in {
        "Status": {"status": "failed"},
        "Workflow": {"workflow": "old"},
        "Label": {"label": "00000007"},
        "Tag": {"tags": {"customer": 7}},
        "Tag and status": {"tags": {"customer": 100}, "status": "failed"},
        "Error type": {"error_type": "Declined"},
        "Started in an hour": {"since": long_ago, "until": long_ago + hour},
        "Ended in an hour": {"ended_since": long_ago, "ended_until": long_ago + hour},
        "Top-level": {"top_level": True},
        "Paused": {"paused": True},
        "Part of a key": {"search": "F423"},
    }.items():
        times = (
            statistics.median(timeit.repeat(lambda read=read, only=only: read(**only), number=1, repeat=3))
            for read in (durable.list, durable.count)
        )
        print(
            f"| {name} | {durable.count(**only):,} | {' | '.join(f'{1000 * each:,.0f}' for each in times)} |",
            flush=True,
        )


def schedules(site, durable):
    with celery_worker(site, database_url=site.url):
        alone = cpu.idle_share()
        many = (
            "SELECT count(df.schedule('yearly', '0 0 1 7 *', key => n::text)) FROM generate_series(1, %s) n"
        )
        site.value(many, SCHEDULES)
        while site.value("SELECT count(*) FROM df._schedules WHERE next_tick IS NULL"):
            time.sleep(1)
        site.database.execute("VACUUM ANALYZE")
        beside = cpu.idle_share()
    print(
        f"An idle worker and its database use {alone:.1%} of a core, and {beside:.1%} with {SCHEDULES:,} schedules."
    )


def main(new_site):
    for measure in (filters, schedules):
        with new_site() as site:
            durable = Durable(database_url=site.url)
            durable.migrate()
            measure(site, durable)


if __name__ == "__main__":
    with sites() as made:
        main(made)
