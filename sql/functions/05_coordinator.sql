-- What a coordinator calls before an advance: lock the run and take its due rows, and read state.
--
-- The engine's queries are functions so that their plans are cached without prepared statements,
-- which neither a node's session reset nor PgBouncer would keep. A plan made while a table is
-- small stays in use after it has grown, so their settings rule out the bad ones: a sequential
-- scan, a sort in place of the index that has the order, and a bitmap scan of df._due, which meets
-- the same dead rows every time. tests/faults/test_reads.py counts the rows that they read.

-- Not a float, which a low extra_float_digits would round as it is printed.
CREATE OR REPLACE FUNCTION df._epoch(p_time timestamptz) RETURNS numeric LANGUAGE sql STABLE
RETURN extract(epoch FROM p_time);

-- When a message sent now counts as lost. A marker can overtake a live message, so resends back off.
CREATE OR REPLACE FUNCTION df._lost_at(p_sends integer, p_delay double precision DEFAULT 0) RETURNS timestamptz
LANGUAGE sql
RETURN clock_timestamp() + make_interval(secs => p_delay + 2 * 2 ^ least(p_sends, 8));

-- Whether a run is another namespace's, or needs a higher engine level than a worker has. The worker's
-- message is then void, so the due rows and the work p_work that it was for go back to the relays.
CREATE OR REPLACE FUNCTION df._stands_aside(p_id text, p_work uuid, p_namespace text, p_level integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    PERFORM FROM df._runs WHERE id = p_id AND (namespace <> p_namespace OR level > p_level);
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE df._due SET queue = NULL, due_at = least(due_at, clock_timestamp()), pooled_at = NULL, is_opaque = false
    WHERE id = ANY (ARRAY(
        SELECT id FROM df._due
        WHERE instance_id = p_id AND (id = p_work AND token IS NULL OR due_at <= now() AND NOT is_opaque)
        FOR UPDATE SKIP LOCKED
    ));
    RETURN true;
END $$;

-- Count a try at advancing a run that has failed, or may be about to kill its process. The count is a
-- due row with the run's handle for its id, which the next advance that commits uses up.
CREATE OR REPLACE FUNCTION df._stall(p_id text, p_error json, p_backs_off boolean) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_unit interval := CASE WHEN p_backs_off THEN interval '1 s' ELSE '0' END;
BEGIN
    PERFORM FROM df.instances WHERE id = p_id FOR NO KEY UPDATE;
    UPDATE df._due SET sends = 0 WHERE instance_id = p_id AND due_at <= v_now AND sends > 0;
    INSERT INTO df._due AS d (id, instance_id, namespace, kind, payload, due_at)
    SELECT handle, id, namespace, 'stall', json_build_object('error', p_error), v_now + v_unit
    FROM df._runs WHERE id = p_id AND ended_at IS NULL
    ON CONFLICT (id) DO UPDATE
    SET attempt = d.attempt + 1, due_at = v_now + v_unit * 2 ^ least(d.attempt, 3), queue = NULL,
        payload = CASE WHEN p_backs_off THEN excluded.payload ELSE d.payload END
    WHERE d.due_at <= v_now;  -- Else another coordinator has just counted the same failure.
END $$;

-- NULL if the run is locked by a transaction that is not ours to wait for, or is backing off. The
-- run's fixed facts are left out if the caller shows that it has them.
CREATE OR REPLACE FUNCTION df._lock_run(
    p_id text, p_known uuid, p_namespace text DEFAULT 'default', p_level integer DEFAULT 0
) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off AS $$
DECLARE
    v_run df._runs;
    v_now timestamptz;
    v_role text;
    v_stall record;
    v_remedy text;
BEGIN
    PERFORM FROM df.instances WHERE id = p_id FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        -- Only a cancel, a resume or a delete turns this away. Otherwise another coordinator is
        -- at work, and worth waiting for.
        PERFORM FROM df.instances WHERE id = p_id FOR KEY SHARE SKIP LOCKED;
        IF NOT FOUND THEN
            DELETE FROM df._due WHERE instance_id = p_id AND NOT EXISTS (SELECT FROM df.instances WHERE id = p_id);
            RETURN NULL;
        END IF;
        PERFORM FROM df.instances WHERE id = p_id FOR NO KEY UPDATE;
    END IF;
    SELECT * INTO v_run FROM df._runs WHERE id = p_id;
    IF NOT FOUND OR v_run.ended_at IS NOT NULL THEN
        DELETE FROM df._due WHERE instance_id = p_id;
        RETURN NULL;
    END IF;
    v_now := clock_timestamp();
    SELECT attempt AS count, due_at, payload INTO v_stall FROM df._due WHERE id = v_run.handle;
    IF v_stall.due_at > v_now OR df._stands_aside(p_id, NULL, p_namespace, p_level) THEN
        RETURN NULL;
    END IF;
    -- What is too large to read must not stand in the way of the run's end.
    v_remedy := CASE WHEN v_stall.count >= 8 THEN 'END' WHEN v_stall.count >= 5 THEN 'UNDO' ELSE 'NONE' END;
    v_role := pg_get_userbyid(v_run.submitted_by);
    RETURN json_build_object(
        'now', df._epoch(v_now), 'version', v_run.version, 'resumes', v_run.resumes,
        'progress', v_run.progress, 'cancel_reason', v_run.cancel_reason, 'has_undo', v_run.has_undo,
        'remedy', v_remedy, 'fault', v_stall.payload -> 'error',
        'rights', CASE WHEN v_role <> session_user THEN df._rights(v_run.submitted_by) END,
        'facts', CASE WHEN v_run.handle IS DISTINCT FROM p_known AND v_remedy <> 'END' THEN json_build_object(
            'handle', v_run.handle, 'graph', v_run.graph::text, 'input', v_run.input::text, 'vars', v_run.vars,
            'label', v_run.label, 'attempts', v_run.attempts, 'trace', v_run.trace,
            'database', nullif(v_run.database, current_database())
        ) END,
        -- Pooled work has no lanes if it is due to get messages, or if they have passed over it.
        'has_pool', (
            SELECT pooled_at FROM df._due d
            WHERE instance_id = p_id AND pooled_at IS NOT NULL AND due_at IS NULL AND df._is_wanted(d)
            ORDER BY pooled_at LIMIT 1
        ) IS NOT NULL,
        'due', (
            SELECT coalesce(json_agg(d), '[]') FROM (
                SELECT id, kind, node, item, generation, CASE WHEN v_remedy <> 'END' THEN payload::text END AS payload,
                       attempt, retries, is_opaque, sends
                FROM df._due WHERE instance_id = p_id AND due_at <= v_now ORDER BY due_at FOR UPDATE
            ) d
        )
    );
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

CREATE OR REPLACE FUNCTION df._read_executions(p_id text, p_keys json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(e), '[]')
        FROM json_to_recordset(p_keys) k(node integer, item integer[]),
             LATERAL (SELECT * FROM df._executions WHERE (instance_id, node, item) = (p_id, k.node, k.item) LIMIT 1) e
    );
END $$;

CREATE OR REPLACE FUNCTION df._read_nodes(p_id text, p_nodes json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(e), '[]') FROM df._executions e
        WHERE instance_id = p_id AND node = ANY (ARRAY(SELECT n::integer FROM json_array_elements_text(p_nodes) n))
    );
END $$;

CREATE OR REPLACE FUNCTION df._read_bindings(p_id text, p_keys json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(b), '[]')
        FROM json_to_recordset(p_keys) k(node integer, item integer[], name text),
             LATERAL (
                 SELECT * FROM df._bindings WHERE (instance_id, node, item, name) = (p_id, k.node, k.item, k.name) LIMIT 1
             ) b
    );
END $$;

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

-- By name, the id of the oldest signal after the one taken, if its wake has been announced to this
-- advance or used up by an earlier one.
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
