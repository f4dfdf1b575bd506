-- Workflows by name. Each worker publishes those of its app.

CREATE OR REPLACE FUNCTION df._digest(p_json jsonb) RETURNS text LANGUAGE sql STABLE
RETURN encode(sha256(convert_to(p_json::text, 'UTF8')), 'hex');

-- Record a worker's workflows and hooks. p_workflows is an object that gives each name the text of its graph and its settings.
CREATE OR REPLACE FUNCTION df._publish(p_worker uuid, p_workflows jsonb, p_hooks jsonb) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    INSERT INTO df._workflows (digest, graph, settings, kinds)
    SELECT df._digest(value), graph, value - 'graph',
           ARRAY(SELECT DISTINCT jsonb_path_query(graph, 'strict $.**.node_type', silent => true) #>> '{}')
    FROM (SELECT DISTINCT value FROM jsonb_each(p_workflows)) w, CAST(value ->> 'graph' AS jsonb) graph ORDER BY 1
    ON CONFLICT (digest) DO UPDATE SET published_at = now();
    UPDATE df._workers SET workflows = (SELECT jsonb_object_agg(key, df._digest(value)) FROM jsonb_each(p_workflows)),
        hooks = nullif(p_hooks, '[]')
    WHERE id = p_worker;
$$;

-- A workflow's current definition is the one that the newest live worker has. If no live worker has it, the newest dead one counts.
CREATE OR REPLACE FUNCTION df._current_digest(p_namespace text, p_name text) RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT workflows ->> p_name FROM df._workers WHERE namespace = p_namespace AND workflows ? p_name
    ORDER BY expires_at > now() DESC, started_at DESC LIMIT 1;
$$;

CREATE OR REPLACE FUNCTION df._has_workers(p_namespace text) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN EXISTS (SELECT FROM df._workers WHERE namespace = p_namespace AND expires_at > now() AND level > 0);

CREATE OR REPLACE FUNCTION df._workflow_names(p_namespace text) RETURNS SETOF text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT jsonb_object_keys(workflows) FROM df._workers WHERE namespace = p_namespace ORDER BY 1;
$$;

CREATE OR REPLACE FUNCTION df._workflow(p_namespace text, p_name text) RETURNS df._workflows LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_digest text := df._current_digest(p_namespace, p_name);
    v_workflow df._workflows;
BEGIN
    IF v_digest IS NULL THEN
        RAISE EXCEPTION 'no worker has published a workflow named %; %', quote_nullable(p_name), coalesce(
            (SELECT 'there are: ' || string_agg(name, ', ') FROM (SELECT df._workflow_names(p_namespace) LIMIT 20) w(name)),
            'start a worker whose app defines it') USING ERRCODE = 'DF001';
    END IF;
    SELECT * INTO v_workflow FROM df._workflows WHERE digest = v_digest;
    IF NOT FOUND THEN
        RAISE EXCEPTION 'role % lacks a grant that the nodes of the workflow % need', current_user, quote_literal(p_name)
            USING ERRCODE = 'insufficient_privilege',
                  HINT = 'An administrator can run df.grant_tasks(role), and df.grant_usage(role, include_http => true).';
    END IF;
    RETURN v_workflow;
END $$;

-- The part of a run's input that a ref in the workflow's settings points to.
CREATE OR REPLACE FUNCTION df._of_input(p_ref jsonb, p_input jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_found jsonb := coalesce(p_input #> (string_to_array(p_ref ->> 'path', '.'))[2:], p_ref #> '{value,data}');
BEGIN
    PERFORM df._require(p_ref ->> 'op' IN ('ref', 'constant'), 'a workflow whose settings compare refs must be started from its app');
    IF v_found IS NULL THEN
        RAISE data_exception USING MESSAGE = format('the workflow reads %s, which this input does not have', p_ref ->> 'path');
    END IF;
    RETURN v_found;
END $$;

-- Add a workflow's defaults, tags and flow control to one start, in the form that df._start_many_in takes.
CREATE OR REPLACE FUNCTION df._with_settings(p_start json, p_settings jsonb) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_input json := p_start -> 'input';
    v_data jsonb := coalesce(v_input -> 'data', 'null');
    v_missing text := (SELECT min(name) FROM jsonb_array_elements_text(p_settings -> 'required') name WHERE v_data -> name IS NULL);
BEGIN
    IF v_missing IS NOT NULL THEN
        RAISE data_exception USING MESSAGE = format('the input is not valid: %s: Field required', v_missing);
    ELSIF p_settings -> 'defaults' <> '{}' AND jsonb_typeof(v_data) IN ('object', 'null') THEN
        v_data := p_settings -> 'defaults' || coalesce(nullif(v_data, 'null'), '{}');
        v_input := v_input::jsonb || jsonb_build_object('data', v_data);
    END IF;
    RETURN json_build_object(
        'input', v_input, 'label', p_start -> 'label', 'key', p_start -> 'key',
        'flow', p_settings -> 'flow' || coalesce(jsonb_strip_nulls((p_start ->> 'flow')::jsonb), '{}') || (
            SELECT coalesce(jsonb_object_agg(key, coalesce(df._of_input(value, v_data) #>> '{}', 'null')), '{}')
            FROM jsonb_each(p_settings -> 'keys')
        ) || jsonb_build_object('tags', coalesce(p_settings #> '{flow,tags}', '{}') || (
            SELECT coalesce(jsonb_object_agg(key, df._of_input(value, v_data)), '{}') FROM jsonb_each(p_settings -> 'tags')
        ) || coalesce((p_start #>> '{flow,tags}')::jsonb, '{}')));
END $$;

CREATE OR REPLACE FUNCTION df._start_workflow(
    p_name text, p_starts json, p_reuse_key boolean, p_attempts integer, p_trace text, p_namespace text
) RETURNS json LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._start_many_in(graph, (
        SELECT json_agg(df._with_settings(start, settings) ORDER BY n) FROM json_array_elements(p_starts) WITH ORDINALITY s(start, n)
    ), p_reuse_key, p_attempts, p_name, p_trace, p_namespace) FROM df._workflow(p_namespace, p_name);
$$;

CREATE OR REPLACE FUNCTION df.start_workflow(
    name text, input jsonb DEFAULT NULL, key text DEFAULT NULL, label text DEFAULT NULL, attempts integer DEFAULT NULL,
    reuse_key boolean DEFAULT false, priority integer DEFAULT NULL, tags jsonb DEFAULT NULL
) RETURNS text LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._check_value(json_build_object('data', input), 'the input');
    SELECT df._start_workflow(name, json_build_array(json_build_object(
        'input', json_build_object('data', input), 'label', label, 'key', key, 'flow', json_build_object('priority', priority, 'tags', tags)
    )), reuse_key, attempts, NULL, df._namespace()) #>> '{0,0}';
$$;

CREATE OR REPLACE FUNCTION df.workflows() RETURNS TABLE (name text, graph text) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT n, (SELECT graph::text FROM df._workflows WHERE digest = df._current_digest(df._namespace(), n)) FROM df._workflow_names(df._namespace()) n;
END;

-- For a run that has just ended, start a child run for each hook of durable.on_end. The hooks of dead workers count too, since they
-- may only be restarting. But if a live worker has the task and not the hook, the hook has been removed by a deploy.
CREATE OR REPLACE FUNCTION df._start_hooks(p_run df._runs, p_status text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_hook jsonb;
    v_id text;
BEGIN
    FOR v_hook IN
        SELECT DISTINCT hook FROM df._workers w, jsonb_array_elements(hooks) hook
        WHERE namespace = p_run.namespace AND hooks IS NOT NULL AND hook -> 'statuses' ? p_status
          AND (hook ->> 'workflow' IS NULL OR hook ->> 'workflow' = p_run.workflow) AND starts_with(p_run.key, 'on_end:') IS NOT TRUE
          AND (expires_at > now() OR NOT EXISTS (
              SELECT FROM df._workers WHERE namespace = w.namespace AND expires_at > now() AND hook ->> 'task' = ANY (tasks)))
    LOOP
        SELECT id INTO v_id FROM df._start_in((v_hook ->> 'graph')::jsonb, 'on_end', NULL, json_build_object(
            'context', p_run.input -> 'context', 'data', json_build_object(
                'id', p_run.id, 'status', p_status, 'workflow', p_run.workflow, 'key', p_run.key, 'label', p_run.label,
                'tags', coalesce(p_run.tags, '{}'), 'error', df._public_error(p_run.error), 'undo_failed', p_run.undo_failed)
        ), 'on_end:' || gen_random_uuid(), false, NULL, NULL, p_run.trace, p_namespace => p_run.namespace);
        UPDATE df._runs SET parent_id = p_run.id WHERE id = v_id;
        UPDATE df._due SET line = 'under way' WHERE instance_id = v_id;
    END LOOP;
END $$;
