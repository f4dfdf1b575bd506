-- Reading streams. It all runs as the caller, so row-level security decides what is seen.

CREATE OR REPLACE FUNCTION df.stream(instance_id text, after bigint DEFAULT 0, name text DEFAULT 'default')
RETURNS TABLE (
    "offset" bigint, data jsonb, attempt bigint, superseded text, node_id text, item integer[], emitted_at timestamptz
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT e."offset", (e.value -> 'data')::jsonb, e.attempt, e.superseded, df._node_id(e.node), e.item, e.emitted_at
    FROM df._stream_events e WHERE e.instance_id = $1 AND e.name = $3 AND e."offset" > coalesce($2, 0) ORDER BY e."offset";
END;

-- Whether nothing more will be written to a run's streams. After a cancel, an advance has yet to supersede what was running.
CREATE OR REPLACE FUNCTION df._has_stopped_emitting(r df._runs) RETURNS boolean LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF r.ended_at IS NULL AND r.cancel_reason IS NOT NULL AND NOT r.has_undo THEN
        RETURN NOT EXISTS (SELECT FROM df._streams WHERE instance_id = r.id);
    END IF;
    RETURN r.ended_at IS NOT NULL;
END $$;

-- The next page of each of some streams: up to 1,000 events and about 1 MiB. It is null if there is no such run.
CREATE OR REPLACE FUNCTION df._read_streams(p_wanted json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg((
            SELECT json_build_object(
                'has_ended', df._has_stopped_emitting(r),
                'last', coalesce((SELECT last FROM df._streams s WHERE (s.instance_id, s.name) = (w.run, w.name)), 0),
                'events', ARRAY(
                    SELECT page FROM (
                        SELECT "offset", value, attempt, superseded, node, item, emitted_at,
                               sum(pg_column_size(value)) OVER (ORDER BY "offset") - pg_column_size(value) AS bytes_ahead
                        FROM df._stream_events e WHERE (e.instance_id, e.name) = (w.run, w.name) AND "offset" > w.after
                        ORDER BY "offset" LIMIT 1000
                    ) page WHERE bytes_ahead < 1048576))
            FROM df._runs r WHERE r.id = w.run
        ) ORDER BY n), '[]')
        FROM ROWS FROM (json_to_recordset(p_wanted) AS (run text, name text, after bigint))
            WITH ORDINALITY w(run, name, after, n)
    );
END $$;

-- The runs whose streams have changed since the snapshot p_seen, and those of p_runs that may have ended or are gone.
-- It also returns the snapshot for next time.
CREATE OR REPLACE FUNCTION df._stream_news(p_seen pg_snapshot, p_runs json) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_now pg_snapshot := pg_current_snapshot();
BEGIN
    RETURN json_build_object('seen', v_now::text, 'runs', ARRAY(
        SELECT instance_id FROM df._streams WHERE written_by >= pg_snapshot_xmax(p_seen) AND written_by < pg_snapshot_xmax(v_now)
        UNION SELECT instance_id FROM df._streams WHERE written_by = ANY (ARRAY(SELECT pg_snapshot_xip(p_seen)))
        UNION SELECT run FROM json_array_elements_text(p_runs) run
        WHERE (SELECT ended_at IS NULL AND cancel_reason IS NULL FROM df._runs WHERE id = run) IS NOT TRUE));
END $$;
