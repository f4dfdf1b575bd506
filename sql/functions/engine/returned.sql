-- The graphs that tasks return.

-- The ranges of nodes of the graphs that were returned in a subtree, and of those that they returned in turn.
CREATE OR REPLACE FUNCTION df._returned_in(p_id text, p_first integer, p_last integer, p_item integer[])
RETURNS TABLE (first integer, last integer) LANGUAGE sql STABLE BEGIN ATOMIC
    WITH RECURSIVE found(first, last) AS (
        SELECT r.first, r.last FROM generate_series(p_first, p_last) node, LATERAL (
            SELECT first, last FROM df._returned
            WHERE instance_id = p_id AND task = node AND item BETWEEN p_item AND p_item || 2147483647 OFFSET 0) r
        UNION ALL
        SELECT r.first, r.last FROM found f, LATERAL (
            SELECT first, last FROM df._returned WHERE instance_id = p_id AND task BETWEEN f.first AND f.last OFFSET 0) r
    )
    TABLE found;
END;

CREATE OR REPLACE FUNCTION df._read_returned(p_id text, p_node integer) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT to_json(r) FROM (SELECT first, task, graph, mount FROM df._returned
            WHERE instance_id = p_id AND last >= p_node ORDER BY last LIMIT 1) r
        WHERE first <= p_node
    );
END $$;

CREATE OR REPLACE FUNCTION df._read_returned_with_undo(p_id text) RETURNS json LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT coalesce(json_agg(first), '[]') FROM df._returned WHERE instance_id = p_id AND has_undo;
$$;

-- Remove from df.nodes the graph that is shown under a task. With p_forgets, remove it from every other table too.
CREATE OR REPLACE FUNCTION df._unmount(p_id text, p_task integer, p_item integer[], p_forgets boolean) RETURNS void
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    r record;
BEGIN
    FOR r IN SELECT * FROM df._returned_in(p_id, p_task, p_task, p_item) ORDER BY first LOOP
        UPDATE df.nodes SET left_node = NULL WHERE instance_id = p_id AND left_node = df._node_id(r.first);
        DELETE FROM df.nodes WHERE instance_id = p_id AND id BETWEEN df._node_id(r.first) AND df._node_id(r.last);
        CONTINUE WHEN NOT p_forgets;
        DELETE FROM df._executions WHERE instance_id = p_id AND node BETWEEN r.first AND r.last;
        DELETE FROM df._bindings WHERE instance_id = p_id AND node BETWEEN r.first AND r.last;
        DELETE FROM df._attempts WHERE instance_id = p_id AND node BETWEEN r.first AND r.last;
        DELETE FROM df._returned WHERE instance_id = p_id AND last = r.last;
    END LOOP;
END $$;

-- Put a graph under its task in df.nodes, unless the task is not there itself, or shows a later item's.
CREATE OR REPLACE FUNCTION df._show_returned(r df._returned) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_task df.nodes;
    v_shown record;
BEGIN
    SELECT * INTO v_task FROM df.nodes WHERE (instance_id, id) = (r.instance_id, df._node_id(r.task));
    SELECT item, generation INTO v_shown FROM df._returned
    WHERE instance_id = r.instance_id AND last >= ('x' || v_task.left_node)::bit(32)::integer ORDER BY last LIMIT 1;
    IF v_task.id IS NULL OR v_shown.generation[2:] > r.generation[2:] AND v_shown.generation[1] >= r.generation[1] THEN
        RETURN;
    END IF;
    PERFORM df._unmount(r.instance_id, r.task, v_shown.item, false) WHERE v_shown.item IS NOT NULL;
    WITH shown AS (
        INSERT INTO df.nodes (id, instance_id, node_type, query, result_name, left_node, right_node, submitted_by, database)
        SELECT id, r.instance_id, node_type, query, result_name, left_node, right_node, v_task.submitted_by, v_task.database
        FROM df._flatten(r.graph::jsonb, r.first)
    )
    UPDATE df.nodes SET left_node = df._node_id(r.first) WHERE (instance_id, id) = (r.instance_id, v_task.id);
END $$;

-- Store the graphs that an advance has mounted, before df._save. In a loop, each replaces the graph from the iteration before.
CREATE OR REPLACE FUNCTION df._mount(p_id text, p_returned json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    r df._returned;
BEGIN
    -- Check the foreign keys now. At the commit, their queries would be planned without this function's settings.
    SET CONSTRAINTS df.nodes_instance_identity_fkey, df.nodes_left_node_same_instance_fkey,
        df.nodes_right_node_same_instance_fkey IMMEDIATE;
    FOR r IN SELECT * FROM json_populate_recordset(NULL::df._returned, p_returned)
    ORDER BY (mount ->> 'depth')::integer, generation DESC LOOP
        r.instance_id := p_id;
        PERFORM df._unmount(p_id, r.task, r.item, true);
        INSERT INTO df._returned SELECT r.*;
        PERFORM df._show_returned(r);
        UPDATE df._runs SET has_undo = true WHERE r.has_undo AND id = p_id AND NOT has_undo AND cancel_reason IS NULL;
    END LOOP;
    SET CONSTRAINTS df.nodes_instance_identity_fkey, df.nodes_left_node_same_instance_fkey,
        df.nodes_right_node_same_instance_fkey DEFERRED;
END $$;
