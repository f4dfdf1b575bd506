"""The SQL inference and drawing equal Python's, on random graphs stopped at random points."""

import json
import random

from tests.support.random_graphs import drive, random_tree, to_graph
from tests.support.simulator import Simulator


def test_sql_and_python_agree(site):
    seen = set()
    with site.connect(autocommit=True) as connection:
        for seed in range(250):
            rng = random.Random(seed)
            graph = to_graph(random_tree(rng, depth=rng.randint(1, 4)))
            run = site.durable.start(graph, label=rng.choice([None, "two\nlines"]))
            simulator = Simulator(graph, run_id=run.id)
            drive(simulator, rng, steps=rng.randint(0, 12))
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
