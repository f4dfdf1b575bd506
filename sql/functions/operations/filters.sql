-- The filter of runs, and the functions that list, count and act by it. Everything here runs as the caller.

CREATE OR REPLACE FUNCTION df.filter(
    status text DEFAULT NULL, workflow text DEFAULT NULL, label text DEFAULT NULL, tags jsonb DEFAULT NULL,
    search text DEFAULT NULL,
    error_type text DEFAULT NULL, since timestamptz DEFAULT NULL, until timestamptz DEFAULT NULL,
    ended_since timestamptz DEFAULT NULL,
    ended_until timestamptz DEFAULT NULL, top_level boolean DEFAULT NULL, parent text DEFAULT NULL, paused boolean DEFAULT NULL,
    undo_failed boolean DEFAULT NULL, error_step text DEFAULT NULL, schedule text DEFAULT NULL, ids text[] DEFAULT NULL
) RETURNS jsonb LANGUAGE sql STABLE
RETURN (SELECT coalesce(jsonb_object_agg(key, value), '{}') FROM jsonb_each((SELECT to_jsonb(f) FROM (
    SELECT status, workflow, label, tags, search, error_type, since, until, ended_since, ended_until, top_level, parent, paused,
           undo_failed, error_step, schedule, ids) f))
    WHERE value <> 'null');

-- A filter's conditions, without those that every run meets.
CREATE OR REPLACE FUNCTION df._conditions(p_filter jsonb) RETURNS TABLE (name text, given jsonb) LANGUAGE sql IMMUTABLE
BEGIN ATOMIC
    SELECT key, value FROM jsonb_each(p_filter)
    WHERE value <> 'null' AND (key, value) NOT IN (('tags', '{}'), ('search', '""'), ('top_level', 'false'));
END;

-- The step at which a run failed: its name, or its task's, or else its number.
CREATE OR REPLACE FUNCTION df._error_step(p_error json) RETURNS text LANGUAGE sql IMMUTABLE
RETURN coalesce(p_error ->> 'step', '#' || coalesce(('x' || (p_error ->> 'node'))::bit(32)::integer, 0));

-- A query's text from FROM to WHERE, and the table whose index has the matches in the order of their starts.
CREATE OR REPLACE FUNCTION df._matching(p_filter jsonb, p_namespace text, OUT sql text, OUT leader text, OUT id text)
LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c record;
    v_text text;
    v_statuses text[];
    v_tags uuid[];
    v_where text := format('r.namespace = %L', p_namespace);
BEGIN
    leader := CASE WHEN p_filter -> 'ids' <> 'null' THEN 'r' WHEN p_filter -> 'tags' NOT IN ('{}', 'null') THEN 't1'
               WHEN p_filter ?| '{workflow,error_type,error_step,search,parent,schedule}'
                   OR 'true' IN (p_filter -> 'paused', p_filter -> 'undo_failed') THEN 'r' ELSE 'i' END;
    FOR c IN SELECT * FROM df._conditions(p_filter) LOOP
        v_text := c.given #>> '{}';
        IF c.name = 'status' THEN
            v_statuses := string_to_array(translate(lower(v_text), '[]" ', ''), ',');
            IF NOT v_statuses <@ '{pending,running,completed,failed,cancelled}' THEN
                RAISE data_exception USING MESSAGE = format(
                    'there is no status %s; it is one of pending, running, completed, failed, cancelled', c.given);
            END IF;
        ELSIF c.name = 'tags' THEN
            PERFORM df._check_tags(c.given);
            v_tags := ARRAY(SELECT df._tag(key, value) FROM jsonb_each_text(c.given));
            CONTINUE;
        ELSIF c.name = 'ids' THEN
            v_text := ARRAY(SELECT jsonb_array_elements_text(c.given));
        ELSIF c.name = 'schedule' THEN  -- A client gives its caller with the key.
            v_text := df._schedule_key(p_namespace, coalesce(c.given ->> 'key', v_text), df._tenant((c.given -> 'caller')::json));
        END IF;
        v_where := v_where || ' AND ' || format(CASE c.name
            WHEN 'status' THEN CASE WHEN cardinality(v_statuses) = 1 THEN 'i.status = %3$L' ELSE 'i.status = ANY (%2$L)' END
            WHEN 'workflow' THEN 'r.workflow = %L'
            WHEN 'label' THEN 'i.label = %L'
            WHEN 'parent' THEN 'r.parent_id = %L'
            WHEN 'ids' THEN 'r.id = ANY (%L)'
            WHEN 'schedule' THEN 'r.schedule = %L'
            WHEN 'error_step' THEN 'r.error IS NOT NULL AND df._error_step(r.error) = %L'
            WHEN 'error_type' THEN 'r.error IS NOT NULL AND r.error ->> ''type'' = %L'
            WHEN 'since' THEN leader || '.created_at >= %L'
            WHEN 'until' THEN leader || '.created_at < %L'
            WHEN 'ended_since' THEN 'r.is_spared IN (false, true) AND r.ended_at >= %L'  -- for the index
            WHEN 'ended_until' THEN 'r.is_spared IN (false, true) AND r.ended_at < %L AND ' || leader || '.created_at < %1$L'
            WHEN 'top_level' THEN 'r.parent_id IS NULL AND %L'
            WHEN 'paused' THEN 'r.is_paused = %L'
            WHEN 'undo_failed' THEN 'r.undo_failed = %L'
            -- The id of a node's task begins with its run's, unless its caller has chosen it.
            WHEN 'search' THEN '(r.id IN (%4$L, %5$L) OR strpos(df._folded(r.key), df._folded(%1$L)) > 0'
                ' OR strpos(df._folded(r.label), df._folded(%1$L)) > 0)'
            ELSE df._require(false, format('runs cannot be filtered by %L; df.filter() has the conditions', c.name))::text
        END, v_text, v_statuses, v_statuses[1], substring(lower(v_text) FROM '^([0-9a-f]{8})(?:-[0-9a-f-]{27})?$'),
            CASE WHEN c.name = 'search' THEN df._find_task(v_text, p_namespace) END);
    END LOOP;
    id := CASE WHEN leader = 't1' THEN 'instance_id' ELSE 'id' END;
    sql := 'FROM df.instances i JOIN df._runs r ON r.id = i.id'
        || coalesce((SELECT string_agg(format(' JOIN df._tags t%s ON t%1$s.instance_id = r.id AND t%1$s.tag = %L%s', n, tag,
                                              CASE WHEN n > 1 THEN format(' AND t%s.created_at = t1.created_at', n) END), '')
                     FROM unnest(v_tags) WITH ORDINALITY t(tag, n)), '')
        || ' WHERE ' || v_where;
END $$;

-- A page of matches, newest first. A cursor holds a run's start time and id, so it still works once that run is deleted.
CREATE OR REPLACE FUNCTION df._find(p_filter jsonb, p_namespace text, p_limit integer, p_after text)
RETURNS TABLE (id text, handle uuid, created_at timestamptz) LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
SET jit = off AS $$
DECLARE
    m record := df._matching(p_filter, p_namespace);
BEGIN
    RETURN QUERY EXECUTE format(
        'SELECT r.id, r.handle, r.created_at %s '
        'AND ($1 IS NULL OR %2$s.created_at <= $1 AND (%2$s.created_at < $1 OR %2$s.%3$s %4$s $2)) '
        'ORDER BY %2$s.created_at DESC, %2$s.%3$s %5$s LIMIT $3',
        m.sql, m.leader, m.id, CASE WHEN m.leader = 't1' THEN '<' ELSE '>' END, CASE WHEN m.leader = 't1' THEN 'DESC' END)
    USING left(p_after, -9)::timestamptz, right(p_after, 8), p_limit;
END $$;

CREATE OR REPLACE FUNCTION df._count(p_filter jsonb, p_namespace text, p_most bigint) RETURNS bigint LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_count bigint;
BEGIN
    EXECUTE format('SELECT count(*) FROM (SELECT %s LIMIT $1) few', (df._matching(p_filter, p_namespace)).sql) INTO v_count
        USING p_most;
    RETURN v_count;
END $$;

-- A run as the clients list it.
CREATE OR REPLACE FUNCTION df._state(p_id text) RETURNS json LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
SET enable_seqscan = off AS $$
BEGIN
    RETURN (SELECT to_json(s) FROM (
        SELECT i.id, status, workflow, key, i.label, parent_id, i.created_at, ended_at, undo_failed IS TRUE AS undo_failed,
               is_paused IS TRUE AS paused, coalesce(tags, '{}') AS tags, df._public_error(error) - 'traceback' AS error,
               forked_from,
               ARRAY(SELECT id FROM df._runs WHERE forked_from = p_id ORDER BY created_at) AS forks,
               upgrade IS NOT NULL AS is_upgrading, upgrade_refusal, nullif(tenant, '') AS tenant,
               tenant IS NOT NULL AS keeps_to_tenant, schedule
        FROM df.instances i LEFT JOIN df._runs r ON r.id = i.id WHERE i.id = p_id) s);
END $$;

-- The nearest ancestor that matches, and from which a cancel is still to come down to a run.
CREATE OR REPLACE FUNCTION df._match_above(p_id text, p_matching text, p_with_detached boolean) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_matches boolean := false;
BEGIN
    WHILE NOT v_matches LOOP
        SELECT p.id INTO p_id FROM df._runs r JOIN df._runs p ON p.id = r.parent_id
        WHERE r.id = p_id AND (p_with_detached OR NOT r.is_detached) AND p.ended_at IS NULL AND p.cancel_reason IS NULL;
        EXIT WHEN NOT FOUND;
        EXECUTE format('SELECT EXISTS (SELECT %s AND r.id = $1)', p_matching) INTO v_matches USING p_id;
    END LOOP;
    RETURN p_id;
END $$;

-- Cancel the matches above a run, from the top down, and return them. A parent whose child went first would fail.
CREATE OR REPLACE FUNCTION df._cancel_above(p_id text, p_matching text, p_reason text, p_undo boolean) RETURNS text[]
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_above text[] := '{}';
    v_cancelled text[] := '{}';
BEGIN
    LOOP
        p_id := df._match_above(p_id, p_matching, false);
        EXIT WHEN p_id IS NULL;
        v_above := p_id || v_above;
    END LOOP;
    FOREACH p_id IN ARRAY v_above LOOP
        CONTINUE WHEN NOT EXISTS (SELECT FROM df._runs WHERE id = p_id AND cancel_reason IS NULL);
        v_cancelled := v_cancelled || CASE WHEN df._cancel(p_id, p_reason, p_undo) THEN ARRAY[p_id] END;
    END LOOP;
    RETURN v_cancelled;
END $$;

-- Act on one page of the matches. Returns the ids of those that the action applied to, and the cursor of the next page.
-- p_how has dry_run, and the action's own arguments.
CREATE OR REPLACE FUNCTION df._act(p_action text, p_filter jsonb, p_how json, p_namespace text, p_limit integer, p_after text)
RETURNS json
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    h record;
    f record;
    v_ids text[] := '{}';
    v_seen integer := 0;
    v_cursor text;
    v_is_done boolean;
    v_matching text := (df._matching(p_filter, p_namespace)).sql;
BEGIN
    SELECT * INTO h FROM json_to_record(p_how) how(
        dry_run boolean, name text, value json, match text, key text, keep boolean, reason text, undo boolean, cancel boolean);
    IF NOT EXISTS (SELECT FROM df._conditions(p_filter)) THEN
        RAISE data_exception
            USING MESSAGE = format('the filter is empty, so this would %s every run; give at least one condition', p_action);
    END IF;
    FOR f IN
        SELECT m.*, i.status IN ('pending', 'running') AS is_live, r.is_paused, r.cancel_reason IS NOT NULL AS was_cancelled,
               -- A failed child is left to its parent, whose resume takes it along.
               i.status = 'failed' AND r.progress ->> 'undo_begun' IS NULL
                   AND (r.parent_id IS NULL OR r.is_detached) AS can_resume
        FROM df._find(p_filter, p_namespace, p_limit, p_after) WITH ORDINALITY m(id, handle, created_at, n),
             LATERAL (SELECT status FROM df.instances WHERE id = m.id) i,
                 LATERAL (SELECT * FROM df._runs WHERE id = m.id) r ORDER BY n
    LOOP
        v_seen := v_seen + 1;
        v_cursor := (to_json(f.created_at) #>> '{}') || ' ' || f.id;
        v_is_done := CASE p_action WHEN 'resume' THEN f.is_paused OR f.can_resume WHEN 'pause' THEN f.is_live AND NOT f.is_paused
                                   WHEN 'delete' THEN NOT f.is_live OR h.cancel WHEN 'upgrade' THEN f.is_live OR f.can_resume
                                   ELSE f.is_live END;
        IF f.is_live AND p_action = 'cancel' AND NOT h.dry_run THEN
            v_ids := v_ids || df._cancel_above(f.id, v_matching, h.reason, h.undo);
        ELSIF f.is_live AND (p_action = 'cancel' OR h.cancel) THEN
            v_is_done := df._match_above(f.id, v_matching, p_action = 'delete') IS NULL;
        END IF;
        IF v_is_done AND NOT h.dry_run THEN
            CASE p_action
                WHEN 'signal' THEN v_is_done := df._send(f.id, f.handle, df._address(h.name, h.match), h.value, h.key, h.keep);
                WHEN 'pause' THEN v_is_done := df._pause(f.id, f.handle, true);
                WHEN 'cancel' THEN
                    SELECT df._cancel(id, h.reason, h.undo) AND (f.was_cancelled OR cancel_reason IS NULL) INTO v_is_done
                    FROM df._runs WHERE id = f.id;
                WHEN 'delete' THEN v_is_done := df._delete(f.id, f.handle, h.cancel, false) OR h.cancel;
                WHEN 'upgrade' THEN v_is_done := df.upgrade(f.id);
                WHEN 'resume' THEN
                    PERFORM FROM df.instances WHERE id = f.id AND (f.is_paused OR status = 'failed') FOR UPDATE;
                    v_is_done := FOUND;
                    PERFORM CASE WHEN f.is_paused THEN df._pause(f.id, f.handle, false)::text
                                 ELSE df._resume(f.id, f.handle, NULL)::text END WHERE v_is_done;
            END CASE;
        END IF;
        v_ids := CASE WHEN v_is_done THEN v_ids || f.id ELSE v_ids END;
    END LOOP;
    RETURN json_build_object('ids', v_ids, 'seen', v_seen, 'cursor', CASE WHEN v_seen = p_limit THEN v_cursor END);
END $$;

CREATE OR REPLACE FUNCTION df._act_on_all(p_action text, p_filter jsonb, p_dry_run boolean, p_how jsonb DEFAULT '{}')
RETURNS SETOF text
LANGUAGE sql BEGIN ATOMIC
    SELECT json_array_elements_text(df._act(
        p_action, p_filter, (p_how || jsonb_build_object('dry_run', p_dry_run))::json, df._namespace(), NULL, NULL) -> 'ids');
END;

-- For the next page, pass the created_at and id of this one's last row.
CREATE OR REPLACE FUNCTION df.list(
    filter jsonb DEFAULT '{}', limit_count integer DEFAULT 100, after_time timestamptz DEFAULT NULL, after_id text DEFAULT NULL
) RETURNS SETOF df.runs LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT r.*
    FROM df._find(filter, df._namespace(), limit_count, (to_json(after_time) #>> '{}') || ' ' || after_id) WITH ORDINALITY f,
        LATERAL (SELECT * FROM df.runs WHERE id = f.id OFFSET 0) r ORDER BY ordinality;
$$;

CREATE OR REPLACE FUNCTION df.count(filter jsonb DEFAULT '{}') RETURNS bigint LANGUAGE sql STABLE
RETURN df._count(filter, df._namespace(), NULL);

CREATE OR REPLACE FUNCTION df.signal_all(
    filter jsonb, name text, data jsonb DEFAULT NULL, match text DEFAULT NULL, key text DEFAULT NULL, keep boolean DEFAULT true,
    dry_run boolean DEFAULT false
) RETURNS SETOF text LANGUAGE sql
RETURN df._act_on_all('signal', filter, dry_run,
    jsonb_build_object('name', name, 'value', jsonb_build_object('data', data), 'match', match, 'key', key, 'keep', keep));

CREATE OR REPLACE FUNCTION df.cancel_all(
    filter jsonb, reason text DEFAULT 'Cancelled by user', undo boolean DEFAULT true, dry_run boolean DEFAULT false)
RETURNS SETOF text LANGUAGE sql
RETURN df._act_on_all('cancel', filter, dry_run, jsonb_build_object('reason', reason, 'undo', undo));

CREATE OR REPLACE FUNCTION df.delete_all(filter jsonb, cancel boolean DEFAULT false, dry_run boolean DEFAULT false)
RETURNS SETOF text LANGUAGE sql RETURN df._act_on_all('delete', filter, dry_run, jsonb_build_object('cancel', cancel));

CREATE OR REPLACE FUNCTION df.pause_all(filter jsonb, dry_run boolean DEFAULT false) RETURNS SETOF text LANGUAGE sql
RETURN df._act_on_all('pause', filter, dry_run);

CREATE OR REPLACE FUNCTION df.resume_all(filter jsonb, dry_run boolean DEFAULT false) RETURNS SETOF text LANGUAGE sql
RETURN df._act_on_all('resume', filter, dry_run);

CREATE OR REPLACE FUNCTION df.upgrade_all(filter jsonb, dry_run boolean DEFAULT false) RETURNS SETOF text LANGUAGE sql
RETURN df._act_on_all('upgrade', filter, dry_run);
