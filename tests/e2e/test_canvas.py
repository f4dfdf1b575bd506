"""from_canvas against Celery itself."""

import gc
import random

import pytest
from celery import chain, chord, group, signature

from pgdurable_celery import from_canvas
from tests.support import tasks
from tests.support.waiting import PATIENCE, until


def random_canvas(rng, depth, app):
    def sub(count):
        return [random_canvas(rng, depth - 1, app) for _ in range(count)]

    def members():
        """None is a group: Celery flattens those, but in no fixed order."""
        return [each for each in sub(rng.randint(1, 3)) if each.subtask_type != "group"] + [leaf()]

    def leaf():
        options = rng.choice([{}, {}, {"queue": "other"}, {"priority": 3}])
        args, kwargs = [rng.randrange(100)] * rng.randint(0, 2), rng.choice([{}, {"k": 1}])
        return signature("gather", args, kwargs, options, immutable=rng.random() < 0.25, app=app)

    kind = rng.choice(["chain", "chain", "group", "chord"]) if depth and rng.random() < 0.8 else "task"
    return {
        "task": leaf,
        "chain": lambda: chain(*sub(rng.randint(1, 3)), app=app),
        "group": lambda: group(members(), app=app),
        "chord": lambda: chord(members(), rng.choice([leaf(), chain(leaf(), leaf(), app=app)]), app=app),
    }[kind]()


@pytest.mark.parametrize("block", range(2))
def test_random_canvases_give_what_celery_gives(fleet, run_ahead, block):
    first = 1000 * block + 100 * bool(run_ahead)
    for seed in range(first, first + 15):
        ours, theirs = (random_canvas(random.Random(seed), 3, fleet.app) for _ in range(2))
        assert fleet.result(from_canvas(ours)) == theirs.apply_async().get(PATIENCE, interval=0.01), seed
    # Celery's results unsubscribe as they go, which needs Redis to be up. It keeps those never read.
    fleet.app.backend._pending_results.concrete.clear()
    gc.collect()


def test_nested_groups_flatten_and_a_chain_unrolls_a_group_of_one(fleet):
    one, two, three = (signature("echo", [number], app=fleet.app) for number in (1, 2, 3))
    assert fleet.result(from_canvas(group(group(one, two), three))) == [1, 2, 3]
    assert fleet.result(from_canvas(chain(group([one])))) == 1


def test_partial_arguments_chunks_and_maps(fleet):
    add, echo = (signature(name, app=fleet.app) for name in ("add", "echo"))
    assert fleet.result(from_canvas(add.clone((1, 2)) | group(add.clone((10,)), add.clone((20,))))) == [
        13,
        23,
    ]
    assert fleet.result(from_canvas(tasks.add.chunks([(1, 1), (2, 2), (3, 3)], 2))) == [[2, 4], [6]]
    assert fleet.result(from_canvas(tasks.add.starmap([(1, 2), (3, 4)]) | echo)) == [3, 7]


def test_link_and_link_error(fleet, tag):
    def named(name, *args, **options):
        return signature(name, args, app=fleet.app, **options)

    linked = named("add", 1, 2).set(link=named("mark", tag, "linked", immutable=True))
    assert (fleet.result(from_canvas(linked)), fleet.marks(tag)) == (3, ["linked"])

    failing = chain(named("add", 1, 2), named("boom"), named("mark", tag, "never", immutable=True))
    run, error = fleet.failure(from_canvas(failing.on_error(named("detailed_errback", f"error {tag}"))))
    failed = next(attempt for attempt in run.attempts() if attempt.error)
    assert (error.type, error.attempts, fleet.marks(tag)) == ("ValueError", 1, ["linked"])
    until(lambda: fleet.marks(f"error {tag}") == [f"{failed.task_id} ValueError('boom') True"])
