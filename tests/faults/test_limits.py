"""What is too large or cannot be stored is refused by name, and never sticks a run."""

import psutil
import pytest

from pgdurable_celery import BadValue, DurableError, ref, task, wait_for_signal
from tests.support import tasks


def test_ten_million_rows_are_refused_without_being_loaded(own_fleet):
    fleet = own_fleet(max_result_bytes=16 * 2**20)
    (child,) = psutil.Process(fleet.worker(concurrency=1).pid).children()
    _, error = fleet.failure("SELECT generate_series(1, 10000000) AS n, repeat('x', 100) AS text")
    assert (error.attempts, "max_result_bytes" in error.message) == (1, True)
    with open(f"/proc/{child.pid}/status") as status:  # noqa: PTH123
        peak_kb = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    assert peak_kb < 200_000


@pytest.mark.parametrize(
    "value", ["a\0b", "\ud800", float("nan"), 10**5000], ids=["nul", "surrogate", "nan", "huge"]
)
def test_an_input_or_signal_that_cannot_be_stored_is_refused(site, value):
    with pytest.raises(BadValue, match=r"input\['x'\] cannot be stored"):
        site.durable.start("SELECT 1", {"x": value})
    with pytest.raises(BadValue, match="cannot be stored"):
        site.durable.start(wait_for_signal("go")).signal("go", value)


def test_oversized_inputs_signals_and_labels_name_their_limits(site):
    run = site.durable.start(wait_for_signal("go"))
    for refused, limit in [
        (lambda: site.durable.start("SELECT 1", "x" * 2**26), "64 MiB"),
        (lambda: run.signal("go", "x" * 2**24), "16 MiB"),
        (lambda: site.durable.start("SELECT 1", label="x" * 1001), "1000 bytes"),
    ]:
        with pytest.raises(DurableError, match=limit):
            refused()


def test_odd_values_from_sql_come_back_right_or_fail_clearly(fleet):
    row = fleet.result("SELECT 'NaN'::float8 AS f, 'NaN'::numeric AS n, 10::numeric ^ 5000 AS big")[0]
    assert (row["f"], row["n"].is_nan(), row["big"] == 10**5000) == (None, True, True)
    assert fleet.result(task(tasks.add, ref("input"), 1), 10**100) == 10**100 + 1
    for json in (r'"\u0000"', r'"\ud800"', "1" + "0" * 5000):
        run = fleet.durable.start(f"SELECT '{json}'::json AS j", attempts=1)
        assert run.wait(45) == "failed", json[:9]
