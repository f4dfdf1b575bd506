"""Which way a node reaches its task."""

import pytest
from celery import Celery, Task
from msgspec.structs import replace

from pgdurable_celery.worker.runtime import Profile
from pgdurable_celery.worker.slot.routes import Route, Way, way_of

app = Celery(set_as_current=False)


def nothing():
    pass


class Locking(Task):
    def apply_async(self, *args, **options):
        raise NotImplementedError


ROUTE = Route(
    "t",
    [],
    {},
    {},
    {},
    "celery",
    is_served=True,
    task=app.task(lazy=False, shared=False, name="t")(nothing),
    is_users=True,
    serializer="json",
)
PROFILE = Profile(queues=frozenset({"celery"}), times_slots=True)


@pytest.mark.parametrize(
    ("route", "profile", "run_ahead", "way"),
    [
        ({}, {}, 0.25, Way.HERE),
        ({}, {}, 0, Way.CHORD),
        ({"is_served": False}, {}, 0.25, Way.LINKS),
        ({"is_served": False}, {}, 0, Way.LINKS),
        ({"task": None}, {}, 0.25, Way.CHORD),
        ({"queue": "other"}, {}, 0.25, Way.CHORD),
        ({}, {"rate_limited": frozenset("t")}, 0.25, Way.CHORD),
        ({"routed": {"priority": 3}}, {}, 0.25, Way.HERE),
        ({"routed": {"expires": 60}}, {}, 0.25, Way.CHORD),
        ({"routed": {"time_limit": 60}}, {}, 0.25, Way.HERE),
        ({"routed": {"time_limit": 60}}, {"times_slots": False}, 0.25, Way.CHORD),
        ({}, {"time_limits": (50, 60)}, 0.25, Way.HERE),
        ({}, {"time_limits": (50, 60), "times_slots": False}, 0.25, Way.CHORD),
        ({"is_users": False}, {"time_limits": (50, 60), "times_slots": False}, 0.25, Way.HERE),
        (
            {"task": app.task(lazy=False, shared=False, name="locking", base=Locking)(nothing)},
            {},
            0.25,
            Way.CHORD,
        ),
        (
            {"task": app.task(lazy=False, shared=False, name="custom", Request="mine:Request")(nothing)},
            {},
            0.25,
            Way.CHORD,
        ),
    ],
)
def test_the_way(route, profile, run_ahead, way):
    assert way_of(replace(ROUTE, **route), replace(PROFILE, **profile), run_ahead) is way
