-- Granting the use of the schema. access.sql has the policies that these grants lead to.

CREATE OR REPLACE FUNCTION df._privileges(p_http boolean, p_admin boolean) RETURNS SETOF text
LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    SELECT privilege FROM (VALUES
        (p_http, 'EXECUTE ON FUNCTION df.http(text, text, text, jsonb, integer), '
                 'df.http_multipart(text, text, jsonb, jsonb, integer)'),
        (p_admin, 'EXECUTE ON FUNCTION df.grant_usage(text, boolean, boolean), df.revoke_usage(text), df.metrics()'),
        (true, 'SELECT ON df.instances, df.nodes'),
        (true, 'UPDATE (status, updated_at), INSERT (id, label, root_node, submitted_by, database) ON df.instances'),
        (true, 'INSERT (id, instance_id, node_type, query, result_name, left_node, right_node, submitted_by, database) '
               'ON df.nodes'),
        (true, 'SELECT, INSERT, UPDATE, DELETE ON df.vars'),
        (true, 'USAGE ON SCHEMA df')
    ) p(wanted, privilege) WHERE wanted;
END;

CREATE OR REPLACE FUNCTION df.grant_usage(p_role text, include_http boolean DEFAULT false, with_grant boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_privilege text;
BEGIN
    FOR v_privilege IN SELECT df._privileges(include_http, with_grant) LOOP
        EXECUTE format('GRANT %s TO %I %s', v_privilege, p_role, CASE WHEN with_grant THEN 'WITH GRANT OPTION' END);
    END LOOP;
END $$;

-- Task nodes run code with the workers' rights, so they are granted apart from everything else.
CREATE OR REPLACE FUNCTION df.grant_tasks(p_role text) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('GRANT EXECUTE ON FUNCTION df.task(text, jsonb, jsonb, jsonb) TO %I', p_role);
END $$;

CREATE OR REPLACE FUNCTION df.revoke_usage(p_role text) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_privilege text;
BEGIN
    FOR v_privilege IN
        SELECT 'EXECUTE ON FUNCTION df.task(text, jsonb, jsonb, jsonb)'
        WHERE has_function_privilege('df.task(text, jsonb, jsonb, jsonb)', 'EXECUTE')
        UNION ALL
        -- A REVOKE raises if the caller holds no right at all on the function.
        SELECT df._privileges(has_function_privilege('df.http(text, text, text, jsonb, integer)', 'EXECUTE'), true)
    LOOP
        EXECUTE format('REVOKE %s FROM %I CASCADE', v_privilege, p_role);
    END LOOP;
END $$;

-- Give one role's runs and variables to another, as after a restore under a new owner. Says how many runs.
CREATE OR REPLACE FUNCTION df.reassign_runs(old_role regrole, new_role regrole) RETURNS bigint
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_count bigint;
BEGIN
    new_role := df._acting_role(new_role);
    UPDATE df.instances SET submitted_by = new_role WHERE submitted_by = old_role;
    GET DIAGNOSTICS v_count = ROW_COUNT;
    -- Calls name the role that they log in as, unless that is the workers' own.
    UPDATE df._due d
    SET payload = d.payload::jsonb
        || jsonb_build_object('role', CASE WHEN new_role <> df._owner() THEN pg_get_userbyid(new_role) END)
    FROM df._runs r
    WHERE r.id = d.instance_id AND r.submitted_by = old_role AND d.kind = 'work' AND d.payload ->> 'type' <> 'TaskCall';
    UPDATE df._runs SET submitted_by = new_role WHERE submitted_by = old_role;
    UPDATE df.nodes SET submitted_by = new_role WHERE submitted_by = old_role;
    UPDATE df._tags SET submitted_by = new_role WHERE submitted_by = old_role;
    UPDATE df._schedules SET submitted_by = new_role WHERE submitted_by = old_role;
    UPDATE df._revoked SET submitted_by = new_role WHERE submitted_by = old_role;
    UPDATE df._debounces SET submitted_by = new_role WHERE submitted_by = old_role;
    UPDATE df._limit_settings SET submitted_by = new_role WHERE submitted_by = old_role;
    UPDATE df.vars SET owner = new_role WHERE owner = old_role;
    RETURN v_count;
END $$;

REVOKE EXECUTE ON FUNCTION
    df.reassign_runs,
    -- SECURITY DEFINER triggers, which a role could otherwise attach to a table of its own.
    df._before_start, df._after_start, df._on_start_committed, df._on_instances_deleted, df._on_limit_set,
    -- The functions that only workers call. They run with their caller's rights, so this is only a second line of defence.
    df._wake, df._store_graph, df._store_value, df._lock, df._cut, df._put_off, df._stall, df._save, df._write_executions,
    df._take_signal, df._gate, df._grant, df._take, df._claim_sent, df._begin, df._seize, df._settle, df._requeue, df._log,
    df._release, df._record_unknown, df._look, df._take_markers, df._marker_arrived, df._beat, df._suspects,
    df._end_leases, df._reap, df._lock_schedule, df._pass_tick, df._free_unserved, df._purge, df._health, df._count_loop_failures,
    df._move, df._refuse_upgrade, df._unpark, df._start_hooks, df._erase, df._forget_graphs, df._due_schedules, df._tick,
    df._rest_schedule,
    df._retag, df._accept_input, df._leave_check, df._give_up_child, df._start_hook, df._share_steps, df._leave_shared_steps,
    df._publish, df._mount, df._unmount, df._show_returned, df._report_progress,
    df._serve, df._cache_first_queue, df._admit, df._free, df._renew, df._call_waiters, df._add_errand, df._run_errand,
    df._forget_buckets,
    df._hold_up, df._announce, df._sweep, df._give_up_children, df._unpause_children, df._forget_signal_keys, df._stop_waiting,
    df._do_errand, df._put_off_errand, df._put_tasks, df._start_calls_of, df._record_sent, df._owe_tasks, df._take_owed,
    df._forget_revoked, df._append, df._emit, df._supersede, df._end_emitting, df._post, df._forget_events, df._take_decision,
    df._log_waits, df._end_countdowns
FROM PUBLIC;
