"""Each canvas gives the same result or error, and makes the same calls, through `from_canvas` as on Celery."""

import pytest
from celery import chain, chord, group

from pgdurable_celery import GraphError, from_canvas, task
from tests.parity.conftest import HANGS, Side
from tests.parity.random_canvases import builder
from tests.support.site import sized
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CPendingDeprecationWarning")
NO_CHAIN = "request.chain = None"

CANVASES = {
    "a chord's errback": lambda s: chord([s("decline", "a")], s("same", "b")).on_error(s("detailed", "e")),
    "a body's errback": lambda s: chord(
        [s("decline", "a"), s("decline", "b")], s("same", "c").on_error(s("by_id", "e"))
    ),
    "the errback of nested chords": lambda s: chord(
        [chord([s("decline", "a")], s("same", "b")), s("same", "c")], s("same", "d")
    ).on_error(s("by_id", "e")),
    "a chain that fails in a header": lambda s: chord(
        [s("decline", "a") | s("same", "b")], s("same", "c")
    ).on_error(s("by_id", "e")),
    "a header with a chain that ends in a group": lambda s: chord(
        [s("decline", "a"), s("same", "b") | group(s("same", "c"), s("same", "d"))], s("same", "f")
    ).on_error(s("detailed", "e")),
    "an errback's details": lambda s: (s("same", "a") | s("decline", "b", 5)).on_error(s("detailed", "e")),
    "an errback that reads the result": lambda s: s("decline", "a").on_error(s("reads_result", "e")),
    "a bound errback": lambda s: s("decline", "a").on_error(s("by_id", "e")),
    "a group as an errback": lambda s: s("decline", "a").on_error(
        group(s("by_id", "e") | s("same", "f"), s("by_id", "g"))
    ),
    "an empty chain in a group": lambda s: group(chain(), s("same", "a")),
    "a group of nothing but an empty one": lambda s: (
        s("same", "a").set(link=s("same", "l"))
        | chord([s("same", "b")], s("same", "c")).set(link=group([chain()]))
    ),
    "a lone chain that ends in a group": lambda s: group(
        s("same", "a") | group(s("same", "b"), s("same", "c"))
    ),
    "stamps": lambda s: stamped(s("same", "a") | s("same", "b")),
    "an AsyncResult as a result": lambda s: s("delegate", "a"),
    "additions to a chord": lambda s: chord(
        [
            s("recruit", "a", others=[s("same", "b"), s("recruit", "c", others=[s("same", "d")])]),
            s("same", "e"),
        ],
        s("ordered", "f"),
    ),
    "an addition outside a chord": lambda s: s("recruit", "a", others=[s("same", "b")]),
    "a replacement that is refused": lambda s: s("swap", "a", canvas=chain()).on_error(s("by_id", "e")),
    "a replacement that cannot be sent": lambda s: s("swap", "a", canvas=s("ordered", "b", 1, 2)),
    "a replacement that fails": lambda s: s("swap", "a", canvas=s("decline", "r") | s("same", "c")).on_error(
        s("by_id", "e")
    ),
    "links that are called off": lambda s: (
        s("stop", "a", code="request.callbacks = None").set(link=s("same", "l")) | s("same", "b")
    ),
    "pickled arguments": lambda s: s("pickled", "a", {7: "seven", None: (1, [2.5])}).set(serializer="pickle"),
    "a pickled result": lambda s: s("pickled", "maker", 1) | s("pickled", "b"),
    "the same through JSON": lambda s: s("pickled", "maker", 1) | s("same", "b", {7: (1,)}),
}


def stamped(canvas):
    canvas.stamp(tenant="north")
    return canvas


@pytest.mark.parametrize("name", CANVASES)
def test_a_canvas_behaves_as_on_celery(twins, name):
    end, calls = twins.compare(CANVASES[name])
    assert end != HANGS
    assert calls


def assert_alike_or_endless(twins, seed, theirs):
    try:
        ours = twins.by_run(builder(seed))
    except GraphError:  # Right only if Celery could never finish it, which a task that fails first hides.
        ours, theirs = HANGS, twins.by_celery(builder(seed, failing="same"))[0]
    assert ours == theirs, seed


@pytest.mark.parametrize("errbacks_on_headers", [False, True])
def test_random_canvases_behave_as_on_celery(make_twins, run_ahead, errbacks_on_headers):
    twins = make_twins(
        run_ahead, **{"task_allow_error_cb_on_chord_header": True} if errbacks_on_headers else {}
    )
    first, count, compared = 10_000 * (2 * errbacks_on_headers + bool(run_ahead)), sized(400, 20), 0
    for seed in range(first, first + count):
        try:
            end, calls = twins.by_celery(builder(seed))
        except (TypeError, AttributeError, IndexError):  # Celery cannot build it, or cannot send it.
            continue
        steps = [call[0] for call in calls if call[0].startswith("t")]
        # Celery runs what follows a chord whose body is a group once for each member, and keeps any one's result.
        if end != HANGS and len(steps) == len(set(steps)):
            assert_alike_or_endless(twins, seed, (end, calls))
            compared += 1
    assert compared > count / 2


@pytest.mark.parametrize("code", [NO_CHAIN, "request.chain.clear()"])
def test_a_task_stops_its_chain_and_the_run_ends_with_its_result(twins, code):
    def build(s):
        return (
            s("same", "a")
            | s("stop", "b", code=code).set(link=s("same", "l"))
            | s("same", "c")
            | s("same", "d")
        )

    end, calls = twins.by_celery(build)
    assert (end, twins.by_run(build)) == (HANGS, (("result", "b"), calls))
    assert twins.result(from_canvas(build(Side(twins))) >> task("echo", "goes on")) == "goes on"


def test_what_a_run_cannot_follow_fails_by_name(twins):
    s = Side(twins)
    in_header = chord([s("stop", "a", code=NO_CHAIN) | s("same", "b")], s("same", "c"))
    shortened = s("stop", "a", code="request.chain.pop()") | s("same", "b") | s("same", "c")
    assert [twins.failure(from_canvas(each))[1].type for each in (in_header, shortened)] == [
        "ChainStopped",
        "CanvasError",
    ]
    assert [call[0] for call in s.calls()] == ["a", "a"]


def test_a_failure_is_known_while_its_errback_still_retries(twins):
    s = Side(twins)
    assert twins.failure(from_canvas(s("decline", "a").on_error(s("patient", "e"))))[1].type == "Declined"
    until(lambda: ["e", 2] in s.calls())
    twins.store.set(f"{s.log} go on", 1)
    until(lambda: ["done"] in s.calls())


def test_a_failed_join_names_the_step_and_its_own_message(twins):
    failing = task("echo") & (task("echo") & task("boom").retry(1).timeout(60).named("charge")).retry(1)
    error = twins.failure(failing)[1]
    assert (error.message, error.original_message, error.step) == (
        "JOIN branch 2 failed: JOIN branch 2 failed: boom",
        "boom",
        "charge",
    )
    seen = twins.result(from_canvas(group(twins.app.signature("boom"))).catch(twins.app.signature("echo")))
    assert (seen["original_message"], seen["step"]) == ("boom", "boom")


def test_the_error_of_a_replacement_needs_no_stored_result(twins):
    s = Side(twins)
    error = twins.failure(s("swap", "a", canvas=s("decline", "r").set(ignore_result=True)))[1]
    assert (error.type, "in decline" in error.traceback) == ("Declined", True)


def test_a_replacement_knows_its_step(twins):
    s, key = Side(twins), twins.app.signature("step_key")
    first, second = twins.result(s("swap", "a", canvas=group(key, s("swap", "b", canvas=key | key))))
    assert first == second
    assert first


def test_an_option_that_cannot_be_kept_is_named(twins):
    with pytest.warns(UserWarning, match="cannot set 'app_id'"):
        from_canvas(twins.app.signature("echo", app_id="shop"))
