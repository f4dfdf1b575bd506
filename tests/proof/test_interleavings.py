"""`make test` runs the short form, and `make proof` the whole."""

import contextlib
import sys

import pytest

from pgdurable_celery.worker.slot import attempts
from tests.chaos.faults import sabotage
from tests.proof import cases, search
from tests.proof.stage import Stage
from tests.support.site import sized

CASES = cases.small_cases()


@pytest.fixture
def stage(site, monkeypatch):
    monkeypatch.setattr(attempts, "_FRESH", float("inf"))  # No move may depend on the clock.
    with contextlib.closing(Stage(site)) as stage:
        yield stage


@pytest.mark.parametrize("name", CASES)
def test_every_interleaving_of_a_small_graph(stage, name):
    troubles = sized(1, int(name == "two steps"))
    states = search.explore(stage, CASES[name], troubles)
    sys.stderr.write(f"{states} states of {name}\n")
    assert states > 10


def test_random_interleavings_of_larger_graphs(stage):
    seeds = range(sized(300, 12))
    moves = sum(search.wander(stage, seed) for seed in seeds)
    sys.stderr.write(f"{moves} moves in {len(seeds)} random graphs\n")
    assert moves > 10 * len(seeds)


def test_it_fails_without_the_fence(site, stage):
    sabotage(site, "tokens")
    with pytest.raises(search.Broken, match="each statement takes effect once"):
        search.explore(stage, CASES["two steps"], troubles=1)
