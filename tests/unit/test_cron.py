"""Cron expressions, and the releases of cronsim that can read them."""

import tomllib

from packaging.requirements import Requirement

from pgdurable_celery.graph.cron import ticks
from tests.support.site import ROOT


def test_six_fields_tick_by_the_second():
    assert next(ticks("*/5 * * * * *", None, 61)).timestamp() == 65


def test_no_cronsim_that_refuses_six_fields_is_allowed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (cronsim,) = (each for each in map(Requirement, listed) if each.name == "cronsim")
    assert "2.6" not in cronsim.specifier
