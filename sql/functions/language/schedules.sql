-- Schedules, both those in a workflow's code and those that are stored as data. Workers calculate the ticks.

-- Lock the schedule from a workflow's code. A new one begins now, and so does one whose times have changed.
--
-- Returns NULL if another worker has locked it, or if the workflow's current definition has other times. During a deploy the old
-- and the new workers would otherwise undo each other's change.
CREATE OR REPLACE FUNCTION df._lock_schedule(p_workflow text, p_namespace text, p_schedule json) RETURNS json
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO df._schedules (namespace, key, workflow, last_tick) SELECT p_namespace, p_workflow, p_workflow, now()
    WHERE NOT EXISTS (SELECT FROM df._schedules WHERE (namespace, submitted_by, key) = (p_namespace, 0, p_workflow))
    ON CONFLICT DO NOTHING;
    UPDATE df._schedules s SET (cron, tz, missed, overlap, last_tick) = (
        SELECT cron, tz, missed,
               overlap, CASE WHEN s.cron IS NULL OR (s.cron, s.tz) IS NOT DISTINCT FROM (cron, tz) THEN s.last_tick ELSE now() END
        FROM json_populate_record(s, p_schedule))
    WHERE ctid = (SELECT ctid FROM df._schedules
        WHERE (namespace, submitted_by, key) = (p_namespace, 0, p_workflow) FOR UPDATE SKIP LOCKED)
      AND coalesce(df._settings_of(p_namespace, p_workflow) -> 'schedule' = p_schedule::jsonb, true)
    RETURNING json_build_object(
        'now', df._epoch(clock_timestamp()), 'last_tick', df._epoch(last_tick), 'is_paused', is_paused,
        'is_running', EXISTS (SELECT FROM df.instances WHERE id = last_run AND status IN ('pending', 'running')));
$$;

-- Skip the ticks of each schedule that the live workers' code has dropped, so that they do not count as missed if it comes back.
CREATE OR REPLACE FUNCTION df._pass_dropped_ticks(p_namespace text) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._schedules SET last_tick = now() WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM df._schedules s WHERE namespace = p_namespace AND submitted_by = 0 AND NOT (
            SELECT bool_or(f.settings -> 'is_scheduled' = 'true')
            FROM df._workers w JOIN df._workflows f ON f.digest = w.workflows ->> s.workflow
            WHERE w.namespace = p_namespace AND w.expires_at > now())
        FOR UPDATE SKIP LOCKED));
$$;

CREATE OR REPLACE FUNCTION df._pass_tick(p_key text, p_tick double precision, p_run text, p_namespace text, p_role oid DEFAULT 0)
RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._schedules SET last_tick = to_timestamp(p_tick), last_run = coalesce(p_run, last_run), problem = NULL
    WHERE (namespace, submitted_by, key) = (p_namespace, p_role, p_key);
$$;

-- Record when a schedule next ticks, and when a worker should look at it.
CREATE OR REPLACE FUNCTION df._rest_schedule(
    p_key text, p_next double precision, p_namespace text, p_role oid DEFAULT 0, p_look double precision DEFAULT NULL,
    p_problem text DEFAULT NULL
) RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._schedules SET next_tick = to_timestamp(p_next), look_at = to_timestamp(p_look),
        problem = coalesce(p_problem, problem)
    WHERE (namespace, submitted_by, key) = (p_namespace, p_role, p_key);
$$;

-- Lock some stored schedules whose time has come.
CREATE OR REPLACE FUNCTION df._due_schedules(p_namespace text, p_limit integer) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN to_json(ARRAY(SELECT s FROM (
        SELECT key, submitted_by::oid::bigint AS role,
               json_build_object('cron', cron, 'tz', tz, 'missed', missed, 'overlap', overlap) AS schedule,
               df._epoch(clock_timestamp()) AS now, df._epoch(last_tick) AS last_tick,
               EXISTS (SELECT FROM df.instances WHERE id = last_run AND status IN ('pending', 'running')) AS is_running
        FROM df._schedules WHERE namespace = p_namespace AND look_at <= now()
        ORDER BY look_at LIMIT p_limit FOR UPDATE SKIP LOCKED) s));
END $$;

CREATE OR REPLACE FUNCTION df._start_scheduled(s df._schedules, p_tick timestamptz, p_role regrole, p_key text)
RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
DECLARE
    v_workflow df._workflows := df._workflow(s.namespace, s.workflow);
    v_tick json := json_build_object(
        'data', json_build_object('tick', p_tick), 'shape', '{"fields": {"tick": {"type": "timestamp with time zone"}}}'::json);
    -- An input from before schema version 4 may have been validated, and a validator must not run twice.
    v_input json := CASE WHEN s.tenant IS NULL AND s.input IS NOT NULL THEN df._with_members(s.input, '{"is_valid": true}')
                         ELSE s.input END;
    v_start json := df._with_settings(json_build_object(
        'flow', json_build_object('tags', s.tags, 'tenant', s.tenant, 'search_path', s.search_path, 'schedule', s.key),
        'input', coalesce(v_input, CASE WHEN v_workflow.settings ? 'takes_no_tick' THEN '{"data": null}' ELSE v_tick END)
    ), v_workflow.settings);
BEGIN
    PERFORM df._require(NOT (df._rights(p_role) -> 'denied')::jsonb ?| v_workflow.kinds,
        format('role %s lacks a grant that the workflow''s nodes need', p_role));
    RETURN (df._start_in(v_workflow.graph, NULL, NULL, v_start -> 'input', p_key, false, NULL, s.workflow, NULL, p_role,
        s.namespace, v_start -> 'flow')).id;
END $$;

-- The id of the run that a tick starts, or else why it cannot. It hardly waits for a lock, which would hold up the other
-- schedules.
CREATE OR REPLACE FUNCTION df._tick(
    p_key text, p_tick double precision, p_namespace text, p_role oid, OUT id text, OUT problem text, OUT is_held_up boolean
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET lock_timeout = 10 AS $$
BEGIN
    SELECT df._start_scheduled(s, to_timestamp(p_tick), p_role, NULL) INTO id FROM df._schedules s
    WHERE (namespace, submitted_by, key) = (p_namespace, p_role, p_key);
EXCEPTION WHEN raise_exception OR data_exception OR insufficient_privilege OR no_data_found OR SQLSTATE 'DF001' THEN
    problem := SQLERRM;
WHEN lock_not_available THEN
    problem := 'it waits for a lock that an open transaction has';
    is_held_up := true;
END $$;

-- The key under which a tenant's schedule is stored. It is the plain key for a schedule in code, and for one from before tenants.
CREATE OR REPLACE FUNCTION df._schedule_key(p_namespace text, p_key text, p_tenant text) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN p_tenant = '' THEN p_key ELSE coalesce((
    SELECT key FROM df._schedules
    WHERE namespace = p_namespace AND submitted_by IN (df._current_role(), 0)
      AND (key = quote_ident(p_tenant) || '/' || p_key OR key = p_key AND tenant IS NULL) ORDER BY key = p_key LIMIT 1
), quote_ident(p_tenant) || '/' || p_key) END;

-- Store a schedule. If one with this key exists, it goes on from its last tick, unless its times are changed.
CREATE OR REPLACE FUNCTION df._put_schedule(p_namespace text, p_fields json, p_caller jsonb) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v df._schedules := jsonb_populate_record(json_populate_record(NULL::df._schedules, p_fields), p_caller);
    v_key text := concat(quote_ident(nullif(v.tenant, '')) || '/', v.key);
BEGIN
    PERFORM df._require(v.workflow <> '' AND octet_length(v.key) BETWEEN 1 AND 1000,
        'a schedule needs a workflow, and a key of up to 1000 bytes');
    PERFORM df._require(v.missed IN ('latest', 'all', 'skip'), 'missed must be latest, all or skip');
    PERFORM df._require(v.overlap IN ('allow', 'skip', 'wait'), 'overlap must be allow, skip or wait');
    PERFORM df.wait_for_schedule_in(v.cron, v.tz), df._check_tags(v.tags), df._check_value(v.input, 'the input');
    UPDATE df._schedules SET key = v_key
    WHERE (namespace, submitted_by, key) = (p_namespace, df._current_role(), df._schedule_key(p_namespace, v.key, v.tenant))
      AND tenant IS NULL;
    INSERT INTO df._schedules AS s (
        namespace, submitted_by, key, workflow, cron, tz, missed, overlap, input, tags, last_tick, next_tick, look_at, tenant,
        search_path
    ) VALUES (p_namespace, df._current_role(), v_key, v.workflow, v.cron, v.tz, v.missed, v.overlap, v.input, v.tags, now(),
    v.next_tick,
              coalesce(v.next_tick, now()), v.tenant, v.search_path)
    ON CONFLICT (namespace, submitted_by, key) DO UPDATE
    SET (workflow, cron, tz, missed, overlap, input, tags, problem) = (
        v.workflow, v.cron, v.tz, v.missed, v.overlap, v.input, v.tags, NULL),
        -- One who has no tenant can name a tenant's schedule, which stays that tenant's.
        tenant = coalesce(s.tenant, v.tenant),
        search_path = CASE WHEN s.tenant <> v.tenant THEN s.search_path ELSE v.search_path END,
        last_tick = CASE WHEN (s.cron, s.tz) IS DISTINCT FROM (v.cron, v.tz) THEN now() ELSE s.last_tick END,
        next_tick = v.next_tick, look_at = CASE WHEN NOT s.is_paused THEN least(s.look_at, excluded.look_at) END;
    RETURN v.key;
END $$;

CREATE OR REPLACE FUNCTION df._schedule(p_namespace text, p_fields json) RETURNS text LANGUAGE sql
RETURN df._put_schedule(p_namespace, p_fields, df._caller(p_fields -> 'caller'));

-- The caller's stored schedules, and those that the code has now. A key can be both a stored schedule's and a workflow's name.
CREATE OR REPLACE FUNCTION df._own_schedules(p_namespace text) RETURNS SETOF df._schedules LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM df._schedules
    WHERE namespace = p_namespace AND submitted_by IN ((SELECT df._current_role()), 0)
      AND (submitted_by <> 0 OR df._settings_of(p_namespace, workflow) -> 'is_scheduled' = 'true');
END;

-- Pause or resume each schedule with this key, or delete the stored one. Returns false if there is none.
-- Ticks that fall in a pause are skipped.
CREATE OR REPLACE FUNCTION df._change_schedule(p_namespace text, p_key text, p_how text) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF p_how <> 'delete' THEN
        UPDATE df._schedules
        SET is_paused = p_how = 'pause', look_at = CASE WHEN p_how = 'resume' AND submitted_by <> 0 THEN now() END,
            last_tick = CASE WHEN is_paused THEN now() ELSE last_tick END,
            next_tick = CASE WHEN next_tick > now() THEN next_tick END
        WHERE namespace = p_namespace AND submitted_by IN (df._current_role(), 0) AND key = p_key;
        RETURN FOUND;
    END IF;
    DELETE FROM df._schedules WHERE (namespace, submitted_by, key) = (p_namespace, df._current_role(), p_key);
    IF FOUND THEN
        RETURN true;
    END IF;
    PERFORM df._require(false, format('the schedule %L is in the code: take it out there, or pause it', p_key))
    FROM df._own_schedules(p_namespace) WHERE key = p_key;
    RETURN false;
END $$;

-- Start a run now. A repeat with the same p_run_key gives the same run.
CREATE OR REPLACE FUNCTION df._run_schedule(p_namespace text, p_key text, p_run_key text) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_found df._schedules[] := ARRAY(SELECT s FROM df._own_schedules(p_namespace) s WHERE key = p_key);
    s df._schedules := v_found[1];
    v_id text;
BEGIN
    PERFORM df._require(s.key IS NOT NULL, format('there is no schedule with the key %L', p_key));
    PERFORM df._require(cardinality(v_found) = 1, format(
        'both a stored schedule and one in the code have the key %L: unschedule it, and schedule it under a key of its own',
        p_key));
    SELECT * INTO STRICT s FROM df._schedules
    WHERE (namespace, submitted_by, key) = (s.namespace, s.submitted_by, s.key) FOR UPDATE;
    v_id := df._holder(p_run_key, df._current_role(), p_namespace, coalesce(s.tenant, ''));
    IF v_id IS NOT NULL THEN
        RETURN v_id;
    END IF;
    PERFORM df._require(s.overlap = 'allow', format(
        'the schedule %L has overlap=%L, and its run %s has not ended: wait for that run, or cancel it', p_key, s.overlap, id))
    FROM df.instances WHERE id = s.last_run AND status IN ('pending', 'running');
    v_id := df._start_scheduled(s, now(), df._current_role(), p_run_key);
    UPDATE df._schedules SET last_run = v_id WHERE (namespace, submitted_by, key) = (s.namespace, s.submitted_by, s.key);
    RETURN v_id;
END $$;

-- One who has no tenant sees every tenant's, under the keys that they are stored with.
CREATE OR REPLACE FUNCTION df._list_schedules(p_namespace text, p_tenant text) RETURNS TABLE (
    key text, workflow text, cron text, tz text, missed text, overlap text, input jsonb, tags jsonb, paused boolean,
    next_tick timestamptz, last_run text, is_in_code boolean, problem text
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT CASE WHEN tenant = nullif(p_tenant, '') THEN substr(key, length(quote_ident(tenant)) + 2) ELSE key END,
           workflow, cron, tz,
           missed, overlap, (input -> 'data')::jsonb, tags, is_paused, CASE WHEN NOT is_paused THEN next_tick END, last_run,
           submitted_by = 0, problem
    FROM df._own_schedules(p_namespace) WHERE cron IS NOT NULL AND (p_tenant = '' OR coalesce(tenant = p_tenant, true));
END;

CREATE OR REPLACE FUNCTION df.schedules() RETURNS TABLE (
    key text, workflow text, cron text, tz text, missed text, overlap text, input jsonb, tags jsonb, paused boolean,
    next_tick timestamptz, last_run text, is_in_code boolean, problem text
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM df._list_schedules(df._namespace(), df._tenant());
END;

CREATE OR REPLACE FUNCTION df.schedule(
    workflow text, cron text, key text DEFAULT NULL, input jsonb DEFAULT NULL, tags jsonb DEFAULT NULL, tz text DEFAULT NULL,
    missed text DEFAULT 'latest', overlap text DEFAULT 'allow'
) RETURNS text LANGUAGE sql
RETURN df._schedule(df._namespace(), json_build_object(
    'workflow', workflow, 'cron', cron, 'key', coalesce(key, workflow), 'tags', tags, 'tz', tz, 'missed', missed,
    'overlap', overlap,
    'input', CASE WHEN input IS NOT NULL THEN json_build_object('data', input) END));

CREATE OR REPLACE FUNCTION df.unschedule(key text) RETURNS boolean LANGUAGE sql
RETURN df._change_schedule(df._namespace(), df._schedule_key(df._namespace(), key, df._tenant()), 'delete');

CREATE OR REPLACE FUNCTION df.pause_schedule(key text) RETURNS boolean LANGUAGE sql
RETURN df._change_schedule(df._namespace(), df._schedule_key(df._namespace(), key, df._tenant()), 'pause');

CREATE OR REPLACE FUNCTION df.resume_schedule(key text) RETURNS boolean LANGUAGE sql
RETURN df._change_schedule(df._namespace(), df._schedule_key(df._namespace(), key, df._tenant()), 'resume');

CREATE OR REPLACE FUNCTION df.run_schedule(key text) RETURNS text LANGUAGE sql
RETURN df._run_schedule(df._namespace(), df._schedule_key(df._namespace(), key, df._tenant()), NULL);
