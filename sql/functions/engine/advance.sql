-- What a coordinator calls before an advance, to lock the run, take its events and read its state.
--
-- The engine's queries are functions so that their plans are cached without prepared statements,
-- which neither a node's session reset nor PgBouncer would keep. A plan made while a table is
-- small stays in use after it has grown, so their settings rule out the bad ones: a sequential
-- scan, a sort in place of the index that has the order, and a bitmap scan of df._due, which meets
-- the same dead rows every time. tests/faults/test_reads.py counts the rows that they read.

-- Seconds since 1970. It is numeric because a float would be rounded when it is printed with a low extra_float_digits.
CREATE OR REPLACE FUNCTION df._epoch(p_time timestamptz) RETURNS numeric LANGUAGE sql STABLE
RETURN extract(epoch FROM p_time);

-- A claim that has been passed on points to steps that no advance has folded in. This hands those steps to a new due row, which
-- is an event, so that the next advance replays them. The caller then clears the claim's last_node.
CREATE OR REPLACE FUNCTION df._cut(p_due df._due) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO df._due (instance_id, namespace, kind, state, ready_at, anchor, item, last_node, last_at, size)
    VALUES (p_due.instance_id, p_due.namespace, 'passed', 'ready', least(p_due.last_at, clock_timestamp()), p_due.anchor,
            p_due.item, p_due.last_node, p_due.last_at, p_due.size);
END $$;

-- Follow the step log back from one step, and return the steps that have not been folded in, the last one first.
CREATE OR REPLACE FUNCTION df._unfolded(p_id text, p_item integer[], p_node integer, p_at timestamptz) RETURNS json[]
LANGUAGE plpgsql STRICT STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_step json;
    v_steps json[];
BEGIN
    WHILE p_node > 0 LOOP
        SELECT json_build_object(
                   'node', node, 'generation', generation, 'at', df._epoch(ended_at), 'passed_at', passed_at::text,
                   'value', df._whole(p_id, value)::text, 'error', error),
               after_node, after_at
        INTO v_step, p_node, p_at FROM df._attempts WHERE (instance_id, node, item, ended_at) = (p_id, p_node, p_item, p_at);
        EXIT WHEN NOT FOUND;
        v_steps := v_steps || v_step;
    END LOOP;
    RETURN CASE WHEN p_node = 0 THEN v_steps || json_build_object('node', 0, 'at', df._epoch(p_at)) ELSE v_steps END;
END $$;

-- Whether a role's SQL nodes run on the workers' own connections. A superuser worker logs in as the owner, if that can log in.
CREATE OR REPLACE FUNCTION df._is_workers_own(p_role regrole) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN df._acting_role(p_role) = df._current_role() THEN true
            ELSE p_role = df._owner() AND NOT EXISTS (SELECT FROM pg_roles WHERE oid = p_role AND rolcanlogin) END;

-- A run as the engine needs it. Its graph, input and other fixed facts are left out if p_known shows that the caller has them
-- cached.
CREATE OR REPLACE FUNCTION df._describe(p_run df._runs, p_known uuid, p_now timestamptz, p_remedy text, p_fault json, p_due json)
RETURNS json LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN json_build_object(
        'now', df._epoch(p_now), 'version', p_run.version, 'resumes', p_run.resumes,
        'progress', p_run.progress, 'cancel_reason', p_run.cancel_reason, 'has_undo', p_run.has_undo,
        'rights', CASE WHEN pg_get_userbyid(p_run.submitted_by) <> session_user AND NOT df._is_workers_own(p_run.submitted_by)
                       THEN df._rights(p_run.submitted_by) END,
        'facts', CASE WHEN coalesce(p_run.edition, p_run.handle) IS DISTINCT FROM p_known AND p_remedy <> 'END'
            THEN json_build_object(
            'handle', p_run.handle, 'edition', p_run.edition, 'graph', p_run.graph::text, 'input', p_run.input::text,
            'vars', p_run.vars,
            'digest', (SELECT encode(digest, 'hex') FROM df._graphs WHERE id = p_run.graph_id),
            'label', p_run.label, 'attempts', p_run.attempts, 'trace', p_run.trace,
            'database', nullif(p_run.database, current_database()), 'tenant', nullif(p_run.tenant, ''),
            'search_path', p_run.search_path,
            'retries_children', p_run.level >= 2,  -- See df._start_child.
            'needs_check', p_run.level >= 2 AND p_run.forked_from IS NULL  -- Older runs were checked as they started.
        ) END,
        'is_paused', p_run.is_paused, 'upgrade', CASE WHEN p_run.upgrade IS NOT NULL THEN df._describe_upgrade(p_run) END,
        'has_shared_steps', p_due IS NOT NULL AND EXISTS (SELECT FROM df._shared_steps WHERE instance_id = p_run.id),
        'has_children', p_due IS NOT NULL AND p_run.has_undo AND EXISTS (SELECT FROM df._runs WHERE parent_id = p_run.id),
        'schema', 4, 'remedy', p_remedy, 'fault', p_fault, 'due', coalesce(p_due, '[]')
    );
END $$;

-- Read a run without locking it. That is safe for a slot with a claim in the run, since nothing else changes the claim's branch.
CREATE OR REPLACE FUNCTION df._read_run(p_id text, p_known uuid) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    RETURN (SELECT df._describe(r, p_known, clock_timestamp(), 'NONE', NULL, NULL) FROM df._runs r WHERE id = p_id);
END $$;

CREATE OR REPLACE FUNCTION df._read_graph(p_id text) RETURNS text LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT graph::text FROM df._graphs WHERE id = (SELECT graph_id FROM df._runs WHERE id = p_id);
$$;

-- Which of these runs may have steps to fold in.
CREATE OR REPLACE FUNCTION df._unfolded_runs(p_ids json) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(run), '[]') FROM json_array_elements_text(p_ids) run
        WHERE (SELECT ready_at <= clock_timestamp() FROM df._due
            WHERE instance_id = run AND kind NOT IN ('work', 'signal', 'child', 'limit')
               ORDER BY ready_at LIMIT 1)
           OR (SELECT true FROM df._due WHERE instance_id = run AND state = 'claimed' AND last_node IS NOT NULL
               ORDER BY pid LIMIT 1)
    );
END $$;

-- The first key of the advisory lock by which a run's advances take turns. It spells "pgdu".
CREATE OR REPLACE FUNCTION df._advance_locks() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 1885823093;

-- Lock a run, and take its oldest events: up to 1,000, and 16 MiB of results. With p_is_thorough, take them all and
-- hold every claim still, so that no outcome can overtake the advance.
--
-- Returns NULL if the run is of another namespace or a higher level, if it is backing off, or if a user's transaction has locked
-- it.
CREATE OR REPLACE FUNCTION df._lock(p_id text, p_known uuid, p_namespace text, p_level integer, p_is_thorough boolean)
RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_run df._runs;
    v_claim df._due;
    v_now timestamptz;
    v_stall record;
    v_remedy text;
    v_parked text[] := '{}';
    v_done text;
BEGIN
    -- Another advance is quick, and worth waiting for. Whoever else has locked the run may stay open for long.
    v_done := pg_advisory_xact_lock(df._advance_locks(), hashtext(p_id));
    PERFORM FROM df.instances WHERE id = p_id FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        IF EXISTS (SELECT FROM df.instances WHERE id = p_id) THEN
            PERFORM df._hold_up(p_id,
                '{"type": "LockNotAvailable", "message": "it waits for a lock", "sqlstate": "55P03"}', false);
        ELSE
            PERFORM df._sweep(ARRAY[p_id]);
        END IF;
        RETURN NULL;
    END IF;
    SELECT * INTO v_run FROM df._runs WHERE id = p_id;
    SELECT attempt AS count, ready_at, payload INTO v_stall FROM df._due WHERE id = v_run.handle;
    IF v_run.id IS NULL OR v_run.ended_at IS NOT NULL THEN
        DELETE FROM df._due WHERE instance_id = p_id;
        RETURN NULL;
    ELSIF v_run.namespace <> p_namespace OR v_run.level > p_level THEN
        UPDATE df._due SET level = v_run.level WHERE instance_id = p_id AND level < v_run.level;
        RETURN NULL;
    ELSIF v_stall.ready_at > clock_timestamp() THEN
        PERFORM df._put_off(p_id, v_stall.ready_at);
        RETURN NULL;
    ELSIF v_run.not_before > clock_timestamp() AND v_run.cancel_reason IS NULL THEN
        PERFORM df._put_off(p_id, v_run.not_before);
        RETURN NULL;
    ELSIF df._has_pending_fork(p_id) THEN  -- Only the fork's move tells which steps and children it keeps.
        PERFORM df._put_off(p_id, clock_timestamp() + interval '0.1 s');
        RETURN NULL;
    END IF;
    IF v_run.is_paused THEN  -- Its signals, timers and starts wait for df._unpark.
        v_parked := '{wake,timer,entry}';
    ELSIF v_run.has_undo AND v_run.progress ->> 'undo_begun' IS NOT NULL THEN
        -- Its children's steps came later, so they are undone first.
        v_parked := CASE WHEN df._abandoned_child(p_id) IS NULL THEN '{}' ELSE '{entry}' END;
    END IF;
    IF v_parked <> '{}' THEN
        UPDATE df._due SET state = 'parked', due_at = NULL
        WHERE instance_id = p_id AND kind = ANY (v_parked) AND ready_at <= clock_timestamp()
          AND (state = 'ready' OR due_at IS NOT NULL);
    END IF;
    IF v_run.upgrade IS NOT NULL THEN
        -- The move gives the nodes new numbers. So lock the run's children and claims, which would otherwise write the old ones.
        PERFORM FROM df.instances WHERE id = ANY (ARRAY(SELECT child_id FROM df._due WHERE instance_id = p_id)) FOR SHARE;
        PERFORM FROM df._due WHERE instance_id = p_id FOR UPDATE;
        p_is_thorough := true;
    END IF;
    FOR v_claim IN
        SELECT * FROM df._due WHERE instance_id = p_id AND state = 'claimed' AND (p_is_thorough OR last_node IS NOT NULL)
        ORDER BY pid FOR UPDATE
    LOOP
        CONTINUE WHEN v_claim.last_node IS NULL;
        PERFORM df._cut(v_claim);
        UPDATE df._due SET last_node = NULL, size = 0 WHERE id = v_claim.id;
    END LOOP;
    v_now := clock_timestamp();
    -- With the remedy END no events are read, so that one which is too large to read cannot keep the run from ending.
    v_remedy := CASE WHEN v_stall.count >= 8 THEN 'END' WHEN v_stall.count >= 5 THEN 'UNDO' WHEN v_stall.count >= 3 THEN 'VET'
                     ELSE 'NONE' END;
    -- The first advance must see the start, wherever that is among the events.
    p_is_thorough := p_is_thorough OR v_run.version = 0;
    RETURN df._describe(v_run, p_known, v_now, v_remedy, CASE WHEN v_stall.count > 0 THEN v_stall.payload -> 'error' END, (
        SELECT json_agg(d) FROM (
            SELECT id, kind, node, item, generation, sends, line, df._epoch(ready_at) AS at,
                   CASE WHEN v_remedy <> 'END' THEN payload::text END AS payload,
                   CASE WHEN v_remedy <> 'END' THEN df._unfolded(p_id, item, last_node, last_at) END AS steps
            FROM (
                SELECT *, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS bytes_ahead FROM (
                    SELECT * FROM df._due
                    WHERE instance_id = p_id AND kind NOT IN ('work', 'signal', 'child', 'limit') AND ready_at <= v_now
                      AND kind <> ALL (v_parked)
                    ORDER BY ready_at LIMIT CASE WHEN NOT p_is_thorough THEN 1000 END FOR UPDATE
                ) oldest
            ) counted
            WHERE p_is_thorough OR bytes_ahead < 16 * 1024 * 1024
        ) d
    ));
END $$;

-- Who a run's nodes log in as, and which kinds of node that role may not use.
CREATE OR REPLACE FUNCTION df._rights(p_role oid) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN json_build_object(
        'role', (SELECT rolname FROM pg_roles WHERE oid = p_role),
        'denied', ARRAY(
            SELECT node_type FROM (VALUES
                ('HTTP', 'df.http(text, text, text, jsonb, integer)'),
                ('HTTP_MULTIPART', 'df.http_multipart(text, text, jsonb, jsonb, integer)'),
                ('TASK', 'df.task(text, jsonb, jsonb, jsonb)')
            ) g(node_type, builder)
            WHERE NOT has_function_privilege(p_role, builder, 'EXECUTE')
        )
    );
END $$;

CREATE OR REPLACE FUNCTION df._execution_json(e df._executions) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object(
    'node', e.node, 'item', e.item, 'generation', e.generation, 'stamp', e.stamp, 'status', e.status,
    'value', df._whole(e.instance_id, e.value), 'error', e.error, 'progress', e.progress
);

CREATE OR REPLACE FUNCTION df._binding_json(b df._bindings) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object(
    'node', b.node, 'item', b.item, 'name', b.name, 'generation', b.generation, 'value', df._whole(b.instance_id, b.value)
);

CREATE OR REPLACE FUNCTION df._read_executions(p_id text, p_keys json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(df._execution_json(e)), '[]')
        FROM json_to_recordset(p_keys) k(node integer, item integer[]),
             LATERAL (SELECT e FROM df._executions e WHERE (instance_id, node, item) = (p_id, k.node, k.item) LIMIT 1) found
    );
END $$;

CREATE OR REPLACE FUNCTION df._read_nodes(p_id text, p_nodes json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(df._execution_json(e)), '[]') FROM df._executions e
        WHERE instance_id = p_id AND node = ANY (ARRAY(SELECT n::integer FROM json_array_elements_text(p_nodes) n))
    );
END $$;

CREATE OR REPLACE FUNCTION df._read_bindings(p_id text, p_keys json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(df._binding_json(b)), '[]')
        FROM json_to_recordset(p_keys) k(node integer, item integer[], name text),
             LATERAL (
                 SELECT b FROM df._bindings b WHERE (instance_id, node, item, name) = (p_id, k.node, k.item, k.name) LIMIT 1
             ) found
    );
END $$;

CREATE OR REPLACE FUNCTION df._read_all_bindings(p_id text) RETURNS json LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT coalesce(json_agg(df._binding_json(b) ORDER BY bound_at NULLS FIRST), '[]') FROM df._bindings b
    WHERE instance_id = p_id;
$$;

CREATE OR REPLACE FUNCTION df._read_all_executions(p_id text) RETURNS json LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SELECT coalesce(json_agg(df._execution_json(e)), '[]') FROM df._executions e WHERE instance_id = p_id;
$$;

CREATE OR REPLACE FUNCTION df._read_waiters(p_id text, p_signal text) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(w), '[]') FROM (
            -- Only one index has this order.
            SELECT node, item, generation FROM df._due WHERE instance_id = p_id AND signal = p_signal ORDER BY ready_at
        ) w
    );
END $$;

-- For each address, the id of the oldest signal that has not been taken. A signal counts only once its wake has reached this
-- advance or an earlier one, which keeps signals of different names in order.
CREATE OR REPLACE FUNCTION df._read_oldest_signals(p_id text, p_cursors json) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(c.key, oldest.id), '{}') FROM json_each(p_cursors) c, LATERAL (
            SELECT id, wake FROM df._signals
            WHERE instance_id = p_id AND name = c.key AND id > (c.value ->> 'taken')::bigint ORDER BY id LIMIT 1
        ) oldest
        WHERE oldest.id <= (c.value ->> 'announced')::bigint OR (SELECT id FROM df._due WHERE id = oldest.wake) IS NULL
    );
END $$;

CREATE OR REPLACE FUNCTION df._take_signal(p_id text, p_name text, p_signal bigint) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_data json;
BEGIN
    DELETE FROM df._signals WHERE (instance_id, name, id) = (p_id, p_name, p_signal) RETURNING data INTO v_data;
    RETURN v_data;
END $$;
