-- A run that cannot be advanced now. It has a due row of the kind 'stall', whose id is its handle, until an advance commits.
-- That row's `attempt` counts the tries that the run itself may have spoilt. Waiting for a lock or an outage counts for nothing.

-- Make a run's events wait until p_until.
CREATE OR REPLACE FUNCTION df._put_off(p_id text, p_until timestamptz) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due SET state = 'scheduled', due_at = p_until, sends = 0, written_by = pg_current_xact_id()
    WHERE id = ANY (ARRAY(
        SELECT id FROM df._due
        WHERE instance_id = p_id AND kind NOT IN ('work', 'signal', 'child', 'limit') AND ready_at <= p_until
        FOR UPDATE SKIP LOCKED));
$$;

-- Count one try at an advance that has raised an error, or that is suspected of killing its process.
CREATE OR REPLACE FUNCTION df._stall(p_id text, p_error json, p_backs_off boolean) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_unit interval := CASE WHEN p_backs_off THEN interval '1 s' ELSE '0' END;
    v_until timestamptz;
BEGIN
    PERFORM FROM df.instances WHERE id = p_id FOR NO KEY UPDATE;
    INSERT INTO df._due AS d (id, instance_id, namespace, kind, state, payload, ready_at)
    SELECT handle, id, namespace, 'stall', 'parked', json_build_object('error', p_error), v_now + v_unit
    FROM df._runs WHERE id = p_id AND ended_at IS NULL
    ON CONFLICT (id) DO UPDATE
    SET attempt = d.attempt + 1, ready_at = v_now + v_unit * 2 ^ least(d.attempt, 3),
        payload = CASE WHEN p_backs_off OR d.attempt = 0 THEN excluded.payload ELSE d.payload END
    WHERE d.ready_at <= v_now  -- Else another coordinator has just counted the same failure.
    RETURNING ready_at INTO v_until;
    PERFORM df._put_off(p_id, greatest(v_until, v_now + interval '0.5 s')) WHERE v_until IS NOT NULL;
END $$;

-- An advance has met a lock or an outage, and its process has lived to say so. Try again after as long as the run has been held
-- up, from 0.1 s to 4 s. This takes no lock on the run, which may be the one in the way.
--
-- Advances are first in order. So tries that have cost a wait are spread out, over up to 15 s, or many would keep all slots from
-- other runs.
CREATE OR REPLACE FUNCTION df._hold_up(p_id text, p_error json, p_has_waited boolean DEFAULT true) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET lock_timeout = 20 AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_until timestamptz;
    v_others bigint := (
        SELECT count(*) FILTER (WHERE kind = 'stall') FROM (
            SELECT kind FROM df._due
            WHERE p_has_waited AND namespace = (SELECT namespace FROM df._runs WHERE id = p_id)
              AND due_at < v_now + interval '15 s'
            ORDER BY due_at LIMIT 2000) soon);
BEGIN
    INSERT INTO df._due AS d (id, instance_id, namespace, kind, state, attempt, payload, waiting_since)
    SELECT handle, id, namespace, 'stall', 'parked', 0, json_build_object('error', p_error), v_now FROM df._runs
    WHERE id = p_id AND ended_at IS NULL
    ON CONFLICT (id) DO UPDATE SET waiting_since = coalesce(d.waiting_since, v_now), (attempt, payload) = (
        SELECT CASE WHEN has_failed THEN d.attempt ELSE 0 END, CASE WHEN has_failed THEN d.payload ELSE excluded.payload END
        FROM (VALUES (d.attempt > 0 AND d.payload #>> '{error,type}' <> 'WorkerLost')) earlier(has_failed))
    RETURNING greatest(ready_at, v_now + least(greatest(v_now - waiting_since, '0.1 s'), '4 s'),
        v_now + least(v_others, 500) * interval '30 ms')
    INTO v_until;
    PERFORM df._put_off(p_id, v_until) WHERE v_until IS NOT NULL;
EXCEPTION WHEN lock_not_available THEN  -- Its events come round again by themselves.
END $$;

-- The transactions that may be in the engine's way, the likeliest first. Those are any that has locked one of its tables, and
-- with p_since any that has had rows locked since then. PostgreSQL does not say which rows, but p_xid may be known from a row
-- itself.
CREATE OR REPLACE FUNCTION df._lock_holders(
    p_since timestamptz, p_xid xid DEFAULT NULL, OUT description text, OUT stops_reads boolean)
RETURNS SETOF record LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat(
               coalesce('pid ' || l.pid, 'a prepared transaction'),
               ' (role ' || a.usename || coalesce(', application ' || quote_literal(nullif(a.application_name, '')), '') || ')',
               CASE WHEN whole IS NULL THEN ' has rows locked' WHEN is_granted THEN ' has locked '
                    ELSE ' is in line for a lock on ' END, whole,
               ', in a transaction of ' || round(extract(epoch FROM clock_timestamp() - a.xact_start)) || ' s'),
           stops_reads
    FROM (
        SELECT pid, min('df.' || relname) FILTER (WHERE is_whole) AS whole, bool_and(granted) AS is_granted,
               bool_or(mode = 'AccessExclusiveLock') AS stops_reads
        FROM pg_locks JOIN pg_class c ON c.oid = relation,
             LATERAL (SELECT mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')) m(is_whole)
        WHERE locktype = 'relation' AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND relnamespace = 'df'::regnamespace AND pid IS DISTINCT FROM pg_backend_pid()
          AND (is_whole OR p_since IS NOT NULL AND granted AND mode IN ('RowShareLock', 'RowExclusiveLock'))
        GROUP BY pid, virtualtransaction
    ) l LEFT JOIN pg_stat_activity a ON a.pid = l.pid
    -- The start of another role's transaction is hidden.
    WHERE stops_reads AND a.usename IS NOT NULL
      OR coalesce(a.xact_start < CASE WHEN whole IS NULL THEN p_since ELSE clock_timestamp() - interval '0.5 s' END, true)
    ORDER BY whole IS NULL, a.backend_xid = p_xid DESC NULLS LAST, age(a.backend_xid) DESC NULLS LAST LIMIT 3;
$$;

-- If a run has been waiting for a lock, since when and who may have it.
CREATE OR REPLACE FUNCTION df._lock_wait(p_id text) RETURNS TABLE (since timestamptz, holders text) LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    SELECT waiting_since INTO since FROM df._due
    WHERE id = (SELECT handle FROM df._runs WHERE id = p_id) AND payload #>> '{error,sqlstate}' IN ('55P03', '40P01');
    IF since IS NOT NULL THEN
        SELECT string_agg(description, '; ') INTO holders
        FROM df._lock_holders(since, (SELECT xmax FROM df.instances WHERE id = p_id));
        RETURN NEXT;
        RETURN;
    END IF;
    -- A lock on a whole table can keep that row from being written, and holds up work too.
    SELECT min(least(ready_at, now())) INTO since FROM df._due
    WHERE instance_id = p_id AND (state IN ('ready', 'claimed', 'sent', 'sending', 'handed over') OR due_at < now());
    SELECT string_agg(description, '; ') INTO holders FROM df._lock_holders(NULL) WHERE since IS NOT NULL;
    RETURN QUERY SELECT since, holders WHERE holders IS NOT NULL;
END $$;
