-- Writing to a run's streams. Whoever writes to several does so in the order of their names, to avoid deadlocks.

-- Append an array of values, and return their attempt. Without p_attempt, that is the offset of the first.
CREATE OR REPLACE FUNCTION df._append(
    p_id text, p_name text, p_values json, p_node integer, p_item integer[], p_attempt bigint, p_superseded text
) RETURNS bigint LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_count integer := json_array_length(p_values);
    v_before bigint;
    -- Others lock a stream while they hold a bucket, so this must no longer wait for one: see df._lock_buckets.
    v_done text := set_config('df.has_bucket', 'true', true);
BEGIN
    INSERT INTO df._streams AS s (instance_id, name, namespace, last)
    SELECT id, p_name, namespace, v_count FROM df._runs WHERE id = p_id
    ON CONFLICT (instance_id, name) DO UPDATE
    SET last = s.last + v_count, written_by = pg_current_xact_id(), oldest_at = coalesce(s.oldest_at, now())
    RETURNING last - v_count INTO v_before;
    p_attempt := coalesce(p_attempt, v_before + 1);
    INSERT INTO df._stream_events (instance_id, name, "offset", attempt, node, item, superseded, value)
    SELECT p_id, p_name, v_before + n, p_attempt, p_node, p_item, p_superseded, value
    FROM json_array_elements(p_values) WITH ORDINALITY v(value, n) WHERE v_before IS NOT NULL;
    RETURN p_attempt;
END $$;

-- Write a batch of what a task has emitted: an array of values for each stream. Returns false if its claim is gone or unwanted.
-- Batches are numbered, so that one whose answer was lost can be sent again.
CREATE OR REPLACE FUNCTION df._emit(p_id uuid, p_token uuid, p_batch integer, p_streams json) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_due df._due;
    v_firsts jsonb;
    s record;
BEGIN
    SELECT * INTO v_due FROM df._due d
    WHERE id = p_id AND token = p_token AND (SELECT df._is_wanted(d, r) FROM df._runs r WHERE r.id = d.instance_id) FOR UPDATE;
    IF NOT FOUND OR (v_due.emitted ->> 'batch')::integer >= p_batch THEN
        RETURN FOUND;
    END IF;
    v_firsts := coalesce(v_due.emitted -> 'firsts', '{}');
    FOR s IN SELECT * FROM json_each(p_streams) ORDER BY key LOOP
        v_firsts := v_firsts || jsonb_build_object(
            s.key, df._append(v_due.instance_id, s.key, s.value, v_due.node, v_due.item, (v_firsts ->> s.key)::bigint, NULL));
    END LOOP;
    UPDATE df._due SET emitted = jsonb_build_object('batch', p_batch, 'firsts', v_firsts) WHERE id = p_id;
    RETURN true;
END $$;

-- Tell the readers of each stream that an attempt has emitted to that it has been given up.
CREATE OR REPLACE FUNCTION df._supersede(p_due df._due, p_why text) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._append(p_due.instance_id, key, '[{"data": null}]', p_due.node, p_due.item, value::bigint, p_why)
    FROM (SELECT * FROM jsonb_each_text(p_due.emitted -> 'firsts') ORDER BY key) firsts;
$$;

-- A claim that has emitted ends with this kind of verdict.
CREATE OR REPLACE FUNCTION df._end_emitting(p_due df._due, p_verdict text) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due SET emitted = NULL WHERE id = p_due.id;
    SELECT df._supersede(p_due,
        CASE WHEN NOT df._is_wanted(p_due, r) THEN 'stopped' WHEN p_verdict = 'fail' THEN 'failed' ELSE 'retried' END)
    FROM df._runs r WHERE id = p_due.instance_id AND p_verdict <> 'succeed';
$$;

-- Write what an advance has emitted. An ask keeps its first answer, and is told of a failure only before that.
CREATE OR REPLACE FUNCTION df._post(p_id text, p_events json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    e record;
BEGIN
    FOR e IN
        SELECT * FROM ROWS FROM (json_to_recordset(p_events) AS (
            stream text, value json, node integer, item integer[], is_failure boolean))
            WITH ORDINALITY given(stream, value, node, item, is_failure, n) ORDER BY stream, n
    LOOP
        CONTINUE WHEN starts_with(e.stream, df._answer_stream('')) AND EXISTS (
            SELECT FROM df._stream_events WHERE (instance_id, name) = (p_id, e.stream) AND (superseded IS NULL OR e.is_failure));
        PERFORM df._append(
            p_id, e.stream, json_build_array(e.value), e.node, e.item, NULL, CASE WHEN e.is_failure THEN 'failed' END);
    END LOOP;
END $$;
