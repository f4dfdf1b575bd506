-- Inferred statuses: the twin of pgdurable_celery/reporting/inference.py, which states the rules.
-- A property test holds the two equal.

-- The generations in a stamp, outermost first, or NULL if there is no stamp to read.
CREATE FUNCTION df._generations(p_details jsonb) RETURNS bigint[] LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_details ->> 'execution_id' ~ '^[^:]+::[0-9]{1,18}(?:::[^:]+::[0-9]{1,18})*$' THEN
    string_to_array(substr(regexp_replace('::' || (p_details ->> 'execution_id'), '::[^:]+::', ',', 'g'), 2), ',')::bigint[]
END;

-- A node's children in the order they are drawn. Slot 1 is the condition, 2 left, 3 right.
CREATE FUNCTION df._children(p_type text, p_query text, p_left text, p_right text)
RETURNS TABLE (slot integer, id text) LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    SELECT n::integer, child
    FROM unnest(CASE
        WHEN p_type IN ('IF', 'LOOP') THEN ARRAY[substring(p_query FROM '"condition_node"\s*:\s*"([0-9a-f]{8})"'), p_left, p_right]
        WHEN p_type = 'JOIN' THEN ARRAY[NULL, p_left, p_right]
            || string_to_array(translate(substring(p_query FROM '"extra_nodes"\s*:\s*\[([^]]*)'), E'" \t\r\n', ''), ',')
        WHEN p_left IS NOT NULL THEN ARRAY[NULL, p_left, p_right]
    END) WITH ORDINALITY c(child, n)
    WHERE child IS NOT NULL;
END;

-- Nodes that the root does not reach, which only hand-written rows can be, have no ancestors.
CREATE FUNCTION df._infer(p_id text) RETURNS TABLE (id text, inferred_status text, ancestor_id text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET enable_seqscan = off AS $$
    WITH RECURSIVE run AS (
        SELECT root_node, status NOT IN ('pending', 'running') AS has_ended FROM df.instances WHERE id = p_id
    ),
    -- Each row carries what the node's ancestors say: the generations now current, the one that has
    -- decided its fate, and the one that has gone furthest.
    walk AS (
        SELECT n.id::text, n.node_type, n.query, n.left_node::text, n.right_node::text, n.status, 0 AS depth,
               false AS is_stale, df._generations(n.status_details) AS own,
               '{}'::bigint[] AS current, NULL::text AS decider, NULL::text AS leader, 0::bigint AS lead
        FROM run JOIN df.nodes n ON (n.instance_id, n.id) = (p_id, run.root_node)
        UNION ALL
        SELECT n.id, n.node_type, n.query, n.left_node, n.right_node, n.status, w.depth + 1,
               coalesce(n.own[:cardinality(down.current)] < down.current, false), n.own, down.current,
               CASE WHEN w.node_type = 'COMPENSATE' AND c.slot = 3 THEN NULL
                    WHEN NOT w.is_stale AND w.status IN ('completed', 'failed') THEN w.id
                    WHEN w.node_type = 'IF' AND c.slot > 1 AND NOT w.is_stale AND (
                        SELECT count(*) = 1 AND bool_and(arm.id <> n.id) FROM df.nodes arm
                        WHERE arm.instance_id = p_id AND arm.id IN (w.left_node, w.right_node) AND arm.status <> 'pending'
                          AND ((df._generations(arm.status_details))[:cardinality(down.current)] < down.current) IS NOT TRUE
                    ) THEN w.id
                    ELSE w.decider END,
               CASE WHEN down.leads THEN w.id ELSE w.leader END,
               CASE WHEN down.leads THEN w.own[cardinality(w.own)] ELSE w.lead END
        FROM walk w,
             LATERAL (
                 SELECT CASE WHEN NOT w.is_stale THEN coalesce(w.own, w.current) ELSE w.current END,
                        NOT w.is_stale AND w.own[cardinality(w.own)] >= w.lead
             ) down(current, leads),
             df._children(w.node_type, w.query, w.left_node, w.right_node) c,
             LATERAL (
                 SELECT id::text, node_type, query, left_node::text, right_node::text, status, df._generations(status_details) AS own
                 FROM df.nodes WHERE (instance_id, id) = (p_id, c.id) LIMIT 1
             ) n
        WHERE w.depth < 256
    ),
    reached AS (
        SELECT DISTINCT ON (id) id, status, is_stale, decider, leader FROM (
            SELECT id, status, is_stale, decider, leader, depth FROM walk
            UNION ALL
            SELECT id, status, false, NULL, NULL, 1000 FROM df.nodes WHERE instance_id = p_id
        ) every ORDER BY id, depth
    )
    SELECT id,
           CASE WHEN is_final THEN status WHEN decider IS NOT NULL OR has_ended THEN 'skipped'
                WHEN is_stale THEN 'pending' ELSE status END,
           CASE WHEN is_final THEN NULL WHEN decider IS NOT NULL OR has_ended THEN decider WHEN is_stale THEN leader END
    FROM run, reached, LATERAL (SELECT status IN ('completed', 'failed') AND NOT is_stale) f(is_final);
$$;

DROP FUNCTION df.instance_nodes(text);
CREATE FUNCTION df.instance_nodes(instance_id_param text)
RETURNS TABLE (
    node_id text, node_type text, query text, result_name text, left_node text, right_node text, status text,
    result text, status_details text, inferred_status text, inferred_status_from_ancestor_id text, updated_at timestamptz
) LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT n.id, n.node_type, n.query, n.result_name, n.left_node, n.right_node, n.status, n.result::text,
           n.status_details::text, i.inferred_status, i.ancestor_id, n.updated_at
    FROM df._infer(instance_id_param) i,
         LATERAL (SELECT * FROM df.nodes WHERE (instance_id, id) = (instance_id_param, i.id) LIMIT 1) n;
END;
