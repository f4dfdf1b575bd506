-- What the command line, the Flower pages and the metrics read.

CREATE OR REPLACE FUNCTION df._read_waits(p_id text, p_handle uuid) RETURNS TABLE (
    node_id text, item integer[], waits_for text, detail text, until timestamptz, since timestamptz, task_id uuid, input text,
    match text, progress jsonb
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
    WITH buckets AS MATERIALIZED (
        SELECT id, df._describe_bucket(id) AS text FROM (SELECT DISTINCT blocked_on FROM df._due WHERE instance_id = p_id) b(id)
    )
    SELECT df._node_id(1), '{}', 'lock', holders, NULL, since, NULL, NULL, NULL, NULL
    FROM df._runs r, df._lock_wait(r.id) WHERE r.id = p_id AND handle = p_handle
    UNION ALL
    (SELECT df._node_id(coalesce(d.node, 1)), coalesce(d.item, '{}'),
           CASE WHEN undoing IS NOT NULL THEN 'child'
                WHEN d.state = 'blocked' THEN 'limit'
                WHEN d.state = 'parked' AND d.kind <> 'wake' THEN 'resume'
                WHEN d.kind IN ('limit', 'entry') THEN 'slot'
                WHEN d.signal IS NOT NULL THEN 'signal'
                WHEN d.kind = 'wake' THEN 'debounce'
                WHEN d.kind <> 'work' THEN d.kind
                WHEN d.state = 'claimed' THEN 'worker'
                WHEN d.unknown_since IS NOT NULL THEN 'deploy'
                WHEN d.is_opaque THEN 'report'
                WHEN d.ready_at <= now() THEN 'slot'
                WHEN d.attempt > 1 OR d.retries > 0 THEN 'retry' ELSE 'timer' END,
           coalesce(CASE WHEN d.state = 'blocked' THEN b.text END, d.child_id, undoing, split_part(d.signal, E'\x1f', 1),
                    (SELECT name FROM df._workers WHERE id = d.worker AND d.state = 'claimed'), nullif(d.queue, '')),
           CASE WHEN d.is_opaque THEN d.due_at WHEN d.kind = 'timer' OR d.ready_at > now() THEN d.ready_at END,
           coalesce(d.claimed_at, CASE WHEN d.kind = 'timer' OR d.ready_at > now() THEN d.waiting_since END,
               least(d.ready_at, now())),
           d.task_id, df._shorten(df._input_of(d.payload), CASE WHEN d.state = 'claimed' THEN 16000 ELSE 500 END),
           substring(d.signal FROM E'\x1f(.*)'), CASE WHEN d.state = 'claimed' THEN d.progress::jsonb END
    FROM df._due d LEFT JOIN buckets b ON b.id = d.blocked_on,
         LATERAL (SELECT CASE WHEN d.kind = 'entry' AND d.is_undo THEN df._abandoned_child(p_id) END) c(undoing)
    WHERE d.instance_id = p_id
      AND (d.kind IN ('work', 'timer', 'signal', 'child', 'entry') OR d.kind = 'limit' AND d.holds IS NULL
          OR d.kind = 'wake' AND d.line <> 'advance' AND d.ready_at > clock_timestamp())
      AND EXISTS (SELECT FROM df._runs WHERE id = p_id AND handle = p_handle AND (cancel_reason IS NULL OR has_undo))
    ORDER BY d.state <> 'claimed', d.node, d.item);
END;

-- What each running node is waiting for: a worker that is running it, a slot on a queue, a limit, a debounce, a retry,
-- a timer, a signal, a child run, the end of a pause, a lock, a deploy that brings its task, or the report of a worker without
-- this package.
CREATE OR REPLACE FUNCTION df.waits(instance_id text) RETURNS TABLE (
    node_id text, item integer[], waits_for text, detail text, until timestamptz, since timestamptz, task_id uuid, input text,
    match text, progress jsonb
) LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT w.* FROM df._runs r, df._read_waits(r.id, r.handle) w WHERE r.id = instance_id;
END;

-- The same, without `match` and `progress`.
CREATE OR REPLACE FUNCTION df.node_waits(instance_id text)
RETURNS TABLE (node_id text, item integer[], waits_for text, detail text, until timestamptz, since timestamptz, task_id uuid,
    input text)
LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT node_id, item, waits_for, detail, until, since, task_id, input FROM df.waits(instance_id);
END;

-- The fleet as a whole. Only the schema's owner sees the rows that this reads.
CREATE OR REPLACE FUNCTION df._health(p_namespace text DEFAULT 'default') RETURNS json
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH ready AS (
        SELECT kind, nullif(queue, '') AS queue, is_opaque, df._epoch(now()) - df._epoch(ready_at) AS age FROM df._due
        WHERE namespace = p_namespace AND (state IN ('ready', 'sent', 'sending', 'handed over') OR due_at <= now())
    )
    SELECT json_build_object(
        'workers', (SELECT coalesce(json_object_agg(name, profile -> 'queues'), '{}')
                    FROM df._workers WHERE namespace = p_namespace AND expires_at > now()),
        'queued', (SELECT coalesce(json_object_agg(queue, n), '{}')
                   FROM (SELECT queue, count(*) AS n FROM ready WHERE queue IS NOT NULL GROUP BY 1) q),
        'waiting', (SELECT count(*) FROM ready),
        'oldest_ready', (SELECT greatest(max(age), 0) FROM ready WHERE kind <> 'timer' AND NOT is_opaque),
        'timer_lag', (SELECT greatest(max(age), 0) FROM ready WHERE kind = 'timer'),
        'limits', (SELECT coalesce(json_object_agg(name, ARRAY[in_use, waiting]), '{}') FROM (
            SELECT name, sum(in_use) AS in_use,
                   sum((SELECT count(*) FROM df._due WHERE has_waiters AND blocked_on = b.id)) AS waiting
            FROM df._buckets b WHERE namespace = p_namespace GROUP BY 1) l),
        'retries', coalesce(pg_sequence_last_value('df._retries'), 0),
        'lost_claims', coalesce(pg_sequence_last_value('df._lost_claims'), 0),
        'lost_messages', coalesce(pg_sequence_last_value('df._lost_messages'), 0),
        'loop_failures', coalesce(pg_sequence_last_value('df._loop_failures'), 0)
    );
$$;

CREATE OR REPLACE FUNCTION df._count_loop_failures(p_count integer) RETURNS bigint LANGUAGE sql
RETURN (SELECT max(nextval('df._loop_failures')) FROM generate_series(1, p_count));
