"""The graphs that are explored, and what must hold at the end of each interleaving."""

from collections import Counter
from dataclasses import dataclass

from pgdurable_celery import join, race, seq, sql, task, wait_for_signal
from pgdurable_celery.graph.values import Rows
from tests.support import random_graphs


@dataclass
class Case:
    graph: object
    #: How the reference interpreter says that it may end.
    ends: list
    act: object = None
    #: Of these effects, at most one may commit.
    rivals: tuple = ()
    #: Each of these effects is followed by its undo, unless the run completes.
    undoable: tuple = ()


def statement(label):
    """It has an effect, and the result or the failure that the reference gives this work."""
    value = random_graphs.work(label, 0, 0, None, None)
    return sql(
        f"INSERT INTO effects (key) VALUES ('{label}') RETURNING {'1 / 0' if value is None else value} AS value"
    )


def call(label):
    return task("work", label, 0, 0, None, None)


def undoable(label):
    return statement(label).compensate(f"INSERT INTO effects (key) VALUES ('undo {label}')")


def cancel(stage):
    if stage.run.cancel():
        stage.effects_at_cancel = stage.effects()


def signal(stage):
    stage.run.signal("go")


def small_cases():
    a, b, c = [("work", label) for label in range(99) if random_graphs.work(label, 0, 0, None, None)][:3]
    bad = next(("work", label) for label in range(99) if random_graphs.work(label, 0, 0, None, None) is None)
    (A, B, C, BAD), ends = (each[1] for each in (a, b, c, bad)), random_graphs.possible_ends
    signalled = [("completed", {"signal_name": "go", "timed_out": False, "data": None})]
    return {
        "two steps": Case(statement(A) >> statement(B), ends(("seq", [a, b]))),
        "two steps, cancelled": Case(
            undoable(A) >> undoable(B), ends(("seq", [a, b])), cancel, undoable=(A, B)
        ),
        "a sequence, signalled": Case(
            seq(statement(A), call(B), statement(C)), ends(("seq", [a, b, c])), signal
        ),
        "a sequence, cancelled": Case(
            seq(undoable(A), call(B), undoable(C)), ends(("seq", [a, b, c])), cancel, undoable=(A, C)
        ),
        "a failure, signalled": Case(
            undoable(A) >> call(BAD), ends(("seq", [a, bad])), signal, undoable=(A,)
        ),
        "a join, cancelled": Case(
            join(undoable(A) >> statement(B), call(C)),
            ends(("join", [("seq", [a, b]), c], False)),
            cancel,
            undoable=(A,),
        ),
        "a join that fails fast": Case(
            join(undoable(A) >> undoable(B), call(BAD), fail_fast=True),
            ends(("join", [("seq", [a, b]), bad], True)),
            undoable=(A, B),
        ),
        "a race, cancelled": Case(
            race(call(A) >> statement(B), statement(C)),
            ends(("race", ("seq", [a, b]), c)),
            cancel,
            rivals=(B, C),
        ),
        "a race with a signal": Case(
            race(statement(A) >> statement(B), wait_for_signal("go")),
            ends(("seq", [a, b])) + signalled,
            signal,
        ),
    }


def random_case(rng):
    """Each piece of work has an effect under a key of its own."""

    def make_work(*seen):
        effect = "INSERT INTO effects (key) VALUES (concat_ws(' ', '{sys_instance_id}', gen_random_uuid()))"
        return seq(effect, task("work", *seen))

    tree, ends = random_graphs.random_case(rng, rng.randint(2, 4), timeouts=False)
    graph = random_graphs.to_graph(tree, make_work, lambda _: "SELECT 1", pause=600)
    return Case(graph, ends, rng.choice([None, None, signal, cancel]))


def _plain(result):
    if isinstance(result, Rows):
        return result[0]["value"]
    return [_plain(each) for each in result] if isinstance(result, list) else result


def violations(stage, case):
    """The promises that a finished interleaving has broken."""
    run, effects, status = stage.run, stage.effects(), stage.run.status()
    end = (status, _plain(run.result(0)) if status == "completed" else None)
    recorded = stage.database.execute(
        """SELECT count(*), count(DISTINCT (instance_id, node, item, generation)) FROM df._attempts
           WHERE error IS NULL AND input LIKE 'INSERT%%' AND started_at >= (SELECT created_at FROM df._runs WHERE id = %s)""",
        [run.id],
    ).fetchone()
    undone = sorted(key.removeprefix("undo ") for key in effects if key.startswith("undo"))
    to_undo = sorted(key for key in effects if key in map(str, case.undoable)) * (status != "completed")
    later = effects[len(stage.effects_at_cancel) :] if stage.effects_at_cancel is not None else []
    holds = {
        "it ends as the reference says": end in case.ends
        or (stage.effects_at_cancel is not None and status == "cancelled"),
        "each statement takes effect once, with its record": recorded == (len(effects),) * 2,
        "a task runs again only if its claim was lost": Counter(stage.calls).total() - len(set(stage.calls))
        <= stage.reruns_allowed,
        "no statement commits after a cancel": all(key.startswith("undo") for key in later),
        "one rival commits at most": sum(key in map(str, case.rivals) for key in effects) <= 1,
        "what took effect is undone": undone == to_undo,
        "no node is left running": not {node.inferred_status for node in run.nodes()}
        & {"running", "pending"},
        "nothing is left due": not stage.database.execute("SELECT FROM df._due").rowcount,
    }
    return [promise for promise, is_kept in holds.items() if not is_kept]
