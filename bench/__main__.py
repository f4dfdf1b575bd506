import os
import statistics
import time
from collections import defaultdict

import click

from bench import cpu, step, streams
from bench.contenders import CONTENDERS, ONLY_SEQUENCES, baseline
from bench.site import sites

#: Shape, runs submitted at once, and how often in a round.
WORK = {
    "300 x 10 in sequence": ("sequence", 300, 1),
    "one run, idle fleet": ("sequence", 1, 15),
    "join of 1,000": ("wide", 1, 1),
    "300 x (1, 5, 1)": ("fan", 300, 1),
    "2,000 single calls": ("single", 2000, 1),
}


def measure(site, submit, shape, runs, repeats):
    def once():
        time.sleep(0.05 if repeats > 1 else 0.5)  # For whatever follows the last step to end.
        return site.time(lambda: [submit(shape, run) for run in range(runs)], runs * sum(step.SHAPES[shape]))

    return statistics.median(once() for _ in range(repeats))


def print_table(columns, rows):
    print(f"\n| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def speed(seconds, of_canvas):
    if not seconds:
        return ""
    ratio = statistics.median(a / b for a, b in zip(of_canvas, seconds, strict=True))
    return f"{ratio:.2f}× ({1000 * statistics.median(seconds):,.0f} ms)"


def cost(rounds, work, part):
    shape, runs, repeats = WORK[work]
    steps = sum(step.SHAPES[shape]) * runs * repeats
    return f"{1000 * statistics.median(each[part] for each in rounds) / steps:.2f}"


def writes(site, name):
    """Rows and WAL for a step, in a turn of their own, since a backend reports its rows only as it leaves."""
    shape, runs, _ = next(iter(WORK.values()))
    with CONTENDERS[name](site) as submit:
        measure(site, submit, shape, 20, 1)
        before = site.value("SELECT pg_current_wal_insert_lsn()")
        measure(site, submit, shape, runs, 1)
        time.sleep(0.5)
        wal = site.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", before)
    site.database.execute(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity "
        "WHERE datname = current_database() AND pid <> pg_backend_pid()"
    )
    rows = site.value(
        "SELECT coalesce(sum(n_tup_ins + n_tup_upd + n_tup_del), 0) FROM pg_stat_user_tables WHERE relname <> 'steps'"
    )
    steps = sum(step.SHAPES[shape])
    return [f"{rows / (steps * (runs + 20)):.1f}", f"{wal / (1000 * steps * runs):.2f}"]


def slow_steps(site, name):
    """What a step of 0.3 s costs the database, with the run's share and all that the workers ask meanwhile."""
    site.environment["BENCH_STEP_SECONDS"] = "0.3"
    runs, position = (
        12,
        "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint, pg_current_wal_insert_lsn() - '0/0'",
    )
    steps = runs * len(step.SHAPES["sequence"])
    with CONTENDERS[name](site) as submit:
        measure(site, submit, "sequence", step.SLOTS, 1)
        before = site.database.execute(position).fetchone()
        with cpu.spent() as by_part:
            seconds = measure(site, submit, "sequence", runs, 1)
            time.sleep(0.2)
        commits, wal = (
            b - a for a, b in zip(before, site.database.execute(position).fetchone(), strict=True)
        )
    own = 0 if name.startswith("sql") else 1  # A task's insert is a commit of its own.
    costs = (commits / steps - own, wal / steps / 1000, 1000 * by_part["PostgreSQL"] / steps)
    return [f"{steps / seconds:.1f}", *(f"{each:.2f}" for each in costs)]


def kept_bytes(site):
    """What the run of an adopted call takes in tables and indexes, once vacuum has made its dead rows' room free."""
    size = "SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE relnamespace = 'df'::regnamespace AND relkind = 'r'"
    with CONTENDERS["adopted"](site) as submit:
        sizes = []
        for _ in range(2):
            measure(site, submit, "single", 2000, 1)
            time.sleep(0.5)
            site.database.execute("VACUUM")
            sizes.append(site.value(size))
    return (sizes[1] - sizes[0]) / 2000


@click.command()
@click.option("--rounds", default=3)
@click.option("--only", multiple=True, type=click.Choice(list(CONTENDERS)), help="Beside canvas.")
def main(rounds, only):
    names = [name for name in CONTENDERS if not only or name in {*only, *map(baseline, only)}]
    seconds, spent = defaultdict(list), defaultdict(list)
    with sites() as new_site:
        for _ in range(rounds):
            for name in names:
                with new_site() as site, CONTENDERS[name](site) as submit:
                    version = site.value("SHOW server_version")
                    shapes = {"sequence"} if name in ONLY_SEQUENCES else step.SHAPES.keys()
                    for shape in shapes - {"wide"}:
                        measure(site, submit, shape, 20, 1)  # Warm up.
                    for work, how in WORK.items():
                        if how[0] not in shapes:
                            continue
                        with cpu.spent() as by_part:
                            seconds[name, work].append(measure(site, submit, *how))
                        spent[name, work].append(by_part)
        written, slow = {}, {}
        for name in names:
            with new_site() as site:
                written[name] = writes(site, name)
            with new_site() as site:
                slow[name] = slow_steps(site, name)
        streams.main(new_site)
        if "adopted" in names:
            with new_site() as site:
                print(f"A kept run of an adopted call takes {kept_bytes(site):,.0f} bytes.")
    print(
        f"{os.cpu_count()} cores, PostgreSQL {version}. Medians of {rounds} rounds: speed against canvas (time)."
    )
    print_table(
        WORK,
        {
            name: [speed(seconds[name, work], seconds[baseline(name), work]) for work in WORK]
            for name in names
        },
    )
    first = next(iter(WORK))
    print(f"\nA step in {first}: milliseconds of CPU, and what the database writes, the start included.")
    print_table(
        [*cpu.PARTS, "Rows", "kB of WAL"],
        {
            name: [cost(spent[name, first], first, part) for part in cpu.PARTS] + written[name]
            for name in names
        },
    )
    print("\nSteps of 0.3 s, in 12 runs of ten.")
    print_table(["Steps a second", "Commits that write", "kB of WAL", "PostgreSQL, ms"], slow)


main()
