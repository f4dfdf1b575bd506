import os
import statistics
import time
from collections import defaultdict

import click

from bench import cpu, step
from bench.contenders import CONTENDERS
from bench.site import sites

#: Shape, runs submitted at once, and how often in a round.
WORK = {
    "300 x 10 in sequence": ("sequence", 300, 1),
    "one run, idle fleet": ("sequence", 1, 15),
    "join of 1,000": ("wide", 1, 1),
    "300 x (1, 5, 1)": ("fan", 300, 1),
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
    ratio = statistics.median(a / b for a, b in zip(of_canvas, seconds, strict=True))
    return f"{ratio:.2f}× ({1000 * statistics.median(seconds):,.0f} ms)"


def cost(rounds, work, part):
    shape, runs, repeats = WORK[work]
    steps = sum(step.SHAPES[shape]) * runs * repeats
    return f"{1000 * statistics.median(each[part] for each in rounds) / steps:.2f}"


@click.command()
@click.option("--rounds", default=3)
@click.option("--only", multiple=True, type=click.Choice(list(CONTENDERS)), help="Beside canvas.")
def main(rounds, only):
    names = [name for name in CONTENDERS if not only or name in {"canvas", *only}]
    seconds, spent = defaultdict(list), defaultdict(list)
    with sites() as new_site:
        for _ in range(rounds):
            for name in names:
                with new_site() as site, CONTENDERS[name](site) as submit:
                    version = site.value("SHOW server_version")
                    for shape in ("sequence", "fan"):
                        measure(site, submit, shape, 20, 1)  # Warm up.
                    for work, how in WORK.items():
                        with cpu.spent() as by_part:
                            seconds[name, work].append(measure(site, submit, *how))
                        spent[name, work].append(by_part)
    print(
        f"{os.cpu_count()} cores, PostgreSQL {version}. Medians of {rounds} rounds: speed against canvas (time)."
    )
    print_table(
        WORK, {name: [speed(seconds[name, work], seconds["canvas", work]) for work in WORK] for name in names}
    )
    first = next(iter(WORK))
    print(f"\nMilliseconds of CPU for a step, in {first}.")
    print_table(
        cpu.PARTS, {name: [cost(spent[name, first], first, part) for part in cpu.PARTS] for name in names}
    )


main()
