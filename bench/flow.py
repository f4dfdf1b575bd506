"""The part of `make growth` that is about limits and fairness. `python -m bench.flow` runs it alone."""

import time

from bench import cpu
from bench.contenders import celery_worker, node_of
from bench.site import sites
from pgdurable_celery import Durable, Limit, ref, seq

STEP = node_of("sql")
MANY, KEYS = 100_000, 10_000


def rate(site, durable):
    flow = durable.workflow("rated", STEP.limit(Limit("rate", rate="100/s")))
    site.time(lambda: flow.start_many(range(2000)), 2000)
    times = [at.timestamp() for (at,) in site.database.execute("SELECT at FROM steps ORDER BY at")]
    whole, fullest = 1000 / (times[1500] - times[500]), 100 / min(map(float.__sub__, times[100:], times))
    print(
        f"A limit of 100/s: {whole:.1f} a second over ten seconds, and {fullest:.1f} at the most.", flush=True
    )


def backlog(site, durable):
    flow = durable.workflow("fair", STEP, fair_by=ref("input"))
    for _ in range(MANY // 5000):
        flow.start_many([0] * 5000)
    waits = []
    for tenant in range(1, 6):
        began = time.perf_counter()
        flow.start(tenant).wait()
        waits.append(time.perf_counter() - began)
    left = site.value("SELECT count(*) FROM df.instances WHERE status = 'pending'")
    print(f"A tenant's one run, behind another's {left:,}, ends within {max(waits):.2f} s.", flush=True)


def waiters(site, durable):
    ten = durable.workflow("ten", seq(*[STEP] * 10))

    def measure():
        step = min(site.time(lambda: ten.start_many(range(300)), 3000) for _ in range(3)) / 3
        return f"a step takes {step:.2f} ms, and an idle fleet {cpu.idle_share():.1%} of a core"

    alone = measure()
    durable.set_limit("keyed", concurrency=0)
    flow = durable.workflow("keyed", seq(STEP, STEP).limit(Limit("keyed", concurrency=1, per=ref("input"))))
    for _ in range(MANY // KEYS):
        flow.start_many(range(KEYS))
    while site.value("SELECT count(*) FROM df._due WHERE blocked_on IS NOT NULL") < MANY:
        time.sleep(2)
    site.database.execute("VACUUM ANALYZE")
    print(
        f"With nothing waiting, {alone}. With {MANY:,} runs waiting on {KEYS:,} keys, {measure()}.",
        flush=True,
    )


def main(new_site):
    for measure in (rate, waiters, backlog):
        with new_site() as site:
            durable = Durable(database_url=site.url)
            durable.migrate()
            with celery_worker(site, database_url=site.url):
                measure(site, durable)


if __name__ == "__main__":
    with sites() as made:
        main(made)
