import secrets
import sys

import click

from pgdurable_celery.settings import Settings
from tests.chaos.faults import SABOTAGE
from tests.chaos.storm import Storm


@click.command()
@click.option(
    "--seed", default=secrets.randbelow(10_000), help="Fixes the workflows and the faults, not their timing."
)
@click.option("--runs", default=1000, help="The least to start while faults strike at random.")
@click.option("--lease", default=float(Settings.model_fields["lease"].default))
@click.option(
    "--turn-off", type=click.Choice(list(SABOTAGE)), help="Break the product, to see the checks fail."
)
def main(seed, runs, lease, turn_off):
    print(f"Seed {seed}, lease {lease:g} s", flush=True)
    storm = Storm(seed, runs, lease, patience=lease * 6 + 20)
    violations = storm.run(one_by_one=not turn_off, turn_off=turn_off)
    print(f"\n{len(storm.expected)} runs\n\n{'fault':22}injected  seconds to recover, when alone")
    for name, count in storm.injected.items():
        print(f"{name:22}{count:8}  {storm.recovery.get(name, float('nan')):6.1f}")
    print(f"\nWorkers restarted after kombu ended them: {storm.faults.restarts}\n")
    for check, cases in violations.items():
        print(f"FAIL  {check}: {len(cases)}, such as {cases[:3]}" if cases else f"ok    {check}")
    sys.exit(any(violations.values()))


main()
