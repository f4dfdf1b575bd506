-- What a worker's main process calls: the relay, markers and leases. All of
-- it skips locked rows, so any number of workers may do it at once.
--
-- While an old snapshot keeps dead rows from being removed, a scan that passes over them grows with every step.
-- So the queries of an idle worker are written to pass over no dead rows.

-- The due rows, other than claims, whose writers have ended between two snapshots.
CREATE OR REPLACE FUNCTION df._written_between(p_before pg_snapshot, p_after pg_snapshot) RETURNS SETOF df._due
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT written.* FROM (
        SELECT xid, xid FROM pg_snapshot_xip(p_before) xid WHERE pg_visible_in_snapshot(xid, p_after)
        UNION ALL SELECT pg_snapshot_xmax(p_before), pg_snapshot_xmax(p_after)
    ) s(first, last), LATERAL (
        SELECT * FROM df._due
        WHERE state <> 'claimed' AND written_by BETWEEN s.first AND s.last AND written_by < pg_snapshot_xmax(p_after)
        ORDER BY written_by OFFSET 0
    ) written;
END;

-- Notify the relays if there is news since the snapshot p_seen, and return the snapshot for next time. See df._note_news.
CREATE OR REPLACE FUNCTION df._announce(p_namespace text, p_seen pg_snapshot) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_snapshot pg_snapshot := pg_current_snapshot();
BEGIN
    -- What is due later, a relay finds in time by itself. New work has been written by an advance, which notifies if need be.
    IF p_seen IS NULL OR EXISTS (
        SELECT FROM df._written_between(p_seen, v_snapshot)
        WHERE namespace = p_namespace AND (state = 'ready' OR due_at < now() + interval '0.4 s')
          AND NOT (kind = 'work' AND waiting_since IS NULL AND limits IS NULL)
    ) THEN
        SET LOCAL synchronous_commit = off;
        NOTIFY pgdurable;
    END IF;
    RETURN v_snapshot;
END $$;

-- Make ready the rows whose time has come. Then count the ready rows that this worker's slots could take, up to p_most.
--
-- p_seen is the snapshot of a look that found nothing. If no row has been written since, this returns NULL.
CREATE OR REPLACE FUNCTION df._look(p_slot json, p_most integer, p_seen pg_snapshot) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_slot df._slot := json_populate_record(NULL::df._slot, p_slot);
    v_snapshot pg_snapshot := pg_current_snapshot();
    v_now timestamptz := clock_timestamp();
BEGIN
    IF p_seen IS NOT NULL AND NOT EXISTS (SELECT FROM df._written_between(p_seen, v_snapshot)) THEN
        RETURN NULL;
    END IF;
    SET LOCAL synchronous_commit = off;  -- If a crash loses this, it is only done again.
    UPDATE df._due
    SET state = 'ready', due_at = NULL, lost_at = NULL, written_by = pg_current_xact_id(),
        queue = CASE WHEN is_opaque THEN '' ELSE queue END,
        sends = sends + CASE WHEN lost_at IS NULL THEN 0 ELSE sign(nextval('df._lost_messages')) END
    WHERE id = ANY (ARRAY(
        SELECT id FROM df._due WHERE namespace = v_slot.namespace AND due_at <= v_now
        ORDER BY due_at LIMIT 1000 FOR UPDATE SKIP LOCKED
    ));
    RETURN (
        SELECT json_build_object(
            'ready', least(count(*), p_most), 'seen', v_snapshot::text,
            'priority', min(CASE WHEN line IN ('under way', 'new') THEN priority ELSE -32768 END),
            'next_in', (
                SELECT df._epoch(due_at) - df._epoch(v_now) FROM df._due
                WHERE namespace = v_slot.namespace AND due_at IS NOT NULL ORDER BY due_at LIMIT 1),
            'has_sent', EXISTS (SELECT FROM unnest(v_slot.queues) name, LATERAL (
                SELECT FROM df._due WHERE namespace = v_slot.namespace AND queue = name AND lost_at IS NOT NULL
                ORDER BY lost_at LIMIT 1) s))
        FROM unnest(v_slot.queues || ''::text) name, LATERAL (
            SELECT line, priority FROM df._due
            WHERE state = 'ready' AND namespace = v_slot.namespace AND queue = name AND level <= v_slot.level
            ORDER BY line, rank, priority, turn DESC, ready_at LIMIT p_most
        ) ready
    );
END $$;

-- Return the markers to send down the queues that have overdue messages. The whole fleet sends at most one round every p_interval
-- seconds.
--
-- An overdue message may be lost, or only waiting in a long queue, and sending it again would make that queue longer still. A
-- marker with the same priority tells the two apart: if it arrives first, the message may be lost.
CREATE OR REPLACE FUNCTION df._take_markers(p_queues json, p_namespace text, p_interval double precision) RETURNS json
LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    WITH taken AS (
        INSERT INTO df._markers AS m
        SELECT name, now(), p_namespace FROM json_array_elements_text(p_queues) name,
            LATERAL (SELECT FROM df._due WHERE namespace = p_namespace AND queue = name AND lost_at < now() LIMIT 1) overdue
        ORDER BY name
        ON CONFLICT (namespace, queue) DO UPDATE SET sent_at = now() WHERE m.sent_at < now() - make_interval(secs => p_interval)
        RETURNING queue, sent_at
    )
    SELECT coalesce(json_agg(json_build_object('queue', t.queue, 'sent_at', df._epoch(sent_at), 'priority', priority)), '[]')
    FROM taken t, LATERAL (
        SELECT DISTINCT priority FROM df._due WHERE namespace = p_namespace AND queue = t.queue AND lost_at < now()
    ) overdue;
$$;

-- The messages that a marker has overtaken are sent again in 1.5 s, unless a heartbeat says by then that a worker holds them.
CREATE OR REPLACE FUNCTION df._marker_arrived(
    p_queue text, p_sent_at double precision, p_namespace text DEFAULT 'default', p_priority integer DEFAULT 0
) RETURNS integer LANGUAGE sql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    WITH overtaken AS (
        UPDATE df._due SET due_at = clock_timestamp() + interval '1.5 s', written_by = pg_current_xact_id()
        WHERE id = ANY (ARRAY(
            SELECT id FROM df._due
            WHERE namespace = p_namespace AND queue = p_queue AND lost_at < to_timestamp(p_sent_at) AND priority = p_priority
              AND due_at IS NULL FOR UPDATE SKIP LOCKED
        ))
        RETURNING 1
    )
    SELECT count(*) FROM overtaken;
$$;

-- Renew a worker's lease, and note that the messages p_held are waiting in that worker and are not lost.
--
-- Returns the schema's version, the ids of the worker's processes that hold claims but are not among p_pids, and whether it is
-- the one to call df._announce. Returns NULL if the worker has no row yet, and must call again with its tasks.
CREATE OR REPLACE FUNCTION df._beat(
    p_id uuid, p_name text, p_tasks json, p_profile jsonb, p_lease double precision, p_namespace text DEFAULT 'default',
    p_level integer DEFAULT 0, p_is_direct boolean DEFAULT false, p_pids json DEFAULT '[]', p_held json DEFAULT NULL
) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF p_tasks IS NOT NULL THEN
        INSERT INTO df._workers (id, name, tasks, profile, expires_at, namespace)
        VALUES (p_id, p_name, ARRAY(SELECT json_array_elements_text(p_tasks)), p_profile, now(), p_namespace)
        ON CONFLICT DO NOTHING;
    END IF;
    IF p_held IS NOT NULL THEN
        BEGIN
            UPDATE df._due SET due_at = NULL, lost_at = clock_timestamp() + interval '1 s'
            WHERE id = ANY (ARRAY(
                SELECT d.id FROM json_array_elements_text(p_held) held, LATERAL (
                    SELECT id FROM df._due WHERE id = held::uuid AND num_nonnulls(lost_at, due_at) = 2 FOR UPDATE SKIP LOCKED) d
            ));
        EXCEPTION WHEN lock_not_available THEN  -- Other workers can still renew their leases, and would take this one for dead.
        END;
    END IF;
    UPDATE df._workers
    SET profile = p_profile, level = p_level, beat_at = clock_timestamp(),
        expires_at = clock_timestamp() + make_interval(secs => p_lease),
        backend_pid = CASE WHEN p_is_direct THEN pg_backend_pid() END, server_started_at = pg_postmaster_start_time()
    WHERE id = p_id;
    RETURN CASE WHEN FOUND THEN json_build_object(
        'version', df._schema_version(),
        'announces', p_is_direct AND p_id IS NOT DISTINCT FROM (
            SELECT id FROM df._workers
            WHERE namespace = p_namespace AND level = p_level AND beat_at > now() - interval '1.5 s' AND backend_pid IS NOT NULL
              AND profile -> 'is_closing' = 'false' ORDER BY started_at, id LIMIT 1),
        -- Only the gaps between the known processes are scanned.
        'pids', ARRAY(
            SELECT DISTINCT claim.pid FROM (
                SELECT lag(known, 1, 0) OVER (ORDER BY known) AS above, known AS below
                FROM (SELECT value::integer FROM json_array_elements_text(p_pids) UNION SELECT 2147483647) k(known)
            ) gap, LATERAL (
                SELECT pid FROM df._due WHERE worker = p_id AND pid > above AND pid < below OFFSET 0
            ) claim
        )
    ) END;
END $$;

-- The workers that have probably been killed, as an object of names by id. Each has missed a heartbeat, and its session has ended
-- although the server has not restarted. A worker is listed only if it would answer on the broker, so that the caller can check.
CREATE OR REPLACE FUNCTION df._suspects(p_namespace text, p_broker text) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(id, name), '{}') FROM df._workers
        WHERE namespace = p_namespace AND expires_at > now() AND beat_at < now() - interval '1.5 s'
          AND profile @> jsonb_build_object('broker', p_broker, 'answers', true)
          AND server_started_at = pg_postmaster_start_time() AND backend_pid IS NOT NULL
          AND NOT EXISTS (SELECT FROM pg_stat_get_activity(backend_pid))
    );
END $$;

-- End the leases of workers that did not answer, unless they have been heard from since. Says how
-- many claims that released.
CREATE OR REPLACE FUNCTION df._end_leases(p_workers jsonb, p_max_deaths integer, p_namespace text, p_broker text)
RETURNS integer LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH gone AS (
        UPDATE df._workers SET expires_at = now()
        WHERE p_workers ? id::text AND df._suspects(p_namespace, p_broker)::jsonb ? id::text RETURNING id
    )
    SELECT count(df._release(token, p_max_deaths))
    FROM (SELECT token FROM df._due WHERE worker IN (TABLE gone) FOR UPDATE SKIP LOCKED) lost;
$$;

CREATE OR REPLACE FUNCTION df._worker_profile(p_id uuid) RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT profile FROM df._workers WHERE id = p_id);

-- Whether a worker with this package serves the task on the queue. One that has just gone counts,
-- since it is most likely restarting.
CREATE OR REPLACE FUNCTION df._is_served(p_task text, p_queue text, p_namespace text DEFAULT 'default') RETURNS boolean
LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM df._workers WHERE namespace = p_namespace AND p_task = ANY (tasks) AND profile -> 'queues' ? p_queue);

-- Release the claims of p_worker's dead processes and, if p_expired, those whose lease has run out.
CREATE OR REPLACE FUNCTION df._reap(p_worker uuid, p_dead json, p_expired boolean, p_lease double precision, p_max_deaths integer)
RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_released integer;
BEGIN
    WITH lost AS (
        SELECT claim.* FROM json_array_elements_text(p_dead) dead, LATERAL (
            SELECT token FROM df._due WHERE worker = p_worker AND pid = dead::integer FOR UPDATE SKIP LOCKED
        ) claim
        UNION
        -- Only the gaps between the live workers are scanned.
        SELECT claim.* FROM (
            SELECT lag(live, 1, '00000000-0000-0000-0000-000000000000') OVER (ORDER BY live) AS above, live AS below
            FROM (SELECT id FROM df._workers
                WHERE expires_at >= now() UNION SELECT 'ffffffff-ffff-ffff-ffff-ffffffffffff') w(live)
        ) gap, LATERAL (
            SELECT token FROM df._due d
            WHERE p_expired AND worker > above AND worker < below
              -- A worker's first claim can come before its first heartbeat.
              AND now() > coalesce((SELECT expires_at FROM df._workers WHERE id = d.worker),
                  claimed_at + make_interval(secs => p_lease), '-infinity')
            FOR UPDATE SKIP LOCKED
        ) claim
    )
    SELECT count(df._release(token, p_max_deaths)) INTO v_released FROM lost;
    RETURN v_released;
END $$;

-- Keep a queue that has lost all its workers from holding up other work. Any slot may now take the starts that wait there, since
-- their tasks may have been routed elsewhere. Work that was sent there gives up its permits in limits, and takes them again if it
-- ever runs.
CREATE OR REPLACE FUNCTION df._free_unserved(p_namespace text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_queue text;
    v_due df._due;
BEGIN
    FOR v_queue IN
        SELECT name FROM (SELECT expires_at, jsonb_array_elements_text(profile -> 'queues') FROM df._workers
            WHERE namespace = p_namespace) q(expires_at, name)
        GROUP BY name HAVING max(expires_at) < now()
    LOOP
        UPDATE df._due SET queue = '', written_by = pg_current_xact_id() WHERE id = ANY (ARRAY(
            SELECT id FROM df._due
            WHERE state = 'ready' AND namespace = p_namespace AND queue = v_queue AND line = 'new' AND kind = 'wake'
            FOR UPDATE SKIP LOCKED
        ));
        FOR v_due IN
            SELECT * FROM df._due
            WHERE blocked_on IS NULL AND holds IS NOT NULL AND namespace = p_namespace AND queue = v_queue AND state <> 'claimed'
              AND NOT is_opaque
            FOR UPDATE SKIP LOCKED
        LOOP
            UPDATE df._due SET holds = NULL WHERE id = v_due.id;
            PERFORM df._add_errand(p_namespace, df._freeing(v_due.holds, v_due.limits));
        END LOOP;
    END LOOP;
END $$;
