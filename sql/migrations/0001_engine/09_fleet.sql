-- What a worker's main process calls: the relay, markers, leases, schedules and retention. All of
-- it skips locked rows, so any number of workers may do it at once.

-- Take due rows that no message leads to. Returns their runs, each of which the caller sends a
-- coordinator on p_queue, and the seconds until the next such row.
CREATE FUNCTION df._relay(p_queue text, p_limit integer) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_runs json;
BEGIN
    SET LOCAL synchronous_commit = off;  -- If a crash loses this, the rows are only taken again.
    WITH taken AS (
        UPDATE df._due SET queue = p_queue, lost_at = df._lost_at(sends)
        WHERE id = ANY (ARRAY(
            SELECT id FROM df._due WHERE queue IS NULL AND due_at <= v_now
            ORDER BY due_at LIMIT p_limit FOR UPDATE SKIP LOCKED
        ))
        RETURNING instance_id, due_at
    )
    SELECT json_agg(instance_id ORDER BY due_at) INTO v_runs
    FROM (SELECT instance_id, min(due_at) AS due_at FROM taken GROUP BY 1) runs;
    RETURN json_build_object(
        'runs', coalesce(v_runs, '[]'),
        'next_in', (SELECT df._epoch(min(due_at)) - df._epoch(v_now) FROM df._due WHERE queue IS NULL AND due_at IS NOT NULL)
    );
END $$;

-- Resending what is merely queued would make a backlog feed itself. So a marker is sent down a
-- queue instead, and what it overtakes is lost. Returns the markers to send, as times by queue:
-- at most one every two seconds for the whole fleet, and only for queues with overdue messages.
CREATE FUNCTION df._take_markers(p_queues json) RETURNS json LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    WITH taken AS (
        INSERT INTO df._markers AS m
        SELECT name, now() FROM json_array_elements_text(p_queues) name,
            LATERAL (SELECT FROM df._due WHERE queue = name AND lost_at < now() LIMIT 1) overdue
        ORDER BY name
        ON CONFLICT (queue) DO UPDATE SET sent_at = now() WHERE m.sent_at < now() - interval '2 s'
        RETURNING queue, sent_at
    )
    SELECT coalesce(json_object_agg(queue, df._epoch(sent_at)), '{}') FROM taken;
$$;

CREATE FUNCTION df._marker_arrived(p_queue text, p_sent_at double precision) RETURNS integer LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    WITH lost AS (
        UPDATE df._due SET queue = NULL, due_at = coalesce(due_at, now()), sends = sends + 1
        WHERE id = ANY (ARRAY(
            SELECT id FROM df._due WHERE queue = p_queue AND lost_at < to_timestamp(p_sent_at) FOR UPDATE SKIP LOCKED
        ))
        RETURNING nextval('df._lost_messages')
    )
    SELECT count(*) FROM lost;
$$;

-- Renew a worker's lease. Returns the processes that hold claims under it, or NULL if the worker
-- has no row yet and must call again with its tasks.
CREATE FUNCTION df._heartbeat(p_id uuid, p_name text, p_tasks json, p_profile jsonb, p_lease double precision)
RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    v_expires_at timestamptz := clock_timestamp() + make_interval(secs => p_lease);
BEGIN
    UPDATE df._workers SET profile = p_profile, expires_at = v_expires_at WHERE id = p_id;
    IF NOT FOUND THEN
        IF p_tasks IS NULL THEN
            RETURN NULL;
        END IF;
        INSERT INTO df._workers
        VALUES (p_id, p_name, ARRAY(SELECT json_array_elements_text(p_tasks)), p_profile, v_expires_at);
    END IF;
    RETURN to_json(ARRAY(SELECT DISTINCT pid FROM df._due WHERE token IS NOT NULL AND worker = p_id));
END $$;

CREATE FUNCTION df._worker_profile(p_id uuid) RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT profile FROM df._workers WHERE id = p_id);

CREATE FUNCTION df._fleet_slots(p_queue text) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT sum((profile ->> 'slots')::integer) FROM df._workers WHERE expires_at > now() AND profile -> 'queues' ? p_queue);

-- Whether a worker with this package serves the task on the queue. One that has just gone counts,
-- since it is most likely restarting.
CREATE FUNCTION df._is_served(p_task text, p_queue text) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM df._workers WHERE p_task = ANY (tasks) AND profile -> 'queues' ? p_queue);

-- Release the claims of p_worker's dead processes and, if p_expired, those whose lease has run out.
CREATE FUNCTION df._reap(p_worker uuid, p_dead json, p_expired boolean, p_lease double precision, p_max_deaths integer)
RETURNS integer LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT count(df._release(token, p_max_deaths)) FROM (
        SELECT token FROM df._due d
        WHERE token IS NOT NULL AND (
            worker = p_worker AND p_dead::jsonb @> to_jsonb(pid)
            OR p_expired AND now() > coalesce(
                -- A worker's first claim can come before its first heartbeat.
                (SELECT expires_at FROM df._workers WHERE id = d.worker),
                claimed_at + make_interval(secs => p_lease), '-infinity')
        )
        FOR UPDATE SKIP LOCKED
    ) lost;
$$;

-- Lock a workflow's schedule, or return NULL if another worker has. A new schedule begins now.
CREATE FUNCTION df._lock_schedule(p_workflow text) RETURNS json LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO df._schedules SELECT p_workflow, now()
    WHERE NOT EXISTS (SELECT FROM df._schedules WHERE workflow = p_workflow) ON CONFLICT DO NOTHING;
    SELECT json_build_object(
        'now', df._epoch(clock_timestamp()), 'last_tick', df._epoch(last_tick),
        'is_running', EXISTS (SELECT FROM df.instances WHERE id = last_run AND status IN ('pending', 'running')))
    FROM df._schedules WHERE workflow = p_workflow FOR UPDATE SKIP LOCKED;
$$;

CREATE FUNCTION df._pass_tick(p_workflow text, p_tick double precision, p_run text) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._schedules SET last_tick = to_timestamp(p_tick), last_run = coalesce(p_run, last_run) WHERE workflow = p_workflow;
$$;

-- Delete one batch of the runs that ended more than p_age seconds ago, and say how many.
CREATE FUNCTION df._purge(p_age double precision, p_limit integer) RETURNS integer
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    DELETE FROM df._workers WHERE id IN (
        SELECT id FROM df._workers WHERE expires_at < now() - interval '1 day' FOR UPDATE SKIP LOCKED
    );
    WITH purged AS (
        DELETE FROM df.instances WHERE id = ANY (ARRAY(
            SELECT i.id FROM df._runs r JOIN df.instances i ON i.id = r.id
            WHERE r.ended_at < now() - make_interval(secs => p_age) AND i.status NOT IN ('pending', 'running')
            ORDER BY r.ended_at LIMIT p_limit FOR UPDATE OF i SKIP LOCKED
        ))
        RETURNING 1
    )
    SELECT count(*) FROM purged;
$$;
