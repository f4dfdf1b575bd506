-- Upgrades and forks. A client asks for one in df._runs.upgrade, and the run's next advance makes the move.

CREATE OR REPLACE FUNCTION df._graph_of(p_id text, p_handle uuid) RETURNS jsonb
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT coalesce(graph, (SELECT graph FROM df._graphs WHERE id = graph_id)) FROM df._runs
    WHERE id = p_id AND handle = p_handle;
$$;

CREATE OR REPLACE FUNCTION df._is_busy(p_due df._due) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN p_due.state = 'claimed' OR p_due.is_opaque OR p_due.kind = 'outcome';

CREATE OR REPLACE FUNCTION df._describe_upgrade(p_run df._runs) RETURNS jsonb LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    SELECT p_run.upgrade || jsonb_build_object('graph', p_run.upgrade ->> 'graph', 'rows', ARRAY(
        SELECT jsonb_build_object('id', id, 'kind', kind, 'node', node, 'item', item, 'is_busy', df._is_busy(d), 'limits', limits)
        FROM df._due d
        WHERE instance_id = p_run.id AND (kind IN ('work', 'child', 'outcome') OR state = 'holding')));
$$;

-- All of a run's executions. A run that has completed stores only a few, so the others are rebuilt from df.nodes and the step
-- log. A structure's result is left for the engine to work out from its children's.
CREATE OR REPLACE FUNCTION df._all_executions(p_id text) RETURNS SETOF df._executions LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN QUERY WITH shown AS (
        SELECT p_id, node, '{}'::integer[], df._generations(stamp), stamp, status,
               CASE WHEN status = 'completed' AND left_node IS NULL THEN coalesce((
                   SELECT value FROM df._attempts a
                   WHERE (instance_id, a.node, item) = (p_id, s.node, '{}') ORDER BY ended_at DESC LIMIT 1
               ), json_build_object('data', df._whole_result(p_id, result))) END,
               CASE WHEN status = 'failed' THEN json_build_object('type', 'Failed', 'message', error) END, '{}'::json
        FROM df.nodes, LATERAL (SELECT ('x' || id)::bit(32)::integer, status_details ->> 'execution_id') s(node, stamp)
        WHERE instance_id = p_id AND stamp IS NOT NULL AND (SELECT status FROM df.instances WHERE id = p_id) = 'completed'
          AND NOT EXISTS (SELECT FROM df._executions e WHERE e.instance_id = p_id AND e.node = s.node
                          AND (item <> '{}' OR (e.stamp, e.status) = (s.stamp, nodes.status)))
    )
    TABLE shown UNION ALL SELECT * FROM df._executions WHERE instance_id = p_id AND node NOT IN (SELECT node FROM shown);
END $$;

-- Whether a run's steps have been undone, or are about to be.
CREATE OR REPLACE FUNCTION df._is_undone(p_run df._runs) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN p_run.progress ->> 'undo_begun' IS NOT NULL
    OR p_run.cancel_reason IS NOT NULL AND p_run.has_undo AND p_run.ended_at IS NULL;

-- Whether a run has finished steps that its executions do not show yet.
CREATE OR REPLACE FUNCTION df._has_unfolded(p_id text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM df._due WHERE instance_id = p_id AND (kind = 'outcome' OR last_node > 0));

-- All that a client needs to try a move in memory.
CREATE OR REPLACE FUNCTION df._read_whole(p_id text, p_handle uuid, p_target jsonb) RETURNS json
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT json_build_object(
        'id', r.id, 'status', i.status, 'workflow', workflow, 'graph', own::text, 'next_graph', upgrade ->> 'graph',
        'is_on_target', coalesce(upgrade -> 'graph', own) IS NOT DISTINCT FROM p_target,
        'is_cancelled', cancel_reason IS NOT NULL,
        'resumes', resumes, 'is_undone', df._is_undone(r), 'has_unfolded', df._has_unfolded(p_id),
        'is_resuming', upgrade -> 'forked_at' IS NOT NULL
            OR EXISTS (SELECT FROM df._due WHERE instance_id = p_id AND kind = 'resume'),
        'executions', ARRAY(SELECT df._execution_json(e) FROM df._all_executions(p_id) e),
        'bindings', df._read_all_bindings(p_id),
        'returned', ARRAY(SELECT to_json(g) FROM df._returned g WHERE instance_id = p_id ORDER BY last),
        'busy', ARRAY(SELECT json_build_array(node, item) FROM df._due d WHERE instance_id = p_id AND df._is_busy(d)))
    FROM df._runs r JOIN df.instances i ON i.id = r.id, df._graph_of(p_id, p_handle) own WHERE r.id = p_id AND handle = p_handle;
$$;

CREATE OR REPLACE FUNCTION df._request_upgrade(p_id text, p_handle uuid, p_graph jsonb, p_workflow text) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_status text;
    v_is_same boolean;
BEGIN
    -- FOR UPDATE keeps any claim from passing on in the old graph once this has committed.
    SELECT status INTO v_status FROM df.instances
    WHERE id = p_id AND status IN ('pending', 'running', 'failed')
      AND EXISTS (SELECT FROM df._runs WHERE id = p_id AND handle = p_handle) FOR UPDATE;
    v_is_same := p_graph = df._graph_of(p_id, p_handle);
    UPDATE df._runs SET upgrade_refusal = NULL, upgrade = CASE WHEN NOT v_is_same OR upgrade -> 'forked_at' IS NOT NULL THEN
        coalesce(upgrade, '{}') || jsonb_build_object('graph', p_graph, 'workflow', p_workflow, 'edition', gen_random_uuid()) END
    WHERE id = p_id AND v_status IS NOT NULL;
    PERFORM df._wake(p_id, 'upgrade') WHERE v_status <> 'failed' AND NOT v_is_same;
    RETURN v_status IS NOT NULL;
END $$;

-- Ask for some runs to move to a graph, and return those that are live or have failed. A failed one moves when it is resumed.
CREATE OR REPLACE FUNCTION df._ask_upgrade(p_ids text[], p_graph jsonb, p_workflow text) RETURNS SETOF text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT FROM df._flatten(p_graph);
    SELECT id FROM unnest(p_ids) id WHERE df._request_upgrade(id, df._handle(id), p_graph, p_workflow);
$$;

-- Without a graph, the run moves to the current definition of its workflow.
CREATE OR REPLACE FUNCTION df.upgrade(instance_id text, fut text DEFAULT NULL) RETURNS boolean LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._handle(instance_id);
    SELECT EXISTS (
        SELECT FROM df._runs r, df._ask_upgrade(
            ARRAY[r.id], CASE WHEN fut IS NULL THEN (df._workflow(r.namespace, r.workflow)).graph ELSE df._root(fut) END, NULL)
        WHERE r.id = instance_id);
$$;

CREATE OR REPLACE FUNCTION df._refuse_upgrade(p_id text, p_reason text) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._runs SET upgrade = NULL, upgrade_refusal = p_reason WHERE id = p_id;
$$;

-- Give a locked run its new graph, and wipe its state, which the rest of the advance writes anew. p_numbers has the new
-- number of each step, and p_kept the due rows that go on.
CREATE OR REPLACE FUNCTION df._move(p_id text, p_numbers jsonb, p_kept json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_run df._runs := (SELECT r FROM df._runs r WHERE id = p_id);
    v_graph record := df._store_graph(v_run.upgrade -> 'graph');
    v_children text[];
BEGIN
    UPDATE df._runs
    SET graph = NULL, graph_id = v_graph.id, has_undo = v_graph.has_undo, edition = (upgrade ->> 'edition')::uuid,
        workflow = coalesce(upgrade ->> 'workflow', workflow), upgrade = NULL
    WHERE id = p_id;
    PERFORM df._forget_graphs(v_run.namespace, ARRAY[v_run.graph_id]);
    WITH dropped AS (
        DELETE FROM df._due
        WHERE instance_id = p_id AND kind <> 'wake' AND id NOT IN (SELECT id FROM json_to_recordset(p_kept) k(id uuid))
        RETURNING child_id
    )
    SELECT array_agg(child_id) INTO v_children FROM dropped;
    PERFORM df._give_up_children(p_id, v_children);
    UPDATE df._due d
    SET anchor = CASE WHEN k.limits ->> 'lasts' = 'true' AND d.kind = 'limit' THEN 0 ELSE k.node END, node = k.node,
        generation = k.generation, stamp = k.stamp, race = k.race,
        deadline = to_timestamp(k.deadline), payload = k.payload,
        -- Permits are given back at the cost that they were taken at.
        limits = CASE WHEN d.holds IS NULL THEN k.limits WHEN d.kind = 'work' THEN d.limits ELSE df._with_members(
            k.limits, json_build_object('needs', d.limits -> 'needs', 'costs', d.limits -> 'costs')) END
    FROM json_to_recordset(p_kept) k(
        id uuid, node integer, generation bigint[], stamp text, race integer[], deadline float8, payload json, limits json)
    WHERE d.id = k.id;
    -- If the new graph lacks a step, its attempts are kept under node 0.
    UPDATE df._attempts SET node = coalesce((p_numbers ->> node::text)::integer, 0)
    WHERE instance_id = p_id AND node BETWEEN 1 AND 10000;
    UPDATE df._runs SET parent_node = (p_numbers ->> parent_node::text)::integer WHERE parent_id = p_id AND parent_node <= 10000;
    DELETE FROM df._executions WHERE instance_id = p_id;
    DELETE FROM df._bindings WHERE instance_id = p_id;
    DELETE FROM df._returned WHERE instance_id = p_id;
    DELETE FROM df.nodes WHERE instance_id = p_id;
    INSERT INTO df.nodes (id, instance_id, node_type, query, result_name, left_node, right_node, submitted_by, database)
    SELECT n.id, p_id, node_type, query, result_name, left_node, right_node, v_run.submitted_by, v_run.database
    FROM df._graphs g,
         jsonb_to_recordset(g.nodes) n(id text, node_type text, query text, result_name text, left_node text, right_node text)
    WHERE g.id = v_graph.id;
END $$;
