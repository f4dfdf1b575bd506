"""The functions that tests/functions runs. A worker imports this too."""

from datetime import timedelta
from decimal import Decimal

from celery import Celery
from pydantic import BaseModel

from pgdurable_celery import Durable, Limit, NonRetryable, current_step, ref, sql, steps

app = Celery("functions", set_as_current=False)
durable = Durable(app)
CALLS, BROKEN = [], set()
ONE = Limit("one", concurrency=1)
DOUBLED = sql("SELECT $n * 2 AS twice").named("doubled") >> sql("SELECT $doubled.twice + 1 AS odd")


class Approval(BaseModel):
    amount: Decimal
    by: str = "nobody"


@app.task(name="note", shared=False)
def note(given):
    CALLS.append(given)
    if repr(given) in BROKEN:
        raise NonRetryable(given)
    return given


@app.task(name="in_three_days", shared=False)
async def in_three_days():
    return current_step().now() + timedelta(days=3)


@steps.inline
def slowly(seconds, result):
    steps.sleep(seconds)
    return note(result)


@durable.function
def fibonacci(n: int) -> int:
    return n if n < 2 else sum(steps.parallel(fibonacci(n - 1), fibonacci(n - 2)))


@durable.function
def fans_out(items: dict[int, str], pair=(1, 2)):
    squares = steps.parallel((slowly(key, text * key) for key, text in items.items() if key), concurrency=2)
    return squares, steps.race(slowly(60, "slow"), slowly(1, "quick")), fibonacci(4), pair, items


@durable.function
def approves() -> list[str]:
    seen = []
    while not (event := steps.wait_for_signal("yes", "no", type=Approval, timeout=60)).timed_out:
        seen.append(f"{event.signal_name} {event.data.amount * 2} {event.data.by}")
    return seen


@durable.function
def uses_sql(n: int, text: str):
    rows = steps.sql("SELECT $text AS text, $more AS more FROM generate_series(1, $n)", more=[n][0] + 1)
    each = [steps.sql("SELECT $row.more + $n AS sum")[0]["sum"] for row in rows]
    return rows[0].text, rows.affected, each, steps.run(DOUBLED)[0].odd


@durable.function
def times_out():
    count = 0
    try:
        with steps.timeout(25), steps.limit(ONE):
            while True:
                count += 1
                steps.sleep(10)
    except TimeoutError:
        with steps.options(queue=f"q{count}"), steps.limit(ONE):
            return note(count)


@durable.function(tags={"n": ref("input.n")})
def books(n: int):
    steps.on_undo(note, "first")
    for seat in range(n):
        note(seat)
        steps.on_undo(note, -seat - 1)
    steps.on_undo(note, "last")
    note("pay")


@durable.function
def undoes_only_in_a_loop():
    for seat in ("a", "b"):
        note(seat)
        steps.on_undo(note, seat * 2)


@durable.function
def cleans_up():
    tries = 0
    try:
        try:
            tries += note("work").count("w")
        except NonRetryable as error:
            note(f"saw {error}")
            raise
    finally:
        note("finally")
    return tries


@durable.function
def adds_up(items: list[int]):
    total = note(100)
    total += 1
    for each in items:
        got = note(each)
        total += got
        if got == 100:
            break
    return total


@durable.function
def straight():
    total = 1
    total += 1
    got = note(total)
    total += got
    return total


@durable.function
def counts(n: int):
    total = 0
    for each in range(n):
        total += each
    return total


@durable.function
def notes_some(items: list[int]):
    for each in items:
        if each:
            note(each)
    return len(items)


@durable.function
def goes_through(count: int):
    total = 0
    for _ in range(count):
        total += note(1)
    return total


@durable.function
def counts_down(count: int):
    total = 0
    while count:
        total += note(1)
        count -= 1
    return total


@durable.function
def waits_three_days():
    began = steps.now()
    steps.sleep(timedelta(days=10))
    steps.sleep(until=in_three_days())
    return round((steps.now() - began) / timedelta(days=1))


@durable.function
def calls_out(order: int):
    steps.wait_for_schedule("0 3 * * *")
    answer = steps.http(
        f"https://shop.test/orders/{order}?a=1",
        json={"n": order + 1},
        headers={"X-Order": str(order), "A": "b"},
    )
    with steps.atomic():
        return note([answer.status, answer.json["state"]])
