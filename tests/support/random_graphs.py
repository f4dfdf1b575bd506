"""Random graphs of every node kind, and a reference interpreter that says how each may end.

A tree is a tuple that begins with its kind. Each piece of work returns a hash of all that it can
see (two names, the iteration, the item), so a result is right only if every name reached every step.
"""

import itertools
import json
import zlib

from pgdurable_celery import (
    NodeError,
    break_,
    child,
    fail,
    if_,
    join,
    loop,
    map_,
    race,
    ref,
    seq,
    sleep,
    task,
    wait_for_signal,
)
from pgdurable_celery.graph import builders
from pgdurable_celery.graph.nodes import as_node

NAMES = ("a", "b")
WAITS = ["sleep", "signal"]
MAX_FAILURES = 2
TIMED_OUT = {"signal_name": "never", "timed_out": True, "data": None}


def work(*seen):
    """The result of a piece of work, or None if it fails."""
    digest = zlib.crc32(json.dumps(seen, sort_keys=True).encode())
    return None if digest % 9 == 0 else digest % 1000 * (digest % 4 > 0)


def random_tree(rng, depth, *, in_loop=False, labels=None, timeouts=True, exits=True, names=True):
    """A loop has one wait at the end of its body, or none. tests/unit/test_loops.py has those with waits anywhere."""
    labels = labels or itertools.count()
    around = {"in_loop": in_loop, "labels": labels, "timeouts": timeouts, "exits": exits, "names": names}

    def sub(**where):
        return random_tree(rng, depth - 1, **around | where)

    def cut_short():
        """A loop keeps the names that an abandoned branch had bound, and the reference does not list how far one got."""
        return sub(names=names and not in_loop)

    def a_join(fail_fast):
        return "join", [cut_short() if fail_fast else sub() for _ in range(rng.randint(1, 3))], fail_fast

    def a_loop(is_paced):
        body = sub(in_loop=True, exits=exits and not is_paced)
        return (
            "loop",
            ("seq", [body, (rng.choice(WAITS), next(labels))]) if is_paced else body,
            rng.randint(1, 3),
        )

    leaves = ["work"] * 12 + ["child"] + WAITS * (not in_loop) + (["fail"] + ["break"] * in_loop) * exits
    structures = ["seq"] * 4 + ["join", "join", "race", "if", "loop", "loop", "map", "catch"]
    structures += ["timeout"] * timeouts + ["compensate"] * 2 * (not in_loop)
    kind = rng.choice(structures if depth and rng.random() < 0.85 else leaves)
    tree = {
        "seq": lambda: (kind, [sub() for _ in range(rng.randint(2, 3))]),
        "join": lambda: a_join(rng.random() < 0.3),
        "race": lambda: (kind, sub(), sub()),
        "if": lambda: (kind, sub(), sub(), sub()),
        "loop": lambda: a_loop(not in_loop and rng.random() < 0.4),
        "map": lambda: (kind, sub(), rng.randint(0, 3), rng.randint(1, 3), rng.random() < 0.4),
        "catch": lambda: (kind, sub(), sub()),
        "timeout": lambda: (kind, cut_short()),
        "compensate": lambda: (kind, sub(), next(labels)),
    }.get(kind, lambda: (kind, next(labels)))()
    return ("named", tree, rng.choice(NAMES)) if names and rng.random() < 0.3 else tree


def to_graph(
    tree, make_work=lambda *seen: task("work", *seen), make_undo=lambda label: task("undo", label), pause=1
):
    def build(tree, index, item):
        def sub(part):
            return build(part, index, item)

        seen = (tree[1], *map(ref, NAMES), index, item)
        return {
            "work": lambda: as_node(make_work(*seen)),
            "child": lambda: child(make_work(*(ref(f"input.{n}") for n in range(len(seen)))), list(seen)),
            "sleep": lambda: seq(sleep(pause), builders.value("slept")),
            "signal": lambda: wait_for_signal("never", timeout=pause),
            "fail": lambda: fail(str(tree[1])),
            "break": lambda: break_(tree[1]),
            # Each modifier goes on a node of its own, since their order on one node does not count.
            "named": lambda: (
                seq(builders.value(0), sub(tree[1])).named(tree[2])
                if tree[1][0] in {"named", "compensate"}
                else sub(tree[1]).named(tree[2])
            ),
            "catch": lambda: seq(builders.value(0), sub(tree[1])).catch(sub(tree[2])),
            "compensate": lambda: seq(builders.value(0), sub(tree[1])).compensate(make_undo(tree[2])),
            "timeout": lambda: join(sub(tree[1])).timeout(5),
            "seq": lambda: seq(*map(sub, tree[1])),
            "join": lambda: join(*map(sub, tree[1]), fail_fast=tree[2]),
            "race": lambda: race(sub(tree[1]), sub(tree[2])),
            "if": lambda: if_(*map(sub, tree[1:])),
            "loop": lambda: loop(
                build(tree[1], ref("loop.index"), item),
                ref("loop.index") < tree[2] - 1,
                min_interval=0,
                max_failures=MAX_FAILURES,
            ),
            "map": lambda: (
                map_(
                    range(tree[2]),
                    build(tree[1], index, ref("item")),
                    concurrency=tree[3],
                    on_error="collect" if tree[4] else "stop",
                ).named("_all")
                >> _without_errors(tree)
            ),
        }[tree[0]]()

    return seq(*(builders.value(0).named(name) for name in NAMES), build(tree, None, None))


def _without_errors(tree):
    """A collected error names its node, which the reference does not know."""
    if not tree[4]:
        return builders.value(ref("_all"))
    return builders.value([[ref(f"_all.{index}.ok"), ref(f"_all.{index}.value")] for index in range(tree[2])])


class TooMany(Exception):
    """The graph can end in too many ways to list."""


def possible_ends(tree):
    """Every `("completed", result)` and `("failed", None)` that some order of events leads to."""
    ends = _Reference(None, None).run(tree, dict.fromkeys(NAMES, 0))
    return [("completed", value) if how == "ok" else ("failed", None) for how, value, _ in ends]


class _Reference:
    """`run` lists `(how, value, names bound)`, where how is ok, break, error or fatal.

    A failure's value is the names that its failed joins and races had bound, which only a loop keeps.
    """

    def __init__(self, index, item):
        self.index, self.item = index, item

    def run(self, tree, names):
        ends = {
            json.dumps(end, sort_keys=True): end for end in getattr(self, f"_{tree[0]}")(names, *tree[1:])
        }
        if len(ends) > 60:
            raise TooMany
        return list(ends.values())

    def _work(self, names, label):
        value = work(label, *(names[name] for name in NAMES), self.index, self.item)
        yield "error" if value is None else "ok", value, {}

    _child = _work

    def _sleep(self, names, label):
        yield "ok", "slept", {}

    def _signal(self, names, label):
        yield "ok", TIMED_OUT, {}

    def _fail(self, names, label):
        yield "fatal", None, {}

    def _break(self, names, label):
        yield "break", label, {}

    def _named(self, names, tree, name):
        for how, value, bound in self.run(tree, names):
            yield how, value, bound | {name: value} if how == "ok" else bound

    def _compensate(self, names, tree, label):
        return self.run(tree, names)

    def _then(self, names, first, goes_on, following):
        for how, value, bound in self.run(first, names):
            if how in goes_on:
                yield from ((h, v, bound | b) for h, v, b in self.run(following(value), names | bound))
            else:
                yield how, value, bound

    def _seq(self, names, trees):
        return (
            self._then(names, trees[0], {"ok"}, lambda _: ("seq", trees[1:]))
            if trees[1:]
            else self.run(trees[0], names)
        )

    def _if(self, names, condition, then, otherwise):
        return self._then(names, condition, {"ok"}, lambda value: then if value else otherwise)

    def _catch(self, names, tree, handler):
        return self._then(names, tree, {"error", "fatal"}, lambda _: handler)

    def _race(self, names, *trees):
        for tree in trees:
            yield from (
                (how, value, bound) if how in {"ok", "break"} else (how, bound | (value or {}), {})
                for how, value, bound in self.run(tree, names)
            )

    def _timeout(self, names, tree):
        return [*self._join(names, [tree], False), ("error", None, {})]

    def _join(self, names, trees, fail_fast):
        for ends in itertools.product(*(self.run(tree, names) for tree in trees)):
            kept = {
                name: value
                for how, inner, each in ends
                for name, value in (each | ((how in {"error", "fatal"} and inner) or {})).items()
            }
            failures = [(how, kept, {}) for how, _, _ in ends if how in {"error", "fatal"}]
            breaks = [value for how, value, _ in ends if how == "break"]
            bound = {name: value for _, _, each in ends for name, value in each.items()}
            if failures:
                yield from failures if fail_fast else failures[:1]
            else:
                yield (
                    ("break", breaks[0], bound) if breaks else ("ok", [value for _, value, _ in ends], bound)
                )

    def _map(self, names, tree, count, concurrency, collects):
        for ends in itertools.product(
            *(_Reference(self.index, item).run(tree, names) for item in range(count))
        ):
            stops = [
                (how, value if how == "break" else None, {})
                for how, value, _ in ends
                if how == "break" or (how != "ok" and not collects)
            ]
            yield from stops or [
                (
                    "ok",
                    [
                        [how == "ok", value if how == "ok" else None] if collects else value
                        for how, value, _ in ends
                    ],
                    {},
                )
            ]

    def _loop(self, names, tree, times):
        going = [({}, 0)]
        for index in itertools.count():
            going, before = [], going
            for kept, streak in before:
                for how, value, bound in _Reference(index, self.item).run(tree, names | kept):
                    has_failed = how in {"error", "fatal"}
                    now = kept | bound | ((has_failed and value) or {})
                    if how == "fatal" or (has_failed and streak + 1 == MAX_FAILURES):
                        yield how, None, now
                    elif how == "break" or index >= times - 1:
                        yield "ok", None if has_failed else value, now
                    else:
                        going.append((now, streak + 1 if has_failed else 0))
            if len(going) > 60:
                raise TooMany
            if not going:
                return


def random_case(rng, depth, **options):
    """A tree and the ways it may end."""
    while True:
        tree = random_tree(rng, depth, **options)
        try:
            return tree, possible_ends(tree)
        except TooMany:
            continue


def drive(simulator, rng, steps=100_000):
    """Deliver events in random batches, with repeats of old ones and ends of abandoned work."""
    delivered = []
    for _ in range(steps):
        if simulator.ending:
            return
        assert simulator.waiting, "the run is stuck"
        # Most of the time the long timers are left for last, or few timeouts would ever be met.
        soon = [each for each in simulator.waiting if (each.due_at or 0) < simulator.run.now + 2]
        pool = soon if soon and rng.random() < 0.9 else simulator.waiting
        commands = rng.sample(pool, rng.randint(1, min(len(pool), 3)))
        if simulator.voided and rng.random() < 0.3 and not simulator.run.progress.undo_begun:
            commands.append(simulator.voided.pop(rng.randrange(len(simulator.voided))))
        events = [event_of(simulator, command) for command in commands]
        delivered += events
        events += rng.sample(delivered, min(len(delivered), rng.randint(0, 2)))
        rng.shuffle(events)
        simulator.apply(events)


def event_of(simulator, command):
    if not (command.call or command.child):
        return simulator.event_for(command)
    seen = command.child.input.to_python() if command.child else command.call.arguments.to_python()[0]
    value = work(*seen)
    return simulator.event_for(command, value, NodeError("ValueError", "no luck") if value is None else None)
