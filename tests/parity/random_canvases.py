"""Seeded canvases with nesting, empty parts, failures, links, errbacks, immutability, options and replacement."""

import itertools
import random

from celery import chain, chord, group


class Maker:
    def __init__(self, seed, side, failing):
        self.rng, self.side, self.app = random.Random(seed), side, side.fleet.app
        self.names = (f"t{number}" for number in itertools.count())
        self.failing, self.failure_rate = failing, self.rng.choice([0, 0, 0.15, 0.3])

    def chance(self, probability):
        return self.rng.random() < probability

    def canvas(self, depth, *, is_plain=False):
        """A plain one is a replacement, which Celery runs on both sides."""
        kinds = ["chain", "chain", "pipe", "group", "group", "chord", "chord"]
        kind = self.rng.choice(kinds) if depth and self.chance(0.75) else "task"
        parts = [] if kind == "task" else self.parts(depth - 1, is_plain)
        if kind == "task":
            made = self.task(depth, is_plain)
        elif kind == "chain":
            made = chain(*parts, app=self.app) if self.chance(0.5) or not parts else chain(*parts)
        elif kind == "pipe":
            made = self.task(0, is_plain)
            for part in parts:
                made |= part
        elif kind == "group":
            made = group(parts, app=self.app)
        else:
            made = chord(parts, self.canvas(depth - 1, is_plain=is_plain), app=self.app)
        return made if is_plain else self.dressed(made, depth)

    def parts(self, depth, is_plain):
        count = self.rng.choice([1, 2, 2, 2, 3, 3] + [0] * (not is_plain))
        return [self.canvas(depth, is_plain=is_plain) for _ in range(count)]

    def task(self, depth, is_plain):
        name, immutable = "r" * is_plain + next(self.names), self.chance(0.25)
        if not is_plain and self.chance(0.06):
            return self.side(
                "swap", name, canvas=self.canvas(min(depth, 1), is_plain=True), immutable=immutable
            )
        task = self.failing if not is_plain and self.chance(self.failure_rate) else "same"
        return self.side(task, name, *[7] * self.rng.randint(0, 1), immutable=immutable)

    def dressed(self, made, depth):
        # Its errbacks get what the replacement's tasks raise, and none of those fails.
        if made.task == "swap":
            return made
        if self.chance(0.12) and (made.subtask_type != "group" or made.tasks):
            made.link(self.canvas(min(depth, 1) * self.chance(0.3)))
        if self.chance(0.25):
            errback = self.side(self.rng.choice(["detailed", "by_id"]), f"e{next(self.names)}")
            made.link_error(
                errback if self.chance(0.8) else self.side("by_id", f"e{next(self.names)}", immutable=True)
            )
        if self.chance(0.15):
            made.set(**self.rng.choice([{"queue": "other"}, {"priority": 3}, {"time_limit": 60}]))
        if self.chance(0.05):
            made.stamp(tenant=next(self.names))
        return made


def builder(seed, failing="decline"):
    """With `failing="same"` it is the same canvas, but no task fails."""
    return lambda side: Maker(seed, side, failing).canvas(3)
