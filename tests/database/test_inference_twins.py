"""The SQL inference and drawing equal Python's, on random graphs stopped at random points."""

import json
import random

from tests.support.random_graphs import drive, random_tree, to_graph
from tests.support.simulator import Simulator


def test_sql_and_python_agree(site):
    seen = set()
    with site.connect(autocommit=True) as connection:
        for seed in range(350):
            rng = random.Random(seed)
            graph = to_graph(random_tree(rng, depth=rng.randint(1, 4)))
            run = site.durable.start(graph, label=rng.choice([None, "two\nlines"]))
            simulator = Simulator(graph, run_id=run.id)
            drive(simulator, rng, steps=rng.randint(0, 12 if seed % 2 else 5))
            has_stamps = rng.random() < 0.9
            rows = [
                {
                    "id": row.node_id,
                    "status": row.status,
                    "status_details": row.status_details if has_stamps else None,
                }
                for row in simulator.rows()
            ]
            connection.execute(
                """UPDATE df.nodes n SET status = r.status, status_details = r.status_details
                FROM jsonb_populate_recordset(NULL::df.nodes, %s) r WHERE (n.instance_id, n.id) = (%s, r.id)""",
                [json.dumps(rows), run.id],
            )
            status = (
                simulator.ending.status if simulator.ending else rng.choice(["running"] * 9 + ["cancelled"])
            )
            connection.execute("UPDATE df.instances SET status = %s WHERE id = %s", [status, run.id])

            in_python = [
                (node.node_id, node.inferred_status, node.inferred_status_from_ancestor_id)
                for node in run.nodes()
            ]
            in_sql = "SELECT node_id, inferred_status, inferred_status_from_ancestor_id FROM df.instance_nodes(%s) ORDER BY 1"
            assert connection.execute(in_sql, [run.id]).fetchall() == in_python, seed
            assert connection.execute("SELECT df.explain(%s)", [run.id]).fetchone()[0] == run.explain(), seed
            seen |= {(status, ancestor is not None) for _, status, ancestor in in_python}
    assert len(seen) == 7, "some rule was never reached"


def nested(rng, steps):
    """In SQL a sequence keeps the nesting that it was written with, which Python's `seq` would balance."""
    if len(steps) == 1:
        return f"'SELECT {steps[0]}'"
    cut = rng.randrange(1, len(steps))
    builder = rng.choice(["seq"] * 4 + ["join", "race", "loop"])
    return f"df.{builder}({nested(rng, steps[:cut])}, {nested(rng, steps[cut:])})"


def test_they_draw_a_sequence_alike_however_it_is_nested(site):
    for seed in range(30):
        run_id = site.value(f"SELECT df.start({nested(random.Random(seed), range(20))})")
        assert site.value("SELECT df.explain(%s)", run_id) == site.durable.get(run_id).explain(), seed


def test_they_agree_on_a_node_that_the_root_does_not_reach(site):
    run = site.durable.start("SELECT 1")
    site.rows(
        """INSERT INTO df.nodes (id, instance_id, node_type, query, submitted_by)
        SELECT '000000ff', id, 'SQL', 'SELECT 2', submitted_by FROM df.instances"""
    )
    in_sql = site.rows("SELECT node_id, inferred_status FROM df.instance_nodes(%s)", run.id)
    assert in_sql == [(node.node_id, node.inferred_status) for node in run.nodes()]
    assert in_sql == [("00000001", "pending"), ("000000ff", "pending")]
    assert site.value("SELECT df.explain(%s)", run.id) == run.explain()
