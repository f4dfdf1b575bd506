-- Errands: small jobs that wait in due rows, for a caller that cannot take the locks which they need, or cannot do them yet.

CREATE OR REPLACE FUNCTION df._add_errand(p_namespace text, p_errand json, p_at timestamptz DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO df._due (namespace, kind, state, ready_at, due_at, payload)
    VALUES (p_namespace, 'errand', CASE WHEN p_at IS NULL THEN 'ready' ELSE 'scheduled' END, coalesce(p_at, clock_timestamp()),
        p_at, p_errand);
    PERFORM df._note_news();
END $$;

-- Have a locked errand tried again. The wait is a tenth of its age, from 50 ms up to a minute.
CREATE OR REPLACE FUNCTION df._put_off_errand(p_due df._due) RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due
    SET state = 'scheduled', written_by = pg_current_xact_id(),
        due_at = clock_timestamp() + least(greatest((clock_timestamp() - ready_at) / 10, '50 ms'), '1 min')
    WHERE id = p_due.id;
$$;

-- Whether an errand waits for something that its run has abandoned, and that is still going on.
CREATE OR REPLACE FUNCTION df._is_too_early(p_due df._due) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF p_due.child_id IS NOT NULL THEN
        RETURN df._is_winding_down(p_due.child_id);
    END IF;
    RETURN EXISTS (
        SELECT FROM json_to_record(p_due.payload) structure(run text, first integer, last integer, item integer[])
        WHERE last IS NOT NULL AND df._has_abandoned_work(run, first, last, item));
END $$;

-- Do the job of a locked row. Returns false if a bucket cannot be locked now.
CREATE OR REPLACE FUNCTION df._do_errand(p_due df._due) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    w record;
BEGIN
    SELECT * INTO w FROM json_to_record(coalesce(p_due.payload, '{}')) errand(
        buckets bigint[], frees boolean, limits json, until float8, run text, role regrole, name text, key text,
        unparks text, hook jsonb, status text, graphs bigint[], revoked text[]);
    IF df._is_too_early(p_due) THEN
        PERFORM df._put_off_errand(p_due);
        RETURN true;
    ELSIF p_due.child_id IS NOT NULL THEN
        -- An advance that is under way could see this row, park its undo step, and then use up the wake.
        IF NOT pg_try_advisory_xact_lock(df._advance_locks(), hashtext(p_due.abandoned_by)) THEN
            PERFORM df._put_off_errand(p_due);
            RETURN true;
        END IF;
        PERFORM df._wake(id) FROM df._runs WHERE id = p_due.abandoned_by AND ended_at IS NULL AND has_undo;
    ELSIF w.unparks IS NOT NULL THEN
        PERFORM df._unpark(w.unparks);
    ELSIF w.hook IS NOT NULL THEN
        PERFORM df._start_hook(r, w.status, w.hook) FROM df._runs r WHERE id = w.run;
    ELSIF w.graphs IS NOT NULL THEN
        PERFORM df._forget_graphs(p_due.namespace, w.graphs);
    ELSIF w.revoked IS NOT NULL THEN
        IF NOT df._end_countdowns(w.revoked) THEN
            PERFORM df._put_off_errand(p_due);
            RETURN true;
        END IF;
    ELSIF w.name IS NOT NULL THEN
        PERFORM df._add_errand(namespace, json_build_object('buckets', ARRAY[id])) FROM df._buckets
        WHERE (submitted_by, namespace, name) = (w.role, p_due.namespace, w.name) AND has_waiters AND w.key IN ('', '=' || key);
    ELSIF NOT df._lock_buckets(w.buckets) THEN
        RETURN false;
    ELSIF w.frees THEN
        PERFORM df._free(p_due.namespace, w.buckets, w.limits, w.until);
    ELSE
        -- Pass over a called waiter that no slot has taken, as when its queue has no worker, or it would hold up the rest.
        UPDATE df._due SET blocked_on = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM df._due WHERE blocked_on = w.buckets[1] AND state = 'ready' AND limited_at < now() - interval '0.9 s'
            FOR UPDATE SKIP LOCKED));
        PERFORM df._call_waiters(w.buckets[1]);
    END IF;
    DELETE FROM df._due WHERE id = p_due.id;
    RETURN true;
END $$;

-- Errands are first in order, so one that waited for a lock would hold up every slot in turn.
CREATE OR REPLACE FUNCTION df._run_errand(p_due df._due) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = 100 AS $$
BEGIN
    RETURN df._do_errand(p_due);
EXCEPTION WHEN lock_not_available THEN
    PERFORM df._put_off_errand(p_due);
    RETURN true;
END $$;
