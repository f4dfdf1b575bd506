-- Version 2 shows each node's lineage in df.nodes.status_details.

-- In the engine's lock order. A coordinator that comes now waits here, before it has called the old
-- df._show, so no write can slip in unstamped behind the backfill.
LOCK TABLE df._executions, df.nodes;

ALTER TABLE df.nodes ADD COLUMN status_details jsonb;

-- Runs that have ended are left unstamped: there may be millions, and the tables are locked.
UPDATE df.nodes n SET status_details = jsonb_build_object('execution_id', e.stamp)
FROM df.instances i JOIN df._executions e ON e.instance_id = i.id
WHERE i.status = 'running' AND (n.instance_id, n.id) = (i.id, df._node_id(e.node))
  AND df._is_last_item(i.id, e.node, e.item);

-- A row that would not change is left alone, as a branch's is once its own record has shown it.
-- A failure can change: a resume restamps the old one, and the node may fail anew at once.
CREATE OR REPLACE FUNCTION df._show(p_executions df._executions[]) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    UPDATE df.nodes n
    SET status = e.status, result = df._shown_result(e), updated_at = clock_timestamp(),
        error = CASE WHEN e.status = 'failed' THEN e.error ->> 'message' END,
        status_details = jsonb_build_object('execution_id', e.stamp)
    FROM unnest(p_executions) e
    WHERE n.instance_id = ANY (ARRAY[e.instance_id]) AND n.id BETWEEN df._node_id(e.node) AND df._node_id(e.node)
      AND (n.status <> e.status OR e.status = 'failed' OR n.status_details ->> 'execution_id' IS DISTINCT FROM e.stamp)
      AND (e.item = '{}' OR df._is_last_item(e.instance_id, e.node, e.item));
    RETURN coalesce(cardinality(p_executions), 0);
END $$;
