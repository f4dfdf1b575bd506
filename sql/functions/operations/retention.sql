-- Deleting what has grown old. Any number of workers may do it at once.

-- Whether a run may go: it ended before p_before, or else is past a time of its own, and its undo has not failed.
CREATE OR REPLACE FUNCTION df._is_old(p_run df._runs, p_before timestamptz) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(p_run.kept_until < now(), p_run.ended_at < p_before, false) AND NOT p_run.undo_failed;

-- A run's root with all its descendants, or NULL if one of them must be kept.
CREATE OR REPLACE FUNCTION df._old_family(p_id text, p_before timestamptz) RETURNS text[] LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_above record;
    v_next text := p_id;
    v_ids text[];
    v_family text[] := '{}';
BEGIN
    WHILE v_next IS NOT NULL LOOP
        SELECT parent_id, df._is_old(r, p_before) AS is_old INTO v_above FROM df._runs r WHERE id = v_next;
        EXIT WHEN NOT FOUND;
        IF NOT v_above.is_old THEN
            RETURN NULL;
        END IF;
        v_ids := ARRAY[v_next];
        v_next := v_above.parent_id;
    END LOOP;
    WHILE cardinality(v_ids) > 0 LOOP
        v_family := v_family || v_ids;
        IF EXISTS (SELECT FROM df._runs r WHERE parent_id = ANY (v_ids) AND NOT df._is_old(r, p_before)) THEN
            RETURN NULL;
        END IF;
        v_ids := ARRAY(SELECT id FROM df._runs WHERE parent_id = ANY (v_ids));
    END LOOP;
    RETURN v_family;
END $$;

-- Delete about p_limit of the runs that ended more than p_age seconds ago, and say how many.
--
-- A run goes only with its whole family, since a resume of the root would do a missing child's steps again. One that must wait is
-- marked as spared, so that it is not looked at again. The last of its family to grow old then takes it along.
CREATE OR REPLACE FUNCTION df._purge(p_age double precision, p_limit integer, p_namespace text) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_before timestamptz := now() - make_interval(secs => p_age);
    v_id text;
    v_family text[];
    v_ids text[] := '{}';
BEGIN
    DELETE FROM df._workers WHERE id IN (
        SELECT id FROM df._workers WHERE expires_at < now() - interval '1 day' FOR UPDATE SKIP LOCKED
    );
    DELETE FROM df._workflows WHERE published_at < now() - interval '1 hour'
      AND digest NOT IN (SELECT value FROM df._workers, jsonb_each_text(workflows));
    PERFORM df._pass_dropped_ticks(p_namespace);
    PERFORM df._forget_revoked(p_namespace);
    FOR v_id IN
        (SELECT id FROM df._runs WHERE namespace = p_namespace AND NOT is_spared AND kept_until < now() ORDER BY kept_until)
        UNION ALL
        (SELECT id FROM df._runs WHERE namespace = p_namespace AND NOT is_spared AND ended_at < v_before AND kept_until IS NULL
            ORDER BY ended_at)
    LOOP
        EXIT WHEN cardinality(v_ids) >= p_limit;
        CONTINUE WHEN v_id = ANY (v_ids);
        PERFORM FROM df.instances WHERE id = v_id FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        v_family := df._old_family(v_id, v_before);
        IF v_family IS NULL THEN
            UPDATE df._runs SET is_spared = true WHERE id = v_id AND coalesce(kept_until < now(), ended_at < v_before);
        ELSIF cardinality(v_family) = (SELECT count(*) FROM (
            SELECT FROM df.instances
            WHERE id = ANY (v_family) AND status NOT IN ('pending', 'running') FOR UPDATE SKIP LOCKED) locked
        ) THEN
            v_ids := v_ids || v_family;
        END IF;
    END LOOP;
    DELETE FROM df.instances WHERE id = ANY (v_ids);
    RETURN cardinality(v_ids);
END $$;

-- Forget some signal keys that are over p_age seconds old, and say how many. An endless run's would otherwise grow for ever.
CREATE OR REPLACE FUNCTION df._forget_signal_keys(p_age double precision, p_limit integer, p_namespace text) RETURNS integer
LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    WITH forgotten AS (
        DELETE FROM df._signal_keys WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM df._signal_keys WHERE namespace = p_namespace AND sent_at < now() - make_interval(secs => p_age)
            LIMIT p_limit FOR UPDATE SKIP LOCKED)) RETURNING 1
    )
    SELECT count(*) FROM forgotten;
$$;

-- Delete up to p_limit events that are over p_age seconds old, and say how many. A stream keeps its row and its offsets.
CREATE OR REPLACE FUNCTION df._forget_events(p_age double precision, p_limit integer, p_namespace text) RETURNS integer
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_before timestamptz := now() - make_interval(secs => p_age);
    v_left integer := p_limit;
    v_count integer;
    s df._streams;
BEGIN
    FOR s IN
        SELECT * FROM df._streams WHERE namespace = p_namespace AND oldest_at < v_before
        ORDER BY oldest_at LIMIT p_limit FOR UPDATE SKIP LOCKED
    LOOP
        DELETE FROM df._stream_events WHERE (instance_id, name) = (s.instance_id, s.name) AND "offset" <= (
            SELECT max("offset") FROM (
                SELECT * FROM df._stream_events WHERE (instance_id, name) = (s.instance_id, s.name) ORDER BY "offset" LIMIT v_left
            ) oldest WHERE emitted_at < v_before);
        GET DIAGNOSTICS v_count = ROW_COUNT;
        UPDATE df._streams SET oldest_at = (
            SELECT emitted_at FROM df._stream_events WHERE (instance_id, name) = (s.instance_id, s.name)
            ORDER BY "offset" LIMIT 1)
        WHERE (instance_id, name) = (s.instance_id, s.name);
        DELETE FROM df._streams
        WHERE (instance_id, name) = (s.instance_id, s.name) AND oldest_at IS NULL AND starts_with(name, df._answer_stream(''));
        v_left := v_left - v_count;
        EXIT WHEN v_left = 0;
    END LOOP;
    RETURN p_limit - v_left;
END $$;
