"""The short form of `make chaos`."""

import pytest

from tests.chaos.storm import Storm


@pytest.mark.timeout(600)
def test_the_promises_hold_under_every_fault():
    storm = Storm(seed=1, runs=200, lease=2, gap=0.5, patience=90)
    broken = {check: cases for check, cases in storm.run().items() if cases}
    assert not broken, f"{storm.log[-5000:]}\n{broken!r:.5000}"
    assert storm.duplicates
