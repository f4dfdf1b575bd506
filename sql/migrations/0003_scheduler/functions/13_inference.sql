-- Inferred statuses: the twin of pgdurable_celery/reporting/inference.py, which states the rules.
-- A property test holds the two equal.
--
-- Two things here are for the planner. It inlines the helpers only if their arguments are plain columns, which each OFFSET 0 ensures.
-- And it never makes a FULL JOIN a nested loop, however few rows it expects.

-- The generations in a stamp, outermost first, or NULL if there is no stamp to read.
CREATE OR REPLACE FUNCTION df._generations(p_stamp text) RETURNS bigint[] LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_stamp ~ '^[^:]+::[0-9]{1,18}(?:::[^:]+::[0-9]{1,18})*$' THEN
    string_to_array(substr(regexp_replace('::' || p_stamp, '::[^:]+::', ',', 'g'), 2), ',')::bigint[]
END;

-- Whether a stamp is older than an ancestor's, whose generations are p_current. Most only extend
-- that stamp, and need not be read.
CREATE OR REPLACE FUNCTION df._is_stale(p_stamp text, p_above text, p_current bigint[]) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN (NOT starts_with(p_stamp || '::', p_above || '::')
        AND (df._generations(p_stamp))[:cardinality(p_current)] < p_current) IS TRUE;

-- A node's children, by slot: 1 is the condition, 2 left and 3 right. An empty slot is NULL.
CREATE OR REPLACE FUNCTION df._children(p_type text, p_query text, p_left text, p_right text) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN p_type IN ('IF', 'LOOP') THEN ARRAY[substring(p_query FROM '"condition_node"\s*:\s*"([0-9a-f]{8})"'), p_left, p_right]
    WHEN p_type = 'JOIN' THEN ARRAY[NULL, p_left, p_right]
        || string_to_array(translate(substring(p_query FROM '"extra_nodes"\s*:\s*\[([^]]*)'), E'" \t\r\n', ''), ',')
    ELSE ARRAY[NULL, p_left, p_right]
END;

-- Nodes that the root does not reach, which only hand-written rows can be, have no ancestors.
CREATE OR REPLACE FUNCTION df._infer(p_id text) RETURNS TABLE (
    id text, node_type text, query text, result_name text, left_node text, right_node text, status text,
    result jsonb, status_details jsonb, inferred_status text, ancestor_id text, updated_at timestamptz
) LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
    -- Each row carries what a node's ancestors say: the stamp and generations now current, the one
    -- that has decided its fate, and the one that has gone furthest.
    WITH RECURSIVE walk(id, depth, above, current, decider, leader, lead) AS (
        SELECT root_node::text, 0, NULL::text, '{}'::bigint[], NULL::text, NULL::text, 0::bigint FROM df.instances WHERE id = p_id
        UNION ALL
        -- The depth is bounded against hand-written cycles. No task in those can have a child.
        SELECT c.id, CASE WHEN n.node_type = 'TASK' THEN 0 ELSE w.depth + 1 END, down.above, down.current,
               CASE WHEN n.node_type = 'COMPENSATE' AND c.slot = 3 THEN NULL
                    WHEN NOT own.is_stale AND (n.status IN ('completed', 'failed') OR n.skipped ? c.id) THEN w.id
                    WHEN n.node_type = 'IF' AND c.slot > 1 AND NOT own.is_stale AND (
                        SELECT count(*) = 1 AND bool_and(arm.id <> c.id) FROM df.nodes arm
                        WHERE arm.instance_id = p_id AND arm.id IN (n.left_node, n.right_node) AND arm.status <> 'pending'
                          AND NOT df._is_stale(arm.status_details ->> 'execution_id', down.above, down.current)
                    ) THEN w.id
                    ELSE w.decider END,
               CASE WHEN down.leads THEN w.id ELSE w.leader END,
               CASE WHEN down.leads THEN down.current[cardinality(down.current)] ELSE w.lead END
        FROM walk w,
             LATERAL (
                 SELECT node_type, query, left_node, right_node, status, status_details ->> 'execution_id' AS stamp,
                        status_details -> 'skipped' AS skipped
                 FROM df.nodes WHERE (instance_id, id) = (p_id, w.id) OFFSET 0
             ) n,
             LATERAL (
                 SELECT df._is_stale(n.stamp, w.above, w.current),
                        CASE WHEN n.stamp = w.above THEN w.current ELSE df._generations(n.stamp) END
                 WHERE n.left_node IS NOT NULL OFFSET 0
             ) own(is_stale, generations),
             LATERAL (
                 SELECT CASE WHEN is_current THEN n.stamp ELSE w.above END,
                        CASE WHEN is_current THEN own.generations ELSE w.current END,
                        is_current AND own.generations[cardinality(own.generations)] >= w.lead
                 FROM (SELECT NOT own.is_stale AND own.generations IS NOT NULL) s(is_current)
             ) down(above, current, leads),
             unnest(df._children(n.node_type, n.query, n.left_node, n.right_node)) WITH ORDINALITY c(id, slot)
        WHERE (w.depth < 256 OR n.node_type = 'TASK') AND c.id IS NOT NULL
    ),
    reached AS (
        SELECT n.*, n.status_details ->> 'execution_id' AS stamp, w.depth, w.above, w.current, w.decider, w.leader
        FROM (SELECT * FROM df.nodes WHERE instance_id = p_id) n FULL JOIN walk w ON w.id = n.id OFFSET 0
    )
    SELECT DISTINCT ON (id) id, node_type, query, result_name, left_node, right_node, status, result, status_details,
           CASE WHEN is_final THEN status WHEN decider IS NOT NULL OR has_ended THEN 'skipped'
                WHEN is_stale THEN 'pending' ELSE status END,
           CASE WHEN is_final THEN NULL WHEN decider IS NOT NULL OR has_ended THEN decider WHEN is_stale THEN leader END,
           updated_at
    FROM (SELECT *, df._is_stale(stamp, above, current) AS is_stale FROM reached WHERE id IS NOT NULL OFFSET 0) n,
         LATERAL (
             SELECT status IN ('completed', 'failed') AND NOT is_stale,
                    (SELECT i.status NOT IN ('pending', 'running') FROM df.instances i WHERE i.id = p_id)
         ) f(is_final, has_ended)
    ORDER BY id, depth;
$$;

CREATE OR REPLACE FUNCTION df.instance_nodes(instance_id_param text)
RETURNS TABLE (
    node_id text, node_type text, query text, result_name text, left_node text, right_node text, status text,
    result text, status_details text, inferred_status text, inferred_status_from_ancestor_id text, updated_at timestamptz
) LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT n.id, n.node_type, n.query, n.result_name, n.left_node, n.right_node, n.status,
           df._whole_result(instance_id_param, n.result)::text, n.status_details::text, n.inferred_status, n.ancestor_id, n.updated_at
    FROM df._infer(instance_id_param) n;
END;
