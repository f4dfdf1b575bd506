"""The work of one advance grows no faster than the number of nodes that it moves."""

import cProfile
import pstats

import pytest

from pgdurable_celery import join, loop, map_, race, ref, seq, sleep, task, wait_for_signal
from pgdurable_celery.engine.advance import advance
from tests.support.simulator import Simulator

GO = wait_for_signal("go")


def wide(body):
    return lambda size: map_(range(size), body, concurrency=size)


def named_waits(size):
    return [wait_for_signal(str(number)) for number in range(size)]


def one_signal(run, _):
    return [run.send("go")]


def every_name(run, size):
    return [run.send(str(number)) for number in range(size)]


def every_sleep(run, _):
    return [run.event_for(each) for each in run.waiting if each.execution.progress.seconds == 1]


@pytest.mark.parametrize(
    ("build", "events_for"),
    [
        (wide(wait_for_signal("go", timeout=60) >> task("a")), one_signal),
        (wide(race(GO, sleep(60)) >> task("a")), one_signal),
        (wide(sleep(1).timeout(60) >> task("a")), every_sleep),
        (wide(GO >> loop(map_([1], task("a")), ref("loop.index") < 1)), one_signal),
        (lambda size: join(*named_waits(size)), every_name),
        (lambda size: seq(*named_waits(size)), every_name),
    ],
    ids=["timed waits", "races", "timeouts", "maps in loops", "a join of names", "a sequence of names"],
)
def test_ten_times_the_nodes_take_about_ten_times_the_calls(build, events_for):
    def calls(size):
        run = Simulator(build(size))
        events = events_for(run, size)
        with cProfile.Profile() as profile:
            changes = advance(run.run, run, events)
        assert len(changes.executions) >= size
        return pstats.Stats(profile).total_calls

    assert calls(500) < 13 * calls(50)
