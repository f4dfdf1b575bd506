-- Who may do what. USAGE on the schema is the gate; behind it, row-level security shows each role
-- its own rows only. The schema's owner, as which the workers connect, is exempt.
--
-- Every function whose body is a string sets its search_path. It is compiled once for a session, so
-- a role could otherwise have it bind to temporary objects before a definer function calls it.

ALTER TABLE df.instances ENABLE ROW LEVEL SECURITY;
ALTER TABLE df.nodes ENABLE ROW LEVEL SECURITY;
ALTER TABLE df.vars ENABLE ROW LEVEL SECURITY;
ALTER TABLE df.settings ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._migrations ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._runs ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._executions ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._attempts ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._signals ENABLE ROW LEVEL SECURITY;
-- These have no policy, so that not even a careless GRANT ON ALL TABLES opens them.
ALTER TABLE df._bindings ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._due ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._workers ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._markers ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._schedules ENABLE ROW LEVEL SECURITY;

CREATE POLICY own ON df.instances USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df.nodes USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df.vars USING (owner = (SELECT df._current_role()));
CREATE POLICY readable ON df.settings FOR SELECT USING (true);
CREATE POLICY readable ON df._migrations FOR SELECT USING (true);
CREATE POLICY own ON df._runs FOR SELECT USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY start ON df._runs FOR INSERT WITH CHECK (submitted_by = df._current_role());
CREATE POLICY own ON df._executions FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._attempts FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._signals FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));

-- Granted to all, so that pg_durable's grants, given by hand, are enough.
GRANT SELECT ON df.runs, df.settings, df._migrations, df._runs, df._executions, df._attempts, df._signals TO PUBLIC;
GRANT INSERT (submitted_by, label, database, graph, input, workflow, key, attempts, trace) ON df._runs TO PUBLIC;

CREATE FUNCTION df._privileges(p_http boolean, p_admin boolean) RETURNS SETOF text
LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    SELECT privilege FROM (VALUES
        (p_http, 'EXECUTE ON FUNCTION df.http(text, text, text, jsonb, integer), df.http_multipart(text, text, jsonb, jsonb, integer)'),
        (p_admin, 'EXECUTE ON FUNCTION df.grant_usage(text, boolean, boolean), df.revoke_usage(text), df.metrics()'),
        (true, 'SELECT ON df.instances, df.nodes'),
        (true, 'UPDATE (status, updated_at), INSERT (id, label, root_node, submitted_by, database) ON df.instances'),
        (true, 'INSERT (id, instance_id, node_type, query, result_name, left_node, right_node, submitted_by, database) ON df.nodes'),
        (true, 'SELECT, INSERT, UPDATE, DELETE ON df.vars'),
        (true, 'USAGE ON SCHEMA df')
    ) p(wanted, privilege) WHERE wanted;
END;

CREATE FUNCTION df.grant_usage(p_role text, include_http boolean DEFAULT false, with_grant boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_privilege text;
BEGIN
    FOR v_privilege IN SELECT df._privileges(include_http, with_grant) LOOP
        EXECUTE format('GRANT %s TO %I %s', v_privilege, p_role, CASE WHEN with_grant THEN 'WITH GRANT OPTION' END);
    END LOOP;
END $$;

-- Task nodes run code with the workers' rights, so they are granted apart from everything else.
CREATE FUNCTION df.grant_tasks(p_role text) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE format('GRANT EXECUTE ON FUNCTION df.task(text, jsonb, jsonb, jsonb) TO %I', p_role);
END $$;

CREATE FUNCTION df.revoke_usage(p_role text) RETURNS void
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

REVOKE EXECUTE ON FUNCTION
    df.http, df.http_multipart, df.task, df.metrics, df.grant_usage, df.grant_tasks, df.revoke_usage,
    -- Definer triggers, which a role could otherwise hang on a table of its own.
    df._before_start, df._after_start, df._on_instances_deleted,
    -- The workers' own. They run as their caller, so this is a second lock on the door.
    df._wake, df._lock_run, df._save, df._write_advance, df._write_executions, df._take_signal, df._claim, df._seize,
    df._record_and_save, df._record_and_take, df._take_pooled, df._leave_to_relay,
    df._record_retry, df._hand_over, df._release, df._record_unknown, df._relay, df._take_markers,
    df._marker_arrived, df._heartbeat, df._reap, df._lock_schedule, df._pass_tick, df._purge
FROM PUBLIC;
