-- Celery's ids and messages: see df._tasks and pgdurable_celery/adoption.

CREATE OR REPLACE FUNCTION df._put_tasks(p_id text, p_tasks json) RETURNS void LANGUAGE sql STRICT
SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO df._tasks (instance_id, key, task_id, state, message)
    SELECT p_id, key, task_id, CASE WHEN message IS NULL THEN 'expected' ELSE 'sent' END, message
    FROM json_to_recordset(p_tasks) t(key bigint, task_id text, message text)
    ON CONFLICT (instance_id, key) DO UPDATE SET (task_id, state, message) = (excluded.task_id, excluded.state, excluded.message);
$$;

CREATE OR REPLACE FUNCTION df._give_tasks(p_id text, p_handle uuid, p_tasks json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    PERFORM df._put_tasks(p_id, p_tasks) FROM df._runs
    WHERE id = p_id AND handle = p_handle AND started_by = pg_current_xact_id()
      AND has_function_privilege(submitted_by, 'df.task(text, jsonb, jsonb, jsonb)', 'EXECUTE');
    IF NOT FOUND THEN
        RAISE insufficient_privilege USING MESSAGE = 'this role may not call tasks',
            HINT = 'have the schema''s owner run df.grant_tasks() for it';
    END IF;
END $$;

-- Start the run of an adopted call. p_call has a graph, a workflow, its tasks, and `starts` with one for df._start_each.
CREATE OR REPLACE FUNCTION df._start_call_for(p_caller jsonb, p_call json, p_namespace text) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c record;
    v_id text;
BEGIN
    SELECT * INTO c FROM json_to_record(p_call) c(graph text, workflow text, tasks json, starts json);
    v_id := df._start_each(c.graph::jsonb, c.starts, false, 1, c.workflow, NULL, p_namespace, p_caller) #>> '{0,0}';
    PERFORM df._give_tasks(v_id, df._handle(v_id), c.tasks);
    RETURN v_id;
END $$;

CREATE OR REPLACE FUNCTION df._start_call(p_call json, p_namespace text) RETURNS text LANGUAGE sql
RETURN df._start_call_for(df._caller(p_call #> '{starts,0,caller}'), p_call, p_namespace);

-- Start the calls that Celery has made for a run's task, such as its links and errbacks. Each is a run of the same role and
-- tenant.
CREATE OR REPLACE FUNCTION df._start_calls_of(p_id text, p_calls json) RETURNS void LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM df._put_tasks(started.id, c.tasks)
    FROM df._runs r, json_to_recordset(p_calls) c(graph text, workflow text, tasks json, starts json),
         json_to_record(c.starts -> 0) s(input json, label text, flow jsonb),
         df._start_in(c.graph::jsonb, s.label, NULL, s.input, NULL, false, 1, c.workflow, r.trace, r.submitted_by, r.namespace,
                      df._inherit(s.flow, r)::json) started
    WHERE r.id = p_id;
END $$;

-- Whether the role of a run, or the schema's owner, has revoked a task id.
CREATE OR REPLACE FUNCTION df._is_revoked(p_id text, p_task_id text) RETURNS boolean LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM df._revoked v, df._runs r
        WHERE v.task_id = p_task_id AND r.id = p_id AND v.namespace = r.namespace
          AND v.submitted_by IN (r.submitted_by, df._owner()));
END $$;

-- What a slot needs to run an adopted task.
CREATE OR REPLACE FUNCTION df._read_task(p_id text, p_key bigint) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT json_build_object(
            'message', message, 'is_revoked', df._is_revoked(p_id, task_id),
            'called_at', (SELECT extract(epoch FROM created_at) FROM df._runs WHERE id = p_id),
            'parts', CASE WHEN task_id IS NULL
                THEN ARRAY(SELECT parts FROM df._tasks WHERE instance_id = p_id AND chord = p_key ORDER BY key) END)
        FROM df._tasks WHERE instance_id = p_id AND key = p_key AND message IS NOT NULL);
END $$;

-- Record, with an adopted task's verdict, what it has sent: its own next message if it retries, the `tasks` that follow it in its
-- run, its `parts` in a chord, and other `calls`. Its message is kept for a resume unless it `is_done`. Returns its arguments,
-- for the step log.
CREATE OR REPLACE FUNCTION df._record_sent(p_id text, p_sent json) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    s record;
BEGIN
    SELECT * INTO s
    FROM json_to_record(p_sent) s(key bigint, is_done boolean, chord bigint, parts text, tasks json, calls json, input text);
    UPDATE df._tasks SET state = 'ended', message = CASE WHEN NOT s.is_done THEN message END, chord = s.chord, parts = s.parts
    WHERE instance_id = p_id AND key = s.key;
    IF s.tasks IS NOT NULL THEN
        PERFORM df._put_tasks(p_id, s.tasks);
    END IF;
    IF s.calls IS NOT NULL THEN
        PERFORM df._start_calls_of(p_id, s.calls);
    END IF;
    RETURN s.input;
END $$;

-- A run has failed or been cancelled. Note the tasks that their caller would wait for in vain. As in Celery, those behind a
-- failed or revoked task stay as they are.
CREATE OR REPLACE FUNCTION df._owe_tasks(p_id text, p_end json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_is_revoke boolean := p_end #> '{error,is_cancel}' IS NOT NULL
        OR EXISTS (SELECT FROM df._tasks WHERE instance_id = p_id AND df._is_revoked(p_id, task_id));
BEGIN
    UPDATE df._tasks SET state = 'owed'
    WHERE instance_id = p_id AND task_id IS NOT NULL
      AND (state = 'sent' OR state = 'expected' AND p_end ->> 'status' = 'cancelled'
          AND (NOT v_is_revoke OR df._is_revoked(p_id, task_id)));
END $$;

-- For a worker: take some tasks of which Celery has yet to be told. It tells before it commits.
CREATE OR REPLACE FUNCTION df._take_owed(p_namespace text) RETURNS json LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    WITH owed AS (
        SELECT t.*, r.error, i.status, r.submitted_by = df._owner() AS is_trusted
        FROM df._tasks t JOIN df._runs r ON r.id = t.instance_id JOIN df.instances i ON i.id = r.id
        WHERE t.state IN ('owed', 'announced') AND r.namespace = p_namespace LIMIT 200 FOR UPDATE OF t SKIP LOCKED
    ), told AS (
        UPDATE df._tasks t SET state = 'ended' FROM owed WHERE (t.instance_id, t.key) = (owed.instance_id, owed.key)
    )
    SELECT coalesce(json_agg(json_build_object(
        'run', instance_id, 'task_id', task_id, 'message', message, 'is_trusted', is_trusted, 'error', error,
        'is_counted', EXISTS (SELECT FROM df._tasks c WHERE c.instance_id = owed.instance_id AND c.task_id IS NULL),
        'status', CASE WHEN state = 'announced' THEN state ELSE status END)), '[]') FROM owed;
$$;

CREATE OR REPLACE FUNCTION df._announce_task(p_id text, p_handle uuid, p_task json) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    INSERT INTO df._tasks (instance_id, key, task_id, state, message)
    SELECT id, -1 - (hashtextextended(p_task ->> 'id', 0) & 4503599627370495), p_task ->> 'id', 'announced', p_task ->> 'headers'
    FROM df._runs WHERE id = p_id AND handle = p_handle ON CONFLICT DO NOTHING;
$$;

-- The caller's newest run with a task of this id. The id of any other node's task begins with its run's.
CREATE OR REPLACE FUNCTION df._find_task(p_task_id text, p_namespace text) RETURNS text LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    SELECT id FROM df._runs WHERE namespace = p_namespace AND id = ANY (ARRAY(
        SELECT instance_id FROM df._tasks WHERE task_id = p_task_id
        UNION ALL SELECT left(p_task_id, 8) WHERE p_task_id ~ '^[0-9a-f]{8}-[0-9a-f]{4}-8[0-9a-f-]{21}$'))
    ORDER BY created_at DESC LIMIT 1;
$$;

CREATE OR REPLACE FUNCTION df.find_task(task_id text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._find_task(task_id, df._namespace());

-- Note that a role has revoked some task ids. Returns its runs that have nothing else to do now.
CREATE OR REPLACE FUNCTION df._note_revoked(p_ids text[], p_namespace text, p_role regrole) RETURNS text[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    -- A definer function cannot see its caller's role, but can see who has logged in.
    PERFORM df._require(pg_has_role(session_user, p_role, 'MEMBER'), 'a role can revoke only its own tasks');
    INSERT INTO df._revoked (task_id, namespace, submitted_by) SELECT DISTINCT given, p_namespace, p_role FROM unnest(p_ids) given
    WHERE NOT EXISTS (SELECT FROM df._revoked WHERE task_id = given AND namespace = p_namespace AND submitted_by = p_role);
    IF FOUND THEN  -- Slots cannot see the revoke until it commits, and may begin a countdown meanwhile.
        PERFORM df._add_errand(p_namespace, json_build_object('revoked', p_ids));
    END IF;
    RETURN ARRAY(
        SELECT id FROM df._runs r
        WHERE id = ANY (ARRAY(SELECT instance_id FROM df._tasks WHERE task_id = ANY (p_ids) AND state = 'sent'))
          AND namespace = p_namespace AND p_role IN (submitted_by, df._owner()) AND ended_at IS NULL
          -- A task that has failed keeps its message. Its run must fail too, so that it can be resumed.
          AND NOT EXISTS (SELECT FROM df._tasks
              WHERE instance_id = r.id AND message IS NOT NULL AND key >= 0 AND NOT df._is_revoked(r.id, task_id))
          AND NOT EXISTS (SELECT FROM df._due WHERE instance_id = r.id AND state = 'claimed')
        ORDER BY id);
END $$;

-- Revoke tasks as Celery does: one that has begun goes on, and so do the other tasks of its canvas. A slot that comes to a
-- revoked task drops it, so this waits for an advance, but not for a user's open transaction.
CREATE OR REPLACE FUNCTION df._revoke(p_ids json, p_namespace text) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET lock_timeout = '2 s' AS $$
DECLARE
    v_ids text[] := ARRAY(SELECT json_array_elements_text(p_ids));
    v_idle text[] := df._note_revoked(v_ids, p_namespace, df._current_role());
BEGIN
    BEGIN
        PERFORM FROM df.instances WHERE id = ANY (v_idle) ORDER BY id FOR UPDATE;
    EXCEPTION WHEN lock_not_available THEN
    END;
    v_idle := df._note_revoked(v_ids, p_namespace, df._current_role());  -- That advance may have begun a task.
    RETURN (
        SELECT count(df._cancel(id, 'its task was revoked', true))
        FROM (SELECT id FROM df.instances WHERE id = ANY (v_idle) FOR UPDATE SKIP LOCKED) idle);
END $$;

-- End the countdowns of revoked tasks, so that a slot drops them now.
-- Returns false if one is claimed, since its slot may be about to begin a countdown.
CREATE OR REPLACE FUNCTION df._end_countdowns(p_task_ids text[]) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_ended integer;
    v_ids uuid[] := ARRAY(
        SELECT d.id FROM (
            SELECT instance_id, array_agg(key) AS keys FROM df._tasks
            WHERE task_id = ANY (p_task_ids) AND state = 'sent' AND df._is_revoked(instance_id, task_id) GROUP BY instance_id
        ) t, LATERAL (
            SELECT id FROM df._due
            WHERE instance_id = t.instance_id AND kind = 'work' AND state IN ('scheduled', 'claimed')
              AND (payload #>> '{message,key}')::bigint = ANY (t.keys) OFFSET 0
        ) d);
BEGIN
    UPDATE df._due SET due_at = now(), ready_at = now(), written_by = pg_current_xact_id()
    WHERE id = ANY (ARRAY(SELECT id FROM df._due WHERE id = ANY (v_ids) AND state = 'scheduled' FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS v_ended = ROW_COUNT;
    RETURN v_ended = cardinality(v_ids);
END $$;

-- Celery's workers remember a revoke for three hours. Here it also lasts for as long as a live run has the task.
CREATE OR REPLACE FUNCTION df._forget_revoked(p_namespace text) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    DELETE FROM df._revoked WHERE id IN (
        SELECT id FROM df._revoked v WHERE namespace = p_namespace AND revoked_at < now() - interval '3 hours' AND NOT EXISTS (
            SELECT FROM df._tasks t JOIN df._runs r ON r.id = t.instance_id WHERE t.task_id = v.task_id AND r.ended_at IS NULL)
        LIMIT 5000 FOR UPDATE SKIP LOCKED);
$$;
