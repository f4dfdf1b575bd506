import asyncio
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import psycopg
import pytest

from pgdurable_celery import (
    AskFailed,
    Durable,
    DurableError,
    Signal,
    WaitTimeout,
    loop,
    race,
    ref,
    reply,
    sleep,
    steps,
    task,
    wait_for_signal,
)
from pgdurable_celery.testing import Harness
from tests.support import tasks
from tests.support.site import cli
from tests.support.waiting import PATIENCE, until

HEARD = wait_for_signal("message").named("message")
REPLY = reply(ref("message"), ref("answer"))
WORK = task("work", ref("message.data")).retry(1).named("answer")
ECHO = loop(HEARD >> task(tasks.echo, ref("message.data")).named("answer") >> REPLY, min_interval=0)


def test_each_ask_gets_its_own_answer(fleet):
    run = fleet.durable.start(ECHO)
    run.signal("message", "nobody waits for this")
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda n: run.ask("message", Decimal(n), timeout=PATIENCE), range(24)))
    assert answers == [Decimal(n) for n in range(24)]
    assert cli(fleet.url, "ask", run.id, "message", "[1]").output.split() in (["[", "1", "]"], ["[1]"])


def test_a_repeat_gets_the_same_answer_also_after_a_timeout_and_an_end(fleet, tag):
    run = fleet.durable.start(HEARD >> task(tasks.gated, tag, ref("message.data")).named("answer") >> REPLY)
    with pytest.raises(WaitTimeout, match="has not answered"):
        run.ask("message", "first", key=1, timeout=0.05)
    fleet.open_gate(tag)
    assert run.ask("message", "second", key=1, timeout=PATIENCE) == "first"
    assert (run.wait(PATIENCE), run.ask("message", key=1, timeout=0)) == ("completed", "first")
    with pytest.raises(AskFailed, match="the run has ended"):
        run.ask("message", timeout=PATIENCE)


def test_a_cancel_fails_it(fleet, tag):
    run = fleet.durable.start(HEARD >> task(tasks.gated, tag).named("answer") >> REPLY)

    async def test():
        asking = asyncio.ensure_future((await fleet.durable.aio.get(run.id)).ask("message", timeout=PATIENCE))
        await asyncio.to_thread(until, lambda: fleet.marks(tag))
        run.cancel("closing time")
        await asking

    with pytest.raises(AskFailed, match="Cancelled: closing time"):
        asyncio.run(test())
    fleet.open_gate(tag)


def test_it_is_sent_outside_the_callers_transaction(fleet):
    run = fleet.durable.start(ECHO)
    with fleet.connect() as connection:
        assert (
            Durable(database_url=fleet.url, connection=connection)
            .get(run.id)
            .ask("message", 1, timeout=PATIENCE)
            == 1
        )


def test_from_sql(fleet):
    run = fleet.start_sql(
        """(df.wait_for_signal('q') |=> 'q') ~> df.reply('q', '{"n": "$q.data"}') ~> df.wait_for_signal('q')"""
    )
    first = fleet.value("SELECT df.ask(%s, 'q', '5')", run.id)
    assert until(lambda: fleet.value("SELECT df.answer(%s, %s)", run.id, first)) == {"n": 5}
    second = fleet.value("SELECT df.ask(%s, 'q')", run.id)
    run.wait(PATIENCE)
    with pytest.raises(psycopg.Error, match="did not answer: it has completed"):
        fleet.value("SELECT df.answer(%s, %s)", run.id, second)


def test_a_start_can_signal_its_run(fleet, tag):
    twice = wait_for_signal("hook").named("a") >> wait_for_signal("hook") >> task(tasks.echo, ref("a.data"))
    runs = [
        fleet.durable.start(twice, key=tag, signal=Signal("hook", number, key=number)) for number in (1, 1, 2)
    ]
    assert [(each.created, each.signalled) for each in runs] == [(True, True), (False, False), (False, True)]
    assert runs[0].result(PATIENCE) == 1
    assert not fleet.durable.start(twice, key=tag, signal=Signal("hook")).signalled


def picky(given):
    if given == "bad":
        raise ValueError("no such thing")
    return given


@pytest.fixture
def workflows(site):
    with Harness.around(site.durable) as harness:
        harness.stub("work", side_effect=picky)
        harness.stub(tasks.echo, side_effect=picky)
        yield harness


def passes_over():
    while True:
        event = steps.wait_for_signal("message")
        try:
            steps.reply(event, tasks.echo(event.data))
        except ValueError:
            steps.sleep(3600)


FAILING = {
    "the run fails": HEARD >> WORK >> REPLY,
    "it has yet to be undone": HEARD.compensate(sleep(3600)) >> WORK >> REPLY,
    "a loop absorbs it": loop(HEARD >> WORK >> sleep(3600) >> REPLY),
    "a handler does not reply": HEARD >> (WORK >> REPLY).catch(sleep(3600)),
    "beside another reply": loop(HEARD >> (WORK >> REPLY).catch(sleep(3600)))
    & (wait_for_signal("b").named("b") >> reply(ref("b"))),
    "in a function": Durable().function(passes_over),
}


@pytest.mark.parametrize("case", FAILING)
def test_it_fails_at_once_with_the_cause(workflows, case):
    with pytest.raises(AskFailed, match="ValueError: no such thing"):
        workflows.run(FAILING[case]).ask("message", "bad")


def test_a_reply_that_loses_its_race_fails_it(workflows):
    run = workflows.run(
        HEARD >> race(sleep(60) >> reply(ref("message")), wait_for_signal("stop")) >> sleep(60)
    )
    run.signal("stop")
    with pytest.raises(AskFailed, match="lost its race"):
        run.ask("message")


def apologises():
    while True:
        event = steps.wait_for_signal("message")
        for given in (event.data, event.data):
            try:
                steps.reply(event, tasks.echo(given))
                break
            except ValueError:
                steps.emit("again")
        else:
            steps.reply(event, "sorry")


def test_a_handler_may_still_answer(workflows):
    run = workflows.run(Durable().function(apologises))
    assert [run.ask("message", each) for each in ("bad", "good")] == ["sorry", "good"]
    assert [each.data for each in run.stream(follow=False)] == ["again", "again"]


def test_a_failure_beside_it_does_not_count(workflows):
    beside = (sleep(1) >> task("work", "bad")).catch(sleep(1))
    run = workflows.run((HEARD >> sleep(60) >> WORK >> REPLY) & beside)
    with pytest.raises(DurableError, match="waits for a signal or for time"):
        run.ask("message", "good", key=1)
    workflows.skip(61)
    assert run.ask("message", key=1) == "good"


def test_it_meets_a_resume_an_upgrade_a_pause_and_a_fork(workflows):
    run = workflows.run(HEARD >> sleep(60) >> WORK >> REPLY >> sleep(60))
    with pytest.raises(DurableError, match="waits for"):
        run.ask("message", "bad", key=1)
    run.upgrade(task("work", 0) >> HEARD >> sleep(60) >> WORK >> REPLY >> sleep(60))
    run.pause()
    workflows.skip(61)
    run.resume()
    with pytest.raises(AskFailed, match="no such thing"):
        run.ask("message", key=1)
    run.resume(result="mended")
    workflows.drain()
    assert run.ask("message", key=1) == run.fork().ask("message", key=1) == "mended"
