-- Saving an advance.
--
-- Starting a statement costs PostgreSQL more than its rows do, so these functions use few statements. For the same reason they
-- call a function by assigning its result, which starts no statement, rather than with PERFORM.

-- Copy executions to df.nodes, and say how many. A node inside a map shows its highest item. The
-- join has no "=", which leaves the planner no way but a lookup for each execution.
-- A resume makes a failed execution pending, and it still shows as failed until it runs again.
CREATE OR REPLACE FUNCTION df._show(p_executions df._executions[]) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    UPDATE df.nodes n
    SET status = CASE WHEN e.error IS NULL THEN e.status ELSE 'failed' END, result = df._shown_result(e),
        updated_at = clock_timestamp(), error = e.error ->> 'message',
        status_details = jsonb_build_object('execution_id', e.stamp)
            || CASE WHEN e.progress -> 'skipped' IS NULL THEN '{}' ELSE df._skipped(e) END
    FROM unnest(p_executions) e
    WHERE n.instance_id = ANY (ARRAY[e.instance_id]) AND n.id BETWEEN df._node_id(e.node) AND df._node_id(e.node)
      AND (n.status <> e.status OR e.error IS NOT NULL OR n.status_details ->> 'execution_id' IS DISTINCT FROM e.stamp
           OR e.progress -> 'skipped' IS NOT NULL OR n.status_details ? 'skipped')
      AND (e.item = '{}' OR df._is_last_item(e.instance_id, e.node, e.item));
    RETURN coalesce(cardinality(p_executions), 0);
END $$;

-- The children that a structure will not enter, though it is still running.
CREATE OR REPLACE FUNCTION df._skipped(p_execution df._executions) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN jsonb_build_object('skipped', ARRAY(
        SELECT df._node_id(n::bigint) FROM json_array_elements_text(p_execution.progress -> 'skipped') n));
END $$;

CREATE OR REPLACE FUNCTION df._shown_result(p_execution df._executions) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN coalesce(p_execution.error -> 'message',
    CASE WHEN p_execution.status = 'completed' THEN p_execution.value -> 'data' END)::jsonb;

CREATE OR REPLACE FUNCTION df._is_last_item(p_id text, p_node integer, p_item integer[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM df._executions WHERE instance_id = p_id AND node = p_node AND item > p_item);
END $$;

-- Store executions, and return how many were accepted. A write from an older generation is dropped, and so is one that would
-- change a final status within a generation.
--
-- With p_is_last the run has completed and will never read them again, so most go only to df.nodes.
CREATE OR REPLACE FUNCTION df._write_executions(p_id text, p_executions json, p_is_last boolean DEFAULT false) RETURNS integer
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_written df._executions[];
BEGIN
    WITH given AS MATERIALIZED (
        SELECT (p_id, node, item, generation, stamp, status, df._keep(p_id, value), error,
            coalesce(progress, '{}'))::df._executions AS e,
               NOT p_is_last OR item <> '{}' OR progress::text <> '{}' OR node = 1 AND generation[1] > 1 AS is_stored
        FROM json_populate_recordset(NULL::df._executions, p_executions)
    ), written AS (
        INSERT INTO df._executions AS stored SELECT (e).* FROM given WHERE is_stored
        ON CONFLICT (instance_id, node, item) DO UPDATE
        SET (generation, stamp, status, value, error, progress) =
            (excluded.generation, excluded.stamp, excluded.status, excluded.value, excluded.error, excluded.progress)
        WHERE excluded.generation > stored.generation
           OR excluded.generation = stored.generation AND stored.status IN ('pending', 'running')
        RETURNING stored AS e
    )
    SELECT array_agg(e) INTO v_written FROM (TABLE written UNION ALL SELECT e FROM given WHERE is_stored IS NOT TRUE) shown;
    RETURN df._show(v_written);
END $$;

-- Each node of some subtrees, with the range of its items there. OFFSET 0 makes callers look these up
-- one by one, so that they read nothing of a map's other items.
CREATE OR REPLACE FUNCTION df._members(p_subtrees json)
RETURNS TABLE (node integer, first_item integer[], last_item integer[], since bigint[], before bigint[])
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT generate_series(s.first, s.last), s.item, s.item || 2147483647, s.since, s.before
    FROM json_to_recordset(p_subtrees) s(first integer, last integer, item integer[], since bigint[], before bigint[]);
END;

-- Delete the due rows of some subtrees, which voids their tokens. This raises if an outcome has been recorded there since the run
-- was locked. That outcome has taken effect, so the advance must be done again with it.
CREATE OR REPLACE FUNCTION df._abandon(p_id text, p_subtrees json, p_has_returned boolean) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_ids uuid[];
    v_overtaken boolean;
    v_children text[];
    v_emitters df._due[];
BEGIN
    IF p_has_returned THEN
        SELECT json_agg(s) INTO p_subtrees
        FROM json_to_recordset(p_subtrees) own(first integer, last integer, item integer[]), LATERAL (
            SELECT own.* UNION ALL SELECT first, last, own.item FROM df._returned_in(p_id, own.first, own.last, own.item)) s;
    END IF;
    v_ids := ARRAY(
        SELECT DISTINCT d.id FROM df._members(p_subtrees) m, LATERAL (
            SELECT id FROM df._due
            WHERE instance_id = p_id AND anchor = m.node AND item BETWEEN m.first_item AND m.last_item OFFSET 0
        ) d
    );
    WITH voided AS (
        DELETE FROM df._due v WHERE id = ANY (v_ids)
        -- A statement is rolled back, but a task or a request that has begun takes effect all the same.
        RETURNING kind, last_node, child_id, emitted, v, CASE WHEN state = 'claimed' AND df._has_effect(payload) THEN df._log(
            v, clock_timestamp(), NULL, '{"type": "Abandoned", "message": "the run went on, or ended, without its outcome"}',
            true, NULL) END
    )
    -- A row also counts if it has gone missing. Its claim has then ended meanwhile, which changes its id to its task's.
    SELECT bool_or(kind = 'outcome' OR last_node IS NOT NULL) OR count(*) < cardinality(v_ids),
           array_agg(child_id) FILTER (WHERE child_id IS NOT NULL), array_agg(v) FILTER (WHERE emitted IS NOT NULL)
    INTO v_overtaken, v_children, v_emitters FROM voided;
    IF v_overtaken THEN
        RAISE SQLSTATE 'DF004' USING MESSAGE = 'an outcome has overtaken this advance, which will be redone';
    END IF;
    PERFORM df._give_up_children(p_id, v_children);
    IF v_emitters IS NOT NULL THEN
        PERFORM df._supersede(d, 'stopped') FROM unnest(v_emitters) d;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION df._clear(p_id text, p_subtrees json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    m record;
BEGIN
    FOR m IN SELECT * FROM df._members(p_subtrees) LOOP
        DELETE FROM df._bindings WHERE instance_id = p_id AND node = m.node AND item BETWEEN m.first_item AND m.last_item;
        DELETE FROM df._executions WHERE instance_id = p_id AND node = m.node AND item BETWEEN m.first_item AND m.last_item;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION df._end_run(p_id text, p_end json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_run record;
BEGIN
    UPDATE df._runs r
    SET is_paused = false, is_spared = false,
        kept_until = CASE WHEN p_end ->> 'status' = 'completed' THEN clock_timestamp() + keep_for END,
        (result, error, undo_failed, ended_at) = (
        SELECT df._keep(p_id, value), error, coalesce(undo_failed, false), clock_timestamp()
        FROM json_to_record(p_end) e(value json, error json, undo_failed boolean))
    WHERE id = p_id RETURNING EXISTS (SELECT FROM df._workers WHERE namespace = r.namespace AND hooks IS NOT NULL) AS has_hooks,
        EXISTS (SELECT FROM df._shared_steps WHERE instance_id = p_id) AS has_shared_steps,
        EXISTS (SELECT FROM df._streams WHERE instance_id = p_id) AS has_streams INTO v_run;
    IF v_run.has_streams THEN  -- Any one of them wakes all the run's readers.
        UPDATE df._streams SET written_by = pg_current_xact_id()
        WHERE (instance_id, name) = (p_id, (SELECT max(name) FROM df._streams WHERE instance_id = p_id));
    END IF;
    IF v_run.has_shared_steps THEN
        PERFORM df._leave_shared_steps(p_id, p_end ->> 'status' = 'completed');
    END IF;
    IF p_end ->> 'status' <> 'completed' THEN
        PERFORM df._owe_tasks(p_id, p_end);
    END IF;
    IF v_run.has_hooks THEN
        PERFORM df._start_hooks(r, p_end ->> 'status') FROM df._runs r WHERE id = p_id;
    END IF;
    UPDATE df.instances
    SET status = p_end ->> 'status', updated_at = clock_timestamp(),
        completed_at = CASE WHEN p_end ->> 'status' = 'completed' THEN clock_timestamp() END
    WHERE id = p_id AND status IN ('pending', 'running');
    DELETE FROM df._signals WHERE instance_id = p_id AND (p_end ->> 'status' <> 'failed'  -- It may be resumed.
        OR (SELECT payload ->> 'is_fleeting' FROM df._due WHERE id = wake) = 'true');
    PERFORM df._report_to_parents(p_id);
END $$;

-- Add waits that have ended to the step log, as attempts with the number 0. One advance can end a node's wait many times.
CREATE OR REPLACE FUNCTION df._log_waits(p_id text, p_executions json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO df._attempts (
        instance_id, node, item, generation, stamp, attempt, task_id, started_at, ended_at, error, at_least_once, value)
    SELECT p_id, node, item, generation, stamp, 0, gen_random_uuid(), to_timestamp((progress ->> 'waiting_since')::float8),
           to_timestamp((progress ->> 'waited_until')::float8) + ordinality * interval '1 us', error, false, df._keep(p_id, value)
    FROM json_populate_recordset(NULL::df._executions, p_executions) WITH ORDINALITY ON CONFLICT DO NOTHING;
END $$;

-- Delete the steps of a loop's old iterations, and the large results of all but its recent ones.
CREATE OR REPLACE FUNCTION df._prune(p_id text, p_subtrees json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    WITH old AS MATERIALIZED (
        SELECT a.* FROM json_array_elements(p_subtrees) s, json_to_record(s) r(recent bigint[]),
            df._members(json_build_array(s)) m, LATERAL (
            SELECT ctid AS place, generation < m.before AS is_expired FROM df._attempts
            WHERE instance_id = p_id AND node = m.node AND item BETWEEN m.first_item AND m.last_item
              AND generation >= m.since AND generation < r.recent
              AND (generation < m.before OR pg_column_size(value) > 4096 OR starts_with(value::text, '{"kept"')) OFFSET 0
        ) a
    ), deleted AS (DELETE FROM df._attempts WHERE ctid = ANY (ARRAY(SELECT place FROM old WHERE is_expired)))
    UPDATE df._attempts SET value = NULL
    WHERE ctid = ANY (ARRAY(SELECT place FROM old EXCEPT SELECT place FROM old WHERE is_expired));
    -- A step that uses a value again changes its used_at. Matching on that spares the value even if the step commits meanwhile.
    DELETE FROM df._values v USING (
        SELECT digest, used_at FROM df._values WHERE instance_id = p_id AND digest <> ALL (ARRAY(
            SELECT value ->> 'kept' FROM (
                SELECT value FROM df._attempts WHERE instance_id = p_id
                UNION ALL SELECT value FROM df._executions WHERE instance_id = p_id
                UNION ALL SELECT value FROM df._bindings WHERE instance_id = p_id
            ) used WHERE starts_with(value::text, '{"kept"')
        )) OFFSET 0
    ) unused
    WHERE (v.instance_id, v.digest, v.used_at) = (p_id, unused.digest, unused.used_at);
END $$;

-- Note the queue on which a graph's runs begin: see df._graphs. When that is first known, the graph's unsorted starts move to
-- that queue.
CREATE OR REPLACE FUNCTION df._cache_first_queue(p_graph bigint, p_queue text, p_namespace text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_queue text;
BEGIN
    UPDATE df._graphs SET queue = CASE WHEN queue IS NULL THEN p_queue ELSE '' END WHERE id = (
        SELECT id FROM df._graphs WHERE id = p_graph AND (queue IN ('', p_queue)) IS NOT TRUE FOR NO KEY UPDATE SKIP LOCKED
    ) RETURNING queue INTO v_queue;
    IF v_queue <> '' THEN
        UPDATE df._due SET line = 'new', queue = coalesce(nullif(v_queue, '*'), ''), written_by = pg_current_xact_id()
        WHERE id = ANY (ARRAY(
            SELECT d.id FROM df._runs r, LATERAL (
                SELECT id FROM df._due WHERE instance_id = r.id AND anchor IS NULL AND line = 'unsorted' FOR UPDATE SKIP LOCKED
            ) d WHERE r.graph_id = p_graph AND r.namespace = p_namespace AND r.version = 0
        ));
    END IF;
END $$;

-- Save one advance of a locked run; arguments with nothing to say are NULL. Returns whether some other run
-- has become due, which the relays should hear of.
--
-- p_children are runs to start, by the id of the due row that waits for each. p_queue is for the first advance:
-- see df._graphs.
CREATE OR REPLACE FUNCTION df._save(
    p_id text, p_consumed uuid[], p_abandoned json, p_children json, p_progress json, p_cleared json, p_pruned json,
    p_executions json, p_bindings json, p_due json, p_end json, p_queue text DEFAULT NULL
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_run record;
    v_now timestamptz := clock_timestamp();
    v_count integer;
BEGIN
    UPDATE df._runs SET version = version + 1, progress = coalesce(p_progress, progress)
    WHERE id = p_id RETURNING version, handle, namespace, graph_id, priority, turn, not_before, progress, is_paused INTO v_run;
    IF v_run.version = 1 AND p_end IS NULL THEN
        UPDATE df.instances SET status = 'running', updated_at = v_now WHERE id = p_id AND status = 'pending';
    END IF;
    DELETE FROM df._due WHERE id = ANY (p_consumed || v_run.handle);
    IF p_queue IS NOT NULL THEN
        PERFORM df._cache_first_queue(v_run.graph_id, p_queue, v_run.namespace);
    END IF;
    IF p_abandoned IS NOT NULL THEN
        PERFORM df._abandon(p_id, p_abandoned, v_run.progress -> 'last_node' IS NOT NULL);
    END IF;
    IF p_due IS NOT NULL THEN
        INSERT INTO df._due (
            id, instance_id, namespace, kind, state, ready_at, due_at, queue, line, priority, anchor, item, race, deadline,
            is_undo, signal, task_id, node, generation, stamp, payload, limits, rank, turn, waiting_since
        )
        SELECT id, p_id, v_run.namespace, kind,
               CASE WHEN due_at IS NOT NULL THEN 'scheduled' WHEN kind IN ('work', 'limit') THEN 'ready'
                    WHEN kind IN ('signal', 'child') THEN 'awaiting ' || kind ELSE 'parked' END,
               to_timestamp(ready_at), to_timestamp(due_at), coalesce(queue, ''), coalesce(line, 'advance'),
               coalesce(priority, 0),
               node, item, race, to_timestamp(deadline), is_undo IS TRUE, signal, CASE WHEN kind = 'work' THEN id END,
               node, generation, stamp, payload, limits, CASE WHEN line IS NULL THEN 0 ELSE v_run.priority END,
               CASE WHEN line IS NULL THEN 0 ELSE v_run.turn END, CASE WHEN due_at IS NOT NULL THEN v_now END
        FROM json_to_recordset(p_due) r(
            id uuid, kind text, ready_at float8, due_at float8, queue text, line df._line, priority smallint, node integer,
            item integer[], race integer[], deadline float8, is_undo boolean, signal text, generation bigint[], stamp text,
            payload json, limits json
        );
    END IF;
    IF v_run.not_before IS NOT NULL THEN  -- It takes in starts for as long as it waits for its root's limit.
        DELETE FROM df._debounces WHERE instance_id = p_id
          AND NOT EXISTS (SELECT FROM df._due WHERE instance_id = p_id AND limits ->> 'is_first' = 'true' AND holds IS NULL);
    END IF;
    IF p_cleared IS NOT NULL THEN
        PERFORM df._clear(p_id, p_cleared);
    END IF;
    v_count := df._write_executions(p_id, p_executions, p_end ->> 'status' IS NOT DISTINCT FROM 'completed');
    IF p_bindings IS NOT NULL THEN
        INSERT INTO df._bindings
        SELECT p_id, node, item, name, generation, df._keep(p_id, value), clock_timestamp()
        FROM json_populate_recordset(NULL::df._bindings, p_bindings)
        ON CONFLICT (instance_id, node, item, name) DO UPDATE
        SET generation = excluded.generation, value = excluded.value, bound_at = excluded.bound_at;
    END IF;
    IF p_pruned IS NOT NULL THEN
        PERFORM df._prune(p_id, p_pruned);
    END IF;
    IF p_end IS NOT NULL THEN
        IF v_run.is_paused THEN
            PERFORM df._unpause_children(p_id);
        END IF;
        PERFORM df._end_run(p_id, p_end);
    END IF;
    IF p_children IS NOT NULL THEN
        PERFORM df._start_child(p_id, key::uuid, value) FROM json_each(p_children);
    END IF;
    RETURN p_children IS NOT NULL OR current_setting('df.woke', true) IS NOT DISTINCT FROM 'true';
END $$;
