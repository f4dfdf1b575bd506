-- Schedules, both those in a workflow's code and those that are stored as data. Workers calculate the ticks.

-- Lock the schedule from a workflow's code, or return NULL if another worker has locked it. A new schedule begins now.
CREATE OR REPLACE FUNCTION df._lock_schedule(p_workflow text, p_namespace text, p_schedule json) RETURNS json
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO df._schedules (namespace, key, workflow, last_tick) SELECT p_namespace, p_workflow, p_workflow, now()
    WHERE NOT EXISTS (SELECT FROM df._schedules WHERE (namespace, submitted_by, key) = (p_namespace, 0, p_workflow)) ON CONFLICT DO NOTHING;
    UPDATE df._schedules s SET (cron, tz, missed, overlap) = (SELECT cron, tz, missed, overlap FROM json_populate_record(s, p_schedule))
    WHERE ctid = (SELECT ctid FROM df._schedules WHERE (namespace, submitted_by, key) = (p_namespace, 0, p_workflow) FOR UPDATE SKIP LOCKED)
    RETURNING json_build_object(
        'now', df._epoch(clock_timestamp()), 'last_tick', df._epoch(last_tick), 'is_paused', is_paused,
        'is_running', EXISTS (SELECT FROM df.instances WHERE id = last_run AND status IN ('pending', 'running')));
$$;

CREATE OR REPLACE FUNCTION df._pass_tick(p_key text, p_tick double precision, p_run text, p_namespace text, p_role oid DEFAULT 0) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._schedules SET last_tick = to_timestamp(p_tick), last_run = coalesce(p_run, last_run), problem = NULL
    WHERE (namespace, submitted_by, key) = (p_namespace, p_role, p_key);
$$;

-- Record when a schedule next ticks, and when a worker should look at it.
CREATE OR REPLACE FUNCTION df._rest_schedule(
    p_key text, p_next double precision, p_namespace text, p_role oid DEFAULT 0, p_look double precision DEFAULT NULL, p_problem text DEFAULT NULL
) RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._schedules SET next_tick = to_timestamp(p_next), look_at = to_timestamp(p_look), problem = coalesce(p_problem, problem)
    WHERE (namespace, submitted_by, key) = (p_namespace, p_role, p_key);
$$;

-- Lock some stored schedules whose time has come.
CREATE OR REPLACE FUNCTION df._due_schedules(p_namespace text, p_limit integer) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
BEGIN
    RETURN to_json(ARRAY(SELECT s FROM (
        SELECT key, submitted_by::oid::bigint AS role, json_build_object('cron', cron, 'tz', tz, 'missed', missed, 'overlap', overlap) AS schedule,
               df._epoch(clock_timestamp()) AS now, df._epoch(last_tick) AS last_tick,
               EXISTS (SELECT FROM df.instances WHERE id = last_run AND status IN ('pending', 'running')) AS is_running
        FROM df._schedules WHERE namespace = p_namespace AND look_at <= now() ORDER BY look_at LIMIT p_limit FOR UPDATE SKIP LOCKED) s));
END $$;

CREATE OR REPLACE FUNCTION df._start_scheduled(s df._schedules, p_tick timestamptz, p_role regrole) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' AS $$
DECLARE
    v_workflow df._workflows := df._workflow(s.namespace, s.workflow);
    v_start json := df._with_settings(json_build_object('flow', json_build_object('tags', s.tags), 'input', coalesce(s.input, json_build_object(
        'data', json_build_object('tick', p_tick), 'shape', '{"fields": {"tick": {"type": "timestamp with time zone"}}}'::json))), v_workflow.settings);
BEGIN
    PERFORM df._require(NOT (df._rights(p_role) -> 'denied')::jsonb ?| v_workflow.kinds, format('role %s lacks a grant that the workflow''s nodes need', p_role));
    RETURN (df._start_in(v_workflow.graph, NULL, NULL, v_start -> 'input', NULL, false, NULL, s.workflow, NULL, p_role, s.namespace, v_start -> 'flow')).id;
END $$;

-- The id of the run that a tick starts, or else why it cannot.
CREATE OR REPLACE FUNCTION df._tick(p_key text, p_tick double precision, p_namespace text, p_role oid, OUT id text, OUT problem text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    SET LOCAL df.in_workflow = true;
    SELECT df._start_scheduled(s, to_timestamp(p_tick), p_role) INTO id FROM df._schedules s WHERE (namespace, submitted_by, key) = (p_namespace, p_role, p_key);
EXCEPTION WHEN raise_exception OR data_exception OR insufficient_privilege OR no_data_found OR SQLSTATE 'DF001' THEN
    problem := SQLERRM;
END $$;

-- Store a schedule. If one with this key exists, it goes on from its last tick, unless its times are changed.
CREATE OR REPLACE FUNCTION df._schedule(p_namespace text, p_fields json) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v df._schedules := json_populate_record(NULL::df._schedules, p_fields);
BEGIN
    PERFORM df._require(v.workflow <> '' AND octet_length(v.key) BETWEEN 1 AND 1000, 'a schedule needs a workflow, and a key of up to 1000 bytes');
    PERFORM df._require(v.missed IN ('latest', 'all', 'skip'), 'missed must be latest, all or skip');
    PERFORM df._require(v.overlap IN ('allow', 'skip', 'wait'), 'overlap must be allow, skip or wait');
    PERFORM df.wait_for_schedule_in(v.cron, v.tz), df._check_tags(v.tags), df._check_value(v.input, 'the input');
    INSERT INTO df._schedules AS s (namespace, submitted_by, key, workflow, cron, tz, missed, overlap, input, tags, last_tick, next_tick, look_at)
    VALUES (p_namespace, df._current_role(), v.key, v.workflow, v.cron, v.tz, v.missed, v.overlap, v.input, v.tags, now(), v.next_tick,
            coalesce(v.next_tick, now()))
    ON CONFLICT (namespace, submitted_by, key) DO UPDATE
    SET (workflow, cron, tz, missed, overlap, input, tags, problem) = (v.workflow, v.cron, v.tz, v.missed, v.overlap, v.input, v.tags, NULL),
        last_tick = CASE WHEN (s.cron, s.tz) IS DISTINCT FROM (v.cron, v.tz) THEN now() ELSE s.last_tick END,
        next_tick = v.next_tick, look_at = CASE WHEN NOT s.is_paused THEN least(s.look_at, excluded.look_at) END;
    RETURN v.key;
END $$;

CREATE OR REPLACE FUNCTION df._find_schedule(p_namespace text, p_key text) RETURNS df._schedules LANGUAGE sql STABLE
RETURN (SELECT s FROM df._schedules s WHERE namespace = p_namespace AND submitted_by IN (df._current_role(), 0) AND key = p_key
        ORDER BY submitted_by DESC LIMIT 1);

-- Pause, resume or delete a schedule, or return false if there is none. Ticks that fall in a pause are skipped.
CREATE OR REPLACE FUNCTION df._change_schedule(p_namespace text, p_key text, p_how text) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_role regrole := (df._find_schedule(p_namespace, p_key)).submitted_by;
BEGIN
    IF p_how = 'delete' THEN
        PERFORM df._require(v_role IS DISTINCT FROM 0, format('the schedule %L is in the code: take it out there, or pause it', p_key));
        DELETE FROM df._schedules WHERE (namespace, submitted_by, key) = (p_namespace, v_role, p_key);
    ELSE
        UPDATE df._schedules
        SET is_paused = p_how = 'pause', look_at = CASE WHEN p_how = 'resume' AND v_role <> 0 THEN now() END,
            last_tick = CASE WHEN is_paused THEN now() ELSE last_tick END, next_tick = CASE WHEN next_tick > now() THEN next_tick END
        WHERE (namespace, submitted_by, key) = (p_namespace, v_role, p_key);
    END IF;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION df._run_schedule(p_namespace text, p_key text) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s df._schedules := df._find_schedule(p_namespace, p_key);
    v_id text;
BEGIN
    PERFORM df._require(s.key IS NOT NULL, format('there is no schedule with the key %L', p_key));
    v_id := df._start_scheduled(s, now(), df._current_role());
    UPDATE df._schedules SET last_run = v_id WHERE (namespace, submitted_by, key) = (s.namespace, s.submitted_by, s.key);
    RETURN v_id;
END $$;

CREATE OR REPLACE FUNCTION df._list_schedules(p_namespace text) RETURNS TABLE (
    key text, workflow text, cron text, tz text, missed text, overlap text, input jsonb, tags jsonb, paused boolean,
    next_tick timestamptz, last_run text, is_in_code boolean, problem text
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT key, workflow, cron, tz, missed, overlap, (input -> 'data')::jsonb, tags, is_paused, CASE WHEN NOT is_paused THEN next_tick END,
           last_run, submitted_by = 0, problem
    FROM df._schedules WHERE namespace = p_namespace AND cron IS NOT NULL AND (submitted_by = (SELECT df._current_role()) OR submitted_by = 0
        AND (SELECT settings -> 'is_scheduled' FROM df._workflows WHERE digest = df._current_digest(p_namespace, workflow)) = 'true');
END;

CREATE OR REPLACE FUNCTION df.schedules() RETURNS TABLE (
    key text, workflow text, cron text, tz text, missed text, overlap text, input jsonb, tags jsonb, paused boolean,
    next_tick timestamptz, last_run text, is_in_code boolean, problem text
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM df._list_schedules(df._namespace());
END;

CREATE OR REPLACE FUNCTION df.schedule(
    workflow text, cron text, key text DEFAULT NULL, input jsonb DEFAULT NULL, tags jsonb DEFAULT NULL, tz text DEFAULT NULL,
    missed text DEFAULT 'latest', overlap text DEFAULT 'allow'
) RETURNS text LANGUAGE sql
RETURN df._schedule(df._namespace(), json_build_object(
    'workflow', workflow, 'cron', cron, 'key', coalesce(key, workflow), 'tags', tags, 'tz', tz, 'missed', missed, 'overlap', overlap,
    'input', CASE WHEN input IS NOT NULL THEN json_build_object('data', input) END));

CREATE OR REPLACE FUNCTION df.unschedule(key text) RETURNS boolean LANGUAGE sql RETURN df._change_schedule(df._namespace(), key, 'delete');
CREATE OR REPLACE FUNCTION df.pause_schedule(key text) RETURNS boolean LANGUAGE sql RETURN df._change_schedule(df._namespace(), key, 'pause');
CREATE OR REPLACE FUNCTION df.resume_schedule(key text) RETURNS boolean LANGUAGE sql RETURN df._change_schedule(df._namespace(), key, 'resume');
CREATE OR REPLACE FUNCTION df.run_schedule(key text) RETURNS text LANGUAGE sql RETURN df._run_schedule(df._namespace(), key);
