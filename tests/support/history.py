"""Ended runs in bulk, written straight into the tables."""

import psycopg

_SCRIPT = """
SET session_replication_role = replica;
CREATE TEMP TABLE old AS
SELECT df._node_id(n) AS id, now() - n * interval '1 s' AS at FROM generate_series(1, {count}) n
WHERE NOT EXISTS (SELECT FROM df.instances WHERE id = df._node_id(n));
INSERT INTO df.instances SELECT id, id, '00000001', 'completed', df._current_role(), NULL, at, at, at FROM old;
INSERT INTO df._runs (id, submitted_by, graph, key, workflow, created_at, ended_at)
SELECT id, df._current_role(), '{{}}', id, 'old', at, at FROM old;
INSERT INTO df.nodes (id, instance_id, node_type, query, status, submitted_by, created_at)
SELECT '00000001', id, 'SQL', 'SELECT 1', 'completed', df._current_role(), at FROM old;
INSERT INTO df._executions SELECT id, 1, '{{}}', '{{1}}', id, 'completed', NULL, NULL, '{{}}' FROM old;
INSERT INTO df._attempts SELECT id, 1, '{{}}', '{{1}}', id, 1, gen_random_uuid(), NULL, at, at, NULL, false FROM old;
"""


def add_ended_runs(url, count, then=""):
    """`then` is more SQL, which also runs with triggers off."""
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in (_SCRIPT.format(count=count) + then, "VACUUM ANALYZE", "CHECKPOINT"):
            connection.execute(statement)
