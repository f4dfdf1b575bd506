"""Choosing the interleavings: all of them, or some at random."""

import random

from tests.proof import cases


class Broken(AssertionError):
    """An interleaving has broken a promise."""


def _workflow(stage, case):
    return stage.client.workflow(f"case {len(stage.client.workflows)}", case.graph)


def _check(stage, case, path):
    if broken := cases.violations(stage, case):
        raise Broken(f"{broken} after {path}")


def explore(stage, case, troubles):
    """Every interleaving with up to so many troubles. Returns the number of distinct states."""
    workflow, seen, to_try = _workflow(stage, case), set(), [[]]
    stage.start(workflow)  # The first start of a graph is unlike the later ones, which are explored.
    stage.make(("step", 0))
    while stage.run.status() == "pending":
        stage.make(("step", 0))
    while to_try:
        path = to_try.pop()
        stage.start(workflow, case.act, troubles)
        for move in path:
            stage.make(move)
        while moves := stage.moves():
            if (state := stage.fingerprint()) in seen:
                break
            seen.add(state)
            to_try += [[*path, move] for move in moves[1:]]
            path.append(moves[0])
            stage.make(moves[0])
        else:
            _check(stage, case, path)
    return len(seen)


def wander(stage, seed, tries=3):
    """Random interleavings of a random graph. Returns the number of moves."""
    rng, count = random.Random(seed), 0
    case = cases.random_case(rng)
    workflow = _workflow(stage, case)
    for _ in range(tries):
        stage.start(workflow, case.act, troubles=6)
        path = []
        while moves := stage.moves():
            path += rng.choices(moves, [12 if kind == "step" else 1 for kind, _ in moves])
            stage.make(path[-1])
        _check(stage, case, f"{path}, with the seed {seed}")
        count += len(path)
    return count
