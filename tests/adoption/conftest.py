import contextlib
import gc

import pytest

from pgdurable_celery import Durable
from tests.adoption import tasks
from tests.support.site import Fleet
from tests.support.waiting import PATIENCE


class Adopting(Fleet):
    """A fleet whose client and workers have one app, with every task adopted. `t` has the tasks."""

    def __init__(self, *args, celery=None, **settings):
        celery = {"accept_content": ["json", "pickle"], "result_accept_content": ["json"], **(celery or {})}
        super().__init__(*args, celery=celery, **{"adopt": "*", **settings})
        self.t = self.client(adopt=self.settings["adopt"])
        self.app, self.durable = self.t.app, self.t.app.pgdurable

    def client(self, **options):
        made = tasks.make(self.celery, self.url)
        Durable(made.app, **{"database_url": self.url, "adopt": "*", **options})
        self.held.callback(_drop_results, made.app)
        return made

    def worker(self, *arguments, **options):
        return super().worker("--queues=celery,other", *arguments, app="tests.adoption.worker_app", **options)

    def run_of(self, result):
        return self.durable.get(task_id=result.id)

    def end_of(self, result):
        return self.run_of(result).wait(PATIENCE)


def _drop_results(app):
    """Celery's results unsubscribe as they go, which needs Redis to be up."""
    app.backend._pending_results.concrete.clear()
    gc.collect()


@pytest.fixture(scope="module")
def fleets(new_database, redis, route):
    made = {}
    with contextlib.ExitStack() as held:

        def get(run_ahead):
            if run_ahead not in made:
                made[run_ahead] = Adopting(
                    held.enter_context(new_database()), redis.url, held, route, run_ahead=run_ahead
                )
                made[run_ahead].worker()
            return made[run_ahead]

        yield get


@pytest.fixture
def fleet(fleets, run_ahead):
    fleet = fleets(run_ahead)
    seen = len(fleet.log())
    yield fleet
    fleet.end_all_runs()
    print(fleet.log()[seen:][-6000:])  # noqa: T201 - shown if the test fails


@pytest.fixture
def t(fleet):
    return fleet.t


@pytest.fixture
def own_fleet(new_database, redis, route):
    """With no workers yet."""
    with contextlib.ExitStack() as held:

        def make(url=None, redis_url=redis.url, **settings):
            fleet = Adopting(url or held.enter_context(new_database()), redis_url, held, route, **settings)
            held.callback(lambda: print(fleet.log()[-6000:]))  # noqa: T201
            return fleet

        yield make
