-- The hooks of durable.on_end. Each is a child run of the run that has ended.

-- Start one hook. If that cannot be done now, an errand tries again, since a hook must neither be lost nor harm its run.
CREATE OR REPLACE FUNCTION df._start_hook(p_run df._runs, p_status text, p_graph jsonb) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_setting text := current_setting('pg_durable.enable_superuser_instances', true);
    v_id text;
BEGIN
    -- That setting keeps a run's SQL from being executed as a superuser, and a hook has none.
    PERFORM set_config('pg_durable.enable_superuser_instances', 'on', true);
    SELECT id INTO v_id FROM df._start_in(p_graph, 'on_end', NULL, json_build_object(
        'context', p_run.input -> 'context', 'data', json_build_object(
            'id', p_run.id, 'status', p_status, 'workflow', p_run.workflow, 'key', p_run.key, 'label', p_run.label,
            'tags', coalesce(p_run.tags, '{}'), 'error', df._public_error(p_run.error), 'undo_failed', p_run.undo_failed)
    ), 'on_end:' || gen_random_uuid(), false, p_run.attempts, NULL, p_run.trace, p_namespace => p_run.namespace,
    p_flow => json_build_object('tenant', p_run.tenant, 'search_path', p_run.search_path));
    PERFORM set_config('pg_durable.enable_superuser_instances', v_setting, true);
    UPDATE df._runs SET parent_id = p_run.id WHERE id = v_id;
    UPDATE df._due SET line = 'under way' WHERE instance_id = v_id;
EXCEPTION WHEN raise_exception OR data_exception OR insufficient_privilege OR SQLSTATE 'DF001' THEN
    RAISE WARNING 'an on_end hook of run % cannot start, and will be tried again: %', p_run.id, SQLERRM;
    PERFORM df._add_errand(p_run.namespace, json_build_object('run', p_run.id, 'status', p_status, 'hook', p_graph),
        clock_timestamp() + '10 s');
END $$;

-- Start the hooks of a run that has just ended. Those of dead workers count too, since they may only be restarting.
-- But if a live worker has the task and not the hook, the hook has been removed by a deploy.
CREATE OR REPLACE FUNCTION df._start_hooks(p_run df._runs, p_status text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM df._start_hook(p_run, p_status, (hook ->> 'graph')::jsonb) FROM (
        SELECT DISTINCT hook FROM df._workers w, jsonb_array_elements(hooks) hook
        WHERE namespace = p_run.namespace AND hooks IS NOT NULL AND hook -> 'statuses' ? p_status
          AND (hook ->> 'workflow' IS NULL OR hook ->> 'workflow' = p_run.workflow)
          AND starts_with(p_run.key, 'on_end:') IS NOT TRUE
          AND (expires_at > now() OR NOT EXISTS (
              SELECT FROM df._workers WHERE namespace = w.namespace AND expires_at > now() AND hook ->> 'task' = ANY (tasks)))
    ) wanted;
END $$;
