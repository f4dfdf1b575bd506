"""`make growth`: what a step costs at ten times the size, and memory and fairness."""

import functools
import json
import statistics
import time

import psutil
import psycopg
from celery import Celery

from bench import finding, guest
from bench import flow as flow_control
from bench.contenders import celery_worker, node_of
from bench.site import sites
from pgdurable_celery import Durable, join, loop, map_, race, ref, seq, sleep, steps, wait_for_signal
from pgdurable_celery.graph.envelope import to_envelope
from tests.support.history import add_ended_runs

STEP = node_of("sql")
TEN = seq(*[STEP] * 10)


def signalled(name):
    """A step that sends a signal, and then the wait for it."""
    return seq(
        f"INSERT INTO steps SELECT 0 FROM df.signal('{{sys_instance_id}}', '{name}')", wait_for_signal(name)
    )


def races_for_one_signal(size):
    races = map_(range(size), race(wait_for_signal("go"), sleep(600)) >> STEP, concurrency=size)
    return races & "SELECT df.signal('{sys_instance_id}', 'go')"


#: The smaller size, and the graph with so many steps.
SHAPES = {
    "steps in a sequence": (499, lambda size: seq(*[STEP] * size)),
    "branches": (999, lambda size: join(*[STEP] * size)),
    "map items": (5000, lambda size: map_(range(size), STEP)),
    "steps in a map of two-step items": (1000, lambda size: map_(range(size // 2), seq(STEP, STEP))),
    "map items that race": (1000, lambda size: map_(range(size), race(STEP, sleep(600)))),
    "map items inside one race": (500, lambda size: race(map_(range(size), STEP), sleep(600))),
    "races that one signal ends": (500, races_for_one_signal),
    "signal names in a sequence": (249, lambda size: seq(*(signalled(str(n)) for n in range(size)))),
    "map items that wait in turn": (249, lambda size: map_(range(size), signalled("go"), concurrency=1)),
    "loop iterations": (1000, lambda size: loop(STEP, ref("loop.index") < size - 1, min_interval=0)),
}


def seconds(call):
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def cost_of_runs(site, durable, graph, runs, each):
    """Milliseconds for each step."""
    flow = durable.workflow(f"flow {len(durable.workflows)}", graph)
    taken = site.time(lambda: flow.start_many(range(runs)), runs * each)
    while site.value("SELECT count(*) FROM df._due"):
        time.sleep(0.1)
    return 1000 * taken / (runs * each)


def children(worker):
    """Megabytes resident in the largest pool child."""
    return max(child.memory_info().rss for child in psutil.Process(worker.pid).children()) / 1e6


def compare(name, size, cost):
    """In interleaved rounds, since a machine's speed drifts from one minute to the next."""
    rounds = [(cost(size), cost(10 * size)) for _ in range(3)]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    least, ratio, most = sorted(then / first for first, then in rounds)
    cells = f"{size:,} | {small:.2f} | {large:.2f} | {ratio:.2f}× ({least:.2f} to {most:.2f})"
    print(f"| {name} | {cells} |", flush=True)


def sizes(site, durable):
    cost = functools.partial(cost_of_runs, site, durable)
    print("\n| Ten times the | From | ms a step | then | Ratio (range) |\n|---|---|---|---|---|")
    for name, (smaller, build) in SHAPES.items():
        compare(name, smaller, lambda size, build=build: cost(build(size), 1, size))
    compare("runs queued", 300, lambda runs: cost(TEN, runs, 10))


def history(new_site):
    def cost(size):
        site = by_size[size]
        durable = Durable(database_url=site.url)
        with celery_worker(site, database_url=site.url):
            cost_of_runs(site, durable, TEN, 20, 10)  # Warm up.
            site.database.execute("CHECKPOINT")  # The worst time: each page is next logged whole.
            return cost_of_runs(site, durable, TEN, 300, 10)

    with new_site() as small, new_site() as large:
        by_size = {100_000: small, 1_000_000: large}
        for size, site in by_size.items():
            Durable(database_url=site.url).migrate()
            add_ended_runs(site.url, size)
        compare("ended runs", 100_000, cost)


def old_snapshot(site, durable):
    cost = functools.partial(cost_of_runs, site, durable, TEN)
    with psycopg.connect(site.url) as report:
        before = cost(300, 10)
        report.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        first, _, later = (cost(runs, 10) for runs in (400, 1600, 300))
    print(
        f"A step: {before:.2f} ms; under an old snapshot, {first:.2f} ms in the first 4,000 and {later:.2f} ms after 20,000."
    )


def turns(count: int):
    total = 0
    for each in range(count):
        total += each
        steps.sql("INSERT INTO steps VALUES (0)")
    return total


def long_function(site, durable):
    run = durable.function(turns)
    site.time(lambda: run.delay(100_000), 100_000)
    tenths = """SELECT extract(epoch FROM max(at) - min(at)) / 10 FROM (SELECT at, ntile(10) OVER (ORDER BY at) FROM steps) s
        GROUP BY ntile ORDER BY ntile"""
    costs = ", ".join(f"{each:.2f}" for (each,) in site.database.execute(tenths))
    rows = site.value(
        "SELECT count(*) FROM df._attempts WHERE instance_id = %s", durable.list(workflow=run)[0].id
    )
    print(
        f"A function's loop of 100,000 turns, in ms a turn for each tenth: {costs}. It keeps {rows} attempts."
    )


def start_deep(site, durable):
    """As SQL nests a sequence: 243 stages, with a join of 39 at each."""
    graph = stage = json.loads(to_envelope(join(*["SELECT 1"] * 39)))
    for _ in range(242):
        graph = {"node_type": "THEN", "left_node": graph, "right_node": stage}
    return durable.get(site.value("SELECT df.start(%s)", json.dumps(graph)))


def reading(site, name, run):
    run.result()
    reads = {
        "nodes()": run.nodes,
        "explain()": run.explain,
        "df.instance_nodes": lambda: site.database.execute("SELECT * FROM df.instance_nodes(%s)", [run.id]),
        "df.explain": lambda: site.value("SELECT df.explain(%s)", run.id),
    }
    timed = (
        f"{how} {statistics.median(seconds(read) for _ in range(3)):.2f} s" for how, read in reads.items()
    )
    print(f"On {len(run.nodes()):,} nodes, {name}: {', '.join(timed)}.")


def fairness(site, durable):
    runs = durable.start_many(loop("SELECT 1", min_interval=0), range(8))
    time.sleep(1)
    with Celery(broker=site.redis_url, set_as_current=False) as app:
        waits = [site.time(lambda: app.send_task("insert", [0]), 1) for _ in range(5)]
    print(f"A plain task behind 8 endless loops on 4 slots starts within {max(waits):.2f} s.")
    for run in runs:
        run.cancel()


def main():
    with sites() as new_site, new_site() as site:
        durable = Durable(database_url=site.url)
        durable.migrate()
        with celery_worker(site) as worker, Celery(broker=site.redis_url, set_as_current=False) as app:
            site.time(lambda: [app.send_task("insert", [0]) for _ in range(100)], 100)
            plain = children(worker)
        with celery_worker(site, database_url=site.url) as worker:
            held = []
            for runs in (1000, 9000):
                cost_of_runs(site, durable, TEN, runs, 10)
                held.append(children(worker))
            print(
                f"A child: {plain:.0f} MB in plain Celery; {held[0]:.0f} MB after 10,000 steps, {held[1]:.0f} MB after 100,000."
            )
            fairness(site, durable)
            old_snapshot(site, durable)
        with celery_worker(site, "--concurrency=40", database_url=site.url):
            slow = join(*["INSERT INTO steps SELECT 0 FROM pg_sleep(2)"] * 40)
            site.time(lambda: durable.start(slow), 40)  # Each process connects.
            print(f"40 branches of 2 s on 40 slots: {site.time(lambda: durable.start(slow), 40):.2f} s.")
        with new_site() as fresh:
            durable = Durable(database_url=fresh.url)
            durable.migrate()
            with celery_worker(fresh, database_url=fresh.url):
                reading(fresh, "balanced", durable.start(seq(*[STEP] * 5000), 0))
                reading(fresh, "deep", start_deep(fresh, durable))
                reading(fresh, "wide", durable.start(join(*[STEP] * 9999), 0))
                sizes(fresh, durable)
                long_function(fresh, durable)
        history(new_site)
        flow_control.main(new_site)
        finding.main(new_site)
        guest.main(new_site)


if __name__ == "__main__":
    main()
