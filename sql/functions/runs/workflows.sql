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

-- A workflow's current definition is the one that the newest live worker has. If no live worker has it, the newest dead one
-- counts.
CREATE OR REPLACE FUNCTION df._current_digest(p_namespace text, p_name text) RETURNS text
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT workflows ->> p_name FROM df._workers WHERE namespace = p_namespace AND workflows ? p_name
    ORDER BY expires_at > now() DESC, started_at DESC LIMIT 1;
$$;

CREATE OR REPLACE FUNCTION df._has_workers(p_namespace text) RETURNS boolean
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN EXISTS (SELECT FROM df._workers WHERE namespace = p_namespace AND expires_at > now());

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

-- The settings of a workflow's current definition, or NULL if there is none that the caller may see.
CREATE OR REPLACE FUNCTION df._settings_of(p_namespace text, p_name text) RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT settings FROM df._workflows WHERE digest = (SELECT df._current_digest(p_namespace, p_name)));

-- The part of a run's input that a ref in the workflow's settings points to. With p_may_wait, it is NULL if only a worker can
-- tell.
CREATE OR REPLACE FUNCTION df._of_input(p_ref jsonb, p_input jsonb, p_may_wait boolean) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_found jsonb := CASE WHEN p_ref ->> 'op' = 'ref' THEN
        coalesce(p_input #> (string_to_array(p_ref ->> 'path', '.'))[2:], p_ref #> '{value,data}') END;
BEGIN
    IF v_found IS NULL AND NOT p_may_wait THEN
        PERFORM df._require(p_ref ->> 'op' = 'ref', 'a workflow whose debounce compares refs must be started from its app');
        RAISE data_exception USING MESSAGE = format('the workflow reads %s, which this input does not have', p_ref ->> 'path');
    END IF;
    RETURN v_found;
END $$;

-- An object with more members, or other values for some. jsonb's || would put keys in another order, and rewrite numbers.
CREATE OR REPLACE FUNCTION df._with_members(p_object json, p_more json) RETURNS json LANGUAGE sql STABLE
RETURN (
    SELECT json_object_agg(key, value) FROM (
        SELECT * FROM json_each(CASE WHEN json_typeof(p_object) = 'object' THEN p_object END) WHERE p_more -> key IS NULL
        UNION ALL SELECT * FROM json_each(p_more)) members
);

-- Add a workflow's defaults, tags and flow control to one start, in the form that df._start_each takes. It is the twin of
-- `Definition.prepare` in pgdurable_celery/graph/definitions.py, and tests/starts holds the two to one table of cases.
--
-- Only Python can apply the input's type. So if the settings have a `check`, the input is marked as `unchecked`, and a worker
-- finishes the job with df._accept_input before the run begins.
CREATE OR REPLACE FUNCTION df._with_settings(p_start json, p_settings jsonb) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_input json := p_start -> 'input';
    v_is_rows boolean := v_input #> '{shape,rows}' IS NOT NULL;  -- A SQL result is read by its first row.
    v_data jsonb := coalesce(CASE WHEN v_is_rows THEN v_input #> '{data,rows,0}' ELSE v_input -> 'data' END::jsonb, 'null');
    v_given jsonb := coalesce((SELECT jsonb_object_agg(key, value) FROM jsonb_each((p_start ->> 'flow')::jsonb)
        WHERE value <> 'null'), '{}');
    v_is_valid boolean := v_input ->> 'is_valid' IS NOT DISTINCT FROM 'true';
    v_will_check boolean := p_settings ? 'check';
    v_missing text := (SELECT min(name) FROM jsonb_array_elements_text(p_settings -> 'required') name
                       WHERE v_data -> name IS NULL AND NOT v_is_valid);
    v_defaults text[] := ARRAY(
        SELECT name FROM jsonb_object_keys(p_settings -> 'defaults') name
        WHERE v_data -> name IS NULL AND jsonb_typeof(v_data) IN ('object', 'null') AND NOT v_is_rows);
BEGIN
    IF v_missing IS NOT NULL THEN
        RAISE data_exception USING MESSAGE = format('the input is not valid: %s: Field required', v_missing);
    ELSIF v_defaults <> '{}' THEN
        v_data := p_settings -> 'defaults' || coalesce(nullif(v_data, 'null'), '{}');
        v_input := df._with_members(v_input, json_build_object(
            'data', df._with_members(v_input -> 'data',
                (SELECT json_object_agg(name, v_data -> name) FROM unnest(v_defaults) name)),
            'shape', df._with_members(v_input -> 'shape',
                json_build_object('fields', df._with_members(v_input #> '{shape,fields}', (
                SELECT json_object_agg(key, value) FROM jsonb_each(p_settings -> 'shapes') WHERE key = ANY (v_defaults)))))));
    END IF;
    IF v_will_check THEN
        v_input := df._with_members(v_input, json_build_object('unchecked', p_settings -> 'check' || jsonb_build_object(
            'is_valid', v_is_valid, 'defaults', v_defaults, 'own_tags', ARRAY(SELECT jsonb_object_keys(v_given -> 'tags')))));
    END IF;
    RETURN json_build_object(
        'input', v_input, 'label', p_start -> 'label', 'key', p_start -> 'key', 'step', p_start -> 'step',
        'announced', p_start -> 'announced',
        'flow', coalesce(p_settings -> 'flow', '{}') || v_given || (
            SELECT coalesce(jsonb_object_agg(
                key, coalesce(df._of_input(value, v_data, v_will_check AND key = 'fair_by') #>> '{}', 'null')), '{}')
            FROM jsonb_each(p_settings -> 'keys')
        ) || jsonb_build_object('tags', coalesce(p_settings #> '{flow,tags}', '{}') || (
            SELECT coalesce(jsonb_object_agg(key, tag) FILTER (WHERE tag IS NOT NULL), '{}')
            FROM jsonb_each(p_settings -> 'tags'), df._of_input(value, v_data, v_will_check) tag
        ) || coalesce(v_given -> 'tags', '{}')));
END $$;

-- A workflow's settings for a start that is never debounced: a child or a fork.
CREATE OR REPLACE FUNCTION df._undebounced(p_settings jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN p_settings #- '{flow,debounce}' #- '{keys,debounce_per}';

-- Give a locked run its input as its workflow's type has validated it, and the tags and turn that follow from that.
CREATE OR REPLACE FUNCTION df._accept_input(p_id text, p_input json, p_flow json, p_edition uuid) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_run record;
BEGIN
    UPDATE df._runs SET input = p_input, edition = p_edition, turn = coalesce(nullif(df._turn(p_flow), 0), turn)
    WHERE id = p_id RETURNING turn, tags INTO v_run;
    UPDATE df._due SET turn = v_run.turn WHERE instance_id = p_id AND line <> 'advance' AND turn <> v_run.turn;
    PERFORM df._retag(p_id, coalesce(v_run.tags, '{}') || coalesce((p_flow ->> 'tags')::jsonb, '{}'));
END $$;

-- Leave a locked run to another worker, if that has the definition which its input is to be checked by, and p_worker does not.
CREATE OR REPLACE FUNCTION df._leave_check(p_id text, p_workflow text, p_version text, p_worker uuid) RETURNS boolean
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT bool_and(w.id <> p_worker) FROM df._workers w JOIN df._workflows f ON f.digest = w.workflows ->> p_workflow
        WHERE w.namespace = (SELECT namespace FROM df._runs WHERE id = p_id) AND w.expires_at > now()
          AND f.settings #>> '{check,version}' = p_version) IS NOT TRUE THEN
        RETURN false;
    END IF;
    -- Ready again at once, this slot would spin on it.
    PERFORM df._put_off(p_id, clock_timestamp() + interval '0.1 s');
    UPDATE df._due SET queue = '' WHERE instance_id = p_id AND kind = 'wake';
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION df._start_workflow(
    p_name text, p_starts json, p_reuse_key boolean, p_attempts integer, p_trace text, p_namespace text
) RETURNS json LANGUAGE sql BEGIN ATOMIC
    SELECT df._start_each(graph, (
        SELECT json_agg(df._with_settings(start, settings) ORDER BY n)
        FROM json_array_elements(p_starts) WITH ORDINALITY s(start, n)
    ), p_reuse_key, p_attempts, p_name, p_trace, p_namespace, df._caller(p_starts #> '{0,caller}'))
    FROM df._workflow(p_namespace, p_name);
END;

CREATE OR REPLACE FUNCTION df.start_workflow(
    name text, input jsonb DEFAULT NULL, key text DEFAULT NULL, label text DEFAULT NULL, attempts integer DEFAULT NULL,
    reuse_key boolean DEFAULT false, priority integer DEFAULT NULL, tags jsonb DEFAULT NULL
) RETURNS text LANGUAGE sql BEGIN ATOMIC
    SELECT df._check_value(json_build_object('data', input), 'the input');
    SELECT df._start_workflow(name, json_build_array(json_build_object(
        'input', json_build_object('data', input), 'label', label, 'key', key,
        'flow', json_build_object('priority', priority, 'tags', tags)
    )), reuse_key, attempts, NULL, df._namespace()) #>> '{0,0}';
END;

CREATE OR REPLACE FUNCTION df.workflows() RETURNS TABLE (name text, graph text) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT n, (SELECT graph::text FROM df._workflows WHERE digest = df._current_digest(df._namespace(), n))
    FROM df._workflow_names(df._namespace()) n;
END;
