-- Which tasks and workflows the live runs still need. Only the schema's owner sees the rows that this reads.

-- The tasks and the workflows that a graph names, those of its children included.
CREATE OR REPLACE FUNCTION df._named_in(p_graph jsonb) RETURNS TABLE (kind text, name text) LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    SELECT DISTINCT CASE WHEN node ->> 'node_type' = 'TASK' THEN 'task' ELSE 'workflow' END,
           coalesce(config ->> 'task', config ->> 'workflow')
    FROM jsonb_path_query(p_graph, 'strict $.** ? (@.node_type == "TASK" || @.node_type == "CHILD")') node,
         df._parse_object(node ->> 'query') config
    WHERE node #> '{options,graph}' IS NULL AND config -> 'graph' IS NULL;
END;

-- Whether a run may still reach a node that names this task or workflow. A node in a running loop or map may always run again.
CREATE OR REPLACE FUNCTION df._still_needs(p_id text, p_kind text, p_name text) RETURNS boolean LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE nodes AS MATERIALIZED (SELECT * FROM df._infer(p_id)),
    repeated(id) AS (
        SELECT id FROM nodes WHERE node_type IN ('LOOP', 'MAP') AND inferred_status = 'running'
        UNION SELECT unnest(df._children(node_type, query, left_node, right_node)) FROM repeated JOIN nodes USING (id)
    ), own AS (
        SELECT *, CASE WHEN node_type IN ('TASK', 'CHILD') THEN df._parse_object(query) ->> p_kind END = p_name AS names_it,
               inferred_status IN ('pending', 'running') AND (left_node IS NULL OR node_type <> 'TASK')
                   OR id IN (TABLE repeated) AS is_ahead
        FROM nodes
    )
    SELECT bool_or(is_ahead AND names_it) OR bool_or(names_it) IS NOT TRUE AND bool_or(is_ahead AND node_type = 'CHILD') FROM own;
$$;

-- What live runs and schedules need, and is not among these tasks and workflows. Up to 2,000 runs are looked at for each.
CREATE OR REPLACE FUNCTION df._unmet(p_namespace text, p_tasks jsonb, p_workflows jsonb)
RETURNS TABLE (kind text, name text, count bigint, example text) LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp
SET jit = off AS $$
    WITH live AS MATERIALIZED (
        SELECT r.id, graph_id, graph FROM df.instances i JOIN df._runs r ON r.id = i.id
        WHERE i.status IN ('pending', 'running') AND namespace = p_namespace
    ), graphs(graph, ids) AS (
        SELECT (SELECT graph FROM df._graphs WHERE id = graph_id), array_agg(id) FROM live
        WHERE graph_id IS NOT NULL GROUP BY graph_id
        UNION ALL SELECT graph, array_agg(id) FROM live WHERE graph IS NOT NULL GROUP BY graph
        UNION ALL SELECT g.graph::jsonb, ARRAY[id] FROM live JOIN df._returned g ON g.instance_id = live.id
    ), suspects AS MATERIALIZED (
        SELECT DISTINCT kind, name, unnest(ids[:2000]) AS id FROM graphs, df._named_in(graph)
        WHERE NOT CASE WHEN kind = 'task' THEN p_tasks ELSE p_workflows END ? name
    )
    SELECT kind, name, count(*), min(example) FROM (
        SELECT kind, name, 'run ' || id AS example FROM suspects WHERE df._still_needs(id, kind, name)
        UNION ALL
        SELECT 'workflow', workflow, 'the schedule ' || key FROM df._schedules
        WHERE namespace = p_namespace AND submitted_by <> 0 AND NOT p_workflows ? workflow
    ) needs GROUP BY 1, 2 ORDER BY 1, 2;
$$;

-- For each workflow, how many live runs are on an old graph. p_graphs gives the text of each workflow's current graph.
CREATE OR REPLACE FUNCTION df._outdated(p_namespace text, p_graphs jsonb) RETURNS json LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT coalesce(json_object_agg(workflow, runs), '{}') FROM (
        SELECT workflow, sum(runs) AS runs FROM (
            SELECT workflow, graph_id, graph, count(*) AS runs FROM df.instances i JOIN df._runs r ON r.id = i.id
            WHERE i.status IN ('pending', 'running') AND namespace = p_namespace AND p_graphs ? workflow GROUP BY 1, 2, 3
        ) kinds WHERE coalesce(graph, (SELECT graph FROM df._graphs WHERE id = graph_id)) <> (
            p_graphs ->> workflow)::jsonb GROUP BY 1
    ) old;
$$;
