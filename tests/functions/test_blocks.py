"""The blocks and calls of `steps` that only real workers can show."""

from pgdurable_celery import Debounce, Durable, Limit, steps
from tests.support import tasks
from tests.support.waiting import PATIENCE, until

durable = Durable()
ONE = Limit("one function at a time", concurrency=1)


@durable.function
def routed(queue: str):
    with steps.options(queue=queue):
        inside = tasks.inspect()
    return inside["queue"], tasks.inspect()["queue"]


@durable.function
def limited(gate: str):
    with steps.limit(ONE):
        tasks.gated(gate)
        return tasks.add(1, 2)


@durable.function
def retried(tag: str):
    with steps.retry(5, delay=0):
        return tasks.flaky(tag, 4)


@durable.function
def timed(gate: str):
    try:
        with steps.timeout(0.5):
            return tasks.gated(gate)
    except TimeoutError:
        return "too slow"


@durable.function
def requests(url: str, n: int):
    answer = steps.http(url, json={"n": n + 1})
    return answer.status, answer.json["state"]


def test_options_hold_only_in_their_block(fleet):
    assert fleet.result(routed, {"queue": "other"}) == ("other", "celery")


def test_a_limit_is_held_for_the_whole_block(fleet, tag):
    first = fleet.durable.start(limited, {"gate": tag})
    until(lambda: fleet.marks(tag))
    second = fleet.durable.start(limited, {"gate": tag})
    until(lambda: [each.waits_for for each in second.waits()] == ["limit"])
    fleet.open_gate(tag)
    assert (first.result(PATIENCE), second.result(PATIENCE)) == (3, 3)


def test_a_retry_and_a_timeout(fleet, tag):
    assert (fleet.result(retried, {"tag": tag}), fleet.result(timed, {"gate": f"{tag} gate"})) == (
        5,
        "too slow",
    )
    fleet.open_gate(f"{tag} gate")


def test_a_request(fleet, web):
    web.answer(body=b'{"state": "sent"}')
    assert (fleet.result(requests, {"url": web.url, "n": 1}), web.requests[0].body) == (
        (200, "sent"),
        b'{"n":2}',
    )


def test_a_function_takes_in_starts_until_it_has_passed_its_limit(fleet, tag):
    def sync(gate: str, version: int):
        tasks.gated(gate)
        return version

    flow = fleet.durable.function(sync, name=tag, limit=Limit(tag, concurrency=1), debounce=Debounce(0.05))
    running = flow.delay(tag, 1)
    until(lambda: fleet.marks(tag))
    waiting = flow.delay(tag, 2)
    until(lambda: [each.waits_for for each in waiting.waits()] == ["limit"])
    assert flow.delay(tag, 3) == waiting
    fleet.open_gate(tag)
    assert (running.result(PATIENCE), waiting.result(PATIENCE)) == (1, 3)
