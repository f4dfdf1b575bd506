"""An adopted app and a plain one make the same calls, and give the same result objects."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.support.alternatives import Route
from tests.support.site import ROOT, Fleet, sized
from tests.support.versions import CELERY


@pytest.fixture(scope="module", params=["redis", "django-db", "redis, by the broker"])
def compare(request, new_database, redis):
    route = Route(backend="django-db" if request.param == "django-db" else None)
    settings = {
        "celery": {"accept_content": ["json", "pickle"], "task_time_limit": 5 if CELERY < (5, 7) else None},
        "run_ahead": 0 if "broker" in request.param else 0.25,
    }
    with contextlib.ExitStack() as held:
        fleets = [
            Fleet(held.enter_context(new_database()), redis.url, held, route, adopt=adopt, **settings)
            for adopt in ("", "*")
        ]
        for fleet in fleets:
            fleet.worker(
                "--queues=celery,other",
                "--prefetch-multiplier=1",
                app="tests.parity.canvas_app",
                concurrency=1,
            )

        def send(fleet, names):
            command = [sys.executable, "-m", "tests.parity.sender", json.dumps(names)]
            return subprocess.Popen(
                command, env=os.environ | fleet.environment(), cwd=ROOT, stdout=subprocess.PIPE, text=True
            )

        def both(names):
            senders = [held.enter_context(send(fleet, names)) for fleet in fleets]
            plain, adopted = (json.loads(each.stdout.readlines()[-1]) for each in senders)
            assert (plain["runs"], adopted["runs"] > len(plain["outcomes"]) / 2) == (0, True)
            pairs = {name: (adopted["outcomes"][name], theirs) for name, theirs in plain["outcomes"].items()}
            # django-celery-results and older Celery miscount a header that holds a group. They may then never send the body, or
            # wait in the one slot until the time limit. A run sends it.
            miscounts = route.backend or CELERY < (5, 7)
            return {name: pair for name, pair in pairs.items() if not (miscounts and _is_miscounted(*pair))}

        yield both


def test_calls_and_canvases(compare):
    pairs = compare([])
    # Celery leaves the outer chord's body pending for ever. A run has to end, so it fails that.
    if nested := pairs.pop("the errback of nested chords", None):
        assert nested[0]["result"]["state"] == "FAILURE"
    if CELERY == (5, 6):  # It both revokes and fails the members, and either may be stored last.
        for side in pairs.pop("a group as a failed body"):
            assert {each["state"] for each in side["result"]["members"]} <= {"FAILURE", "REVOKED"}
    assert {name: pair for name, pair in pairs.items() if pair[0] != pair[1]} == {}


def test_random_canvases(compare):
    first = int(os.environ.get("TEST_SEED", "0"))
    pairs = compare([str(seed) for seed in range(first, first + sized(300, 30))])
    # Celery runs what follows a chord whose body is a group once for each member, and keeps any one's result.
    comparable = {seed: pair for seed, pair in pairs.items() if not _has_repeats(pair[1])}
    differing = {seed: pair for seed, pair in comparable.items() if not _are_alike(*pair)}
    # Plain Celery does not always end a failed canvas in the same way. The adopted outcome must be one of its ways.
    again = compare(list(differing)) if differing else {}
    rerun = {seed: (pair[0], again.get(seed, pair)[1]) for seed, pair in differing.items()}
    assert {seed: pair for seed, pair in rerun.items() if not _are_alike(*pair)} == {}
    assert len(comparable) > len(pairs) / 2


def _are_alike(adopted, plain):
    if "result" not in plain or "result" not in adopted:
        return adopted == plain
    sides = (map(_by_itself, _results(each["result"])) for each in (adopted, plain))
    pairs = list(itertools.zip_longest(*sides, fillvalue={}))
    # Where Celery leaves a chord waiting for ever, a run fails its body. That calls the body's errbacks too.
    given_up = [
        (ours, theirs)
        for ours, theirs in pairs
        if theirs.get("state") == "PENDING" and "members have reported" in ours.get("result", "")
    ]
    our_calls, their_calls = (
        Counter((call[0], repr(call)) for call in each["calls"]) for each in (adopted, plain)
    )
    return (
        all(pair[0] == pair[1] or pair in given_up for pair in pairs)
        and their_calls <= our_calls
        and all(given_up and name.startswith("e") for name, _ in our_calls - their_calls)
    )


def _results(result):
    """All the results of a canvas: this one, its parents and its members."""
    if result:
        yield result
        for each in (result["parent"], *result.get("members", ())):
            yield from _results(each)


def _by_itself(result):
    # Celery gives a failed chord's body the children of whichever task ended the header.
    is_failed_body = result.get("result", "").startswith("ChordError")
    return result | {
        "parent": bool(result["parent"]),
        "members": len(result.get("members", ())),
        "children": None if is_failed_body else result.get("children"),
    }


def _has_repeats(outcome):
    steps = [call[0] for call in outcome.get("calls", ()) if call[0].startswith("t")]
    return len(steps) > len(set(steps))


def _is_miscounted(adopted, plain):
    ours, theirs = (list(_results(each.get("result"))) for each in (adopted, plain))
    # The chord that is stuck need not be among the results. Then nothing has failed, and only the run has got to the end.
    has_stalled = (_states(ours), _states(theirs) - {"SUCCESS"}) == ({"SUCCESS"}, {"PENDING"})
    is_counted_twice = any("chordcounter" in each.get("result", "") for each in theirs)
    return any(map(_is_stuck_chord, theirs)) or has_stalled or is_counted_twice


def _states(results):
    return {each["state"] for each in results if "state" in each}


def _is_stuck_chord(result):
    members, header = result.get("members", ()), (result["parent"] or {}).get("members", ())
    return "PENDING" in _states((result, *members)) and any("members" in each for each in header)
