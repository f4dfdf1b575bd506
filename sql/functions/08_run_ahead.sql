-- Shortcuts for a coordinator that runs nodes in its own slot. Each does in one commit what
-- df._record and a later call would, and falls back on df._record alone.

-- Record a success, and save the advance that the coordinator has worked out from it ahead of time.
-- That holds only if nothing else has happened to the run since p_version, and the work is in no race.
-- Returns as df._save does, or NULL if it has only recorded.
CREATE OR REPLACE FUNCTION df._record_and_save(
    p_work uuid, p_token uuid, p_outcome json, p_atomic boolean, p_queue text, p_id text, p_version bigint,
    p_progress json, p_cleared json, p_pruned json, p_executions json, p_bindings json, p_due json, p_end json,
    p_level integer DEFAULT 0
) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_now timestamptz := clock_timestamp();
    v_is_logged boolean;
BEGIN
    -- What commits between the snapshot and the lock has changed this row, which is then tested again.
    UPDATE df._runs SET version = version + 1, progress = coalesce(p_progress, progress)
    WHERE id = (SELECT id FROM df.instances WHERE id = p_id FOR NO KEY UPDATE SKIP LOCKED)
      AND version = p_version AND cancel_reason IS NULL AND level <= p_level
      AND NOT EXISTS (SELECT FROM df._due WHERE instance_id = p_id AND due_at <= v_now);
    IF NOT FOUND THEN
        PERFORM df._record(p_work, p_token, p_outcome, NULL, p_atomic, p_queue, false);
        RETURN NULL;
    END IF;
    DELETE FROM df._due d WHERE id = p_work AND token = p_token AND (deadline <= v_now) IS NOT TRUE
    RETURNING df._log_attempt(d, NULL, NOT p_atomic) INTO v_is_logged;
    IF NOT FOUND THEN
        PERFORM df._refuse_outcome();
    END IF;
    RETURN df._write_advance(p_id, p_cleared, p_pruned, p_executions, p_bindings, p_due, p_end);
END $$;

-- Claim work in a run's pool, if it was pooled by the time p_by: the next after the work p_after, or else
-- the oldest. The index keeps what has been taken until a vacuum, so a search from its start grows ever longer.
CREATE OR REPLACE FUNCTION df._take_pooled(
    p_id text, p_by double precision, p_token uuid, p_worker uuid, p_pid integer, p_after uuid DEFAULT NULL,
    p_namespace text DEFAULT 'default', p_level integer DEFAULT 0
) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_after record;
    v_taken json;
BEGIN
    IF df._stands_aside(p_id, NULL, p_namespace, p_level) THEN
        -- Work that is due again brings a new lane with it.
        PERFORM df._stands_aside(p_id, (
            SELECT id FROM df._due WHERE instance_id = p_id AND pooled_at IS NOT NULL ORDER BY pooled_at LIMIT 1
        ), p_namespace, p_level);
        RETURN NULL;
    END IF;
    SELECT ready_at, item, node INTO v_after FROM df._due WHERE id = p_after;
    UPDATE df._due
    SET token = p_token, worker = p_worker, pid = p_pid, claimed_at = clock_timestamp(),
        due_at = NULL, queue = NULL, lost_at = NULL, pooled_at = NULL, sends = 0
    WHERE id = (
        SELECT id FROM df._due d
        WHERE instance_id = (SELECT id FROM df.instances WHERE id = p_id FOR KEY SHARE SKIP LOCKED)
          AND pooled_at <= coalesce(to_timestamp(p_by), 'infinity')
          AND (pooled_at, item, node) > (coalesce(v_after.ready_at, '-infinity'), coalesce(v_after.item, '{}'), coalesce(v_after.node, 0))
          AND df._is_wanted(d)
        ORDER BY pooled_at, item, node LIMIT 1 FOR UPDATE SKIP LOCKED
    )
    RETURNING json_build_object('id', id, 'call', payload) INTO v_taken;
    IF NOT FOUND AND p_after IS NOT NULL THEN
        RETURN df._take_pooled(p_id, p_by, p_token, p_worker, p_pid, NULL, p_namespace, p_level);
    END IF;
    RETURN v_taken;
END $$;

CREATE OR REPLACE FUNCTION df._record_and_take(
    p_work uuid, p_token uuid, p_outcome json, p_atomic boolean, p_queue text,
    p_id text, p_next_token uuid, p_worker uuid, p_pid integer, p_namespace text DEFAULT 'default', p_level integer DEFAULT 0
) RETURNS json LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN df._record(p_work, p_token, p_outcome, NULL, p_atomic, p_queue, true)
                THEN df._take_pooled(p_id, NULL, p_next_token, p_worker, p_pid, p_work, p_namespace, p_level) END;
END $$;

-- Leave to a relay an outcome that a lane has gone on from, if no advance has taken it. Says whether it did.
CREATE OR REPLACE FUNCTION df._leave_to_relay(p_work uuid) RETURNS boolean LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due SET queue = NULL
    WHERE id = (SELECT id FROM df._due WHERE id = p_work AND kind = 'outcome' FOR UPDATE SKIP LOCKED) RETURNING true;
$$;
