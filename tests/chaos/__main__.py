"""Storms, one after another. Those that pass are added to a tally, so the count can grow over many sittings."""

import json
import secrets
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import click

from pgdurable_celery.settings import Settings
from tests.chaos.faults import SABOTAGE
from tests.chaos.storm import Storm

LARGEST_STORM = 10_000
TALLY = Path(__file__).with_name("tally.jsonl")


def read(tally):
    return [json.loads(line) for line in tally.read_text().splitlines()] if tally.exists() else []


def report(storm, violations):
    for name, seconds in storm.recovery.items():
        print(f"{name:22}{seconds:6.1f} s to recover")
    for check, cases in violations.items():
        print(f"FAIL  {check}: {len(cases)}, such as {cases[:3]}" if cases else f"ok    {check}", flush=True)


@click.command()
@click.option(
    "--seed", default=secrets.randbelow(10_000), help="Fixes the workflows and the faults, not their timing."
)
@click.option(
    "--until", type=int, help="Go on until the tally has so many runs. By default it gains 1,000 or more."
)
@click.option("--tally", type=Path, default=TALLY, help="A line for each storm that has passed.")
@click.option("--lease", default=float(Settings.model_fields["lease"].default))
@click.option("--gap", default=4.0, help="The mean seconds between faults.")
@click.option("--one-by-one", is_flag=True, help="First inject each fault alone, and time the recovery.")
@click.option(
    "--turn-off", type=click.Choice(list(SABOTAGE)), help="Break the product, to see the checks fail."
)
def main(seed, until, tally, lease, gap, **how):
    def counted():
        return sum(each["runs"] for each in read(tally))

    # The threads that carry the fleet's packets share this process with the client.
    sys.setswitchinterval(0.0005)
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], text=True).strip()
    until = until or counted() + 1000
    while (left := until - counted()) > 0:
        print(f"\nSeed {seed}, lease {lease:g} s", flush=True)
        storm, began = (
            Storm(seed, min(left, LARGEST_STORM), lease, gap, patience=lease * 6 + 60),
            time.monotonic(),
        )
        report(storm, violations := storm.run(**how))
        if any(violations.values()):
            (log := tally.with_suffix(".log")).write_text("\n\n".join([*storm.waiting, storm.log]))
            sys.exit(f"The workers' logs, and any runs that are stuck, are in {log}.")
        if how["turn_off"]:
            sys.exit(
                f"No check noticed that {how['turn_off']} had been turned off. This storm is not counted."
            )
        passed = {
            "commit": commit,
            "seed": seed,
            "lease": lease,
            "seconds": round(time.monotonic() - began),
            "runs": storm.record.runs,
        }
        passed |= {
            "faults": storm.injected,
            "stories": storm.record.stories,
            "duplicates": storm.duplicates,
            "kombu_restarts": storm.faults.restarts,
        }
        with tally.open("a") as lines:
            print(json.dumps(passed), file=lines)
        seed += 1
    faults = sum((Counter(each["faults"]) for each in read(tally)), Counter())
    print(f"\n{tally}: {counted():,} runs in {len(read(tally))} storms, with {faults.total():,} faults.")


main()
