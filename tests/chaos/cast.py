"""The client's side of a storm: it keeps stories going, and records what each expects."""

import itertools
import random
import time
from collections import Counter, deque
from dataclasses import dataclass, field

from celery import Celery

from pgdurable_celery import Durable
from tests.chaos import stories, workload
from tests.chaos.stories import Story, persistently

IN_FLIGHT = 150
#: The share of stories that bring a new graph. The others run a recent one again, as real apps do.
NEW_GRAPHS = 0.15
LIVE = "SELECT id FROM df.instances WHERE status IN ('pending', 'running')"
# Runs that may take a place in a limit that has room, while no waiter has been called and no errand is about to call one.
IDLE = """
SELECT d.instance_id FROM df._buckets b JOIN df._due d ON d.blocked_on = b.id JOIN df._runs r ON r.id = d.instance_id
WHERE b.name = 'idle' AND b.in_use < b.concurrency AND d.state = 'blocked' AND NOT r.is_paused AND r.cancel_reason IS NULL
  AND NOT EXISTS (SELECT FROM df._due WHERE blocked_on = b.id AND state = 'ready')
  AND NOT EXISTS (SELECT FROM df._due WHERE kind = 'errand' AND state = 'ready' AND strpos(payload::text, b.id::text) > 0)"""


@dataclass
class Record:
    #: The ways that each run may end.
    expected: dict = field(default_factory=dict)
    #: No task of the run may have started before this time.
    paused_until: dict = field(default_factory=dict)
    #: What each run's stream must say, and each answer with the right one.
    streams: dict = field(default_factory=dict)
    answers: list = field(default_factory=list)
    limited: set = field(default_factory=set)
    hooked: set = field(default_factory=set)
    erased: set = field(default_factory=set)
    #: The runs that were seen to wait for a limit that stood idle.
    kept_waiting: set = field(default_factory=set)
    stories: Counter = field(default_factory=Counter)

    @property
    def runs(self):
        return len(self.expected) + len(self.erased)


class Cast:
    def __init__(self, site, seed, web_url):
        self.site, self.durable, self.web_url = site, site.durable, web_url
        self.rng, self.numbers = random.Random(seed), itertools.count()
        self.record, self.going, self.live = Record(), [], set()
        self.recent = deque(maxlen=10)
        #: Even the shortest storm tells each story a few times.
        self.untold = [*stories.ALL] * 4
        self.is_migrated, self._connection = False, None
        self.adopting = Celery(broker="memory://", set_as_current=False)
        self._adopter = Durable(self.adopting, connection=self.connection, adopt="chaos.*")

    def connection(self):
        if not self._connection or self._connection.closed:
            self._connection = self.site.connect(autocommit=True)
        return self._connection

    def play(self, *, with_new=True):
        """Let each story take its next turn, and begin more. Says whether anything is still going on."""
        self.live = persistently(lambda: {run_id for (run_id,) in self.connection().execute(LIVE)})
        self.record.kept_waiting.update(persistently(lambda: self.connection().execute(IDLE).fetchall()))
        self.going = [story for story in self.going if next(story, False) is None]
        # Stuck runs must not hold up the suite, nor may a long fault bring a flood.
        goal = self.record.runs + max(IN_FLIGHT - len(self.live), self.rng.random() < 0.5)
        while with_new and self.record.runs < goal:
            next(story := self._begin())
            self.going.append(story)
        time.sleep(0.1)
        return bool(self.going or self.live)

    def _begin(self):
        told = stories.ALL if self.is_migrated else stories.BASIC
        tell = self.untold.pop() if self.is_migrated and self.untold else workload.pick(self.rng, told)
        self.record.stories[tell.__name__] += 1
        self.durable.workflows.clear()
        if not self.recent or self.rng.random() < NEW_GRAPHS:
            self.recent.append(workload.random_workflow(self.rng, self.web_url, workload.WAYS))
        return tell(Story(self, next(self.numbers), *self.rng.choice(self.recent)))
