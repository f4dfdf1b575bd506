-- The functions with which users write, change and read limits. engine/limits.sql enforces them.

-- It is the twin of `_rate` in pgdurable_celery/graph/flow.py.
CREATE OR REPLACE FUNCTION df._rate(p_rate text, OUT rate_count integer, OUT rate_period double precision)
LANGUAGE plpgsql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_parts text[] := regexp_match(lower(p_rate), '^\s*(\d{1,9}(?:\.\d+)?)\s*(?:/\s*(\d{1,9}(?:\.\d+)?)?\s*([smhd]))?\s*$');
    v_count double precision := v_parts[1];
BEGIN
    rate_period := coalesce(v_parts[2]::double precision, 1) *
        CASE v_parts[3] WHEN 'm' THEN 60 WHEN 'h' THEN 3600 WHEN 'd' THEN 86400 ELSE 1 END;
    PERFORM df._require(v_count IS NOT NULL AND rate_period > 0 AND rate_period < 1e9,
        format('the rate %L is not valid: write it as ''10/s'', ''100/m'' or ''5/30s''', p_rate));
    rate_count := CASE WHEN v_count > 0 THEN greatest(floor(v_count), 1) ELSE 0 END;
    rate_period := CASE WHEN v_count > 0 THEN rate_period * rate_count / v_count ELSE rate_period END;
END $$;

CREATE OR REPLACE FUNCTION df._check_limit_numbers(p_name text, p_concurrency integer, p_rate text) RETURNS void
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(length(p_name) BETWEEN 1 AND 200, 'a limit needs a name of up to 200 characters');
    SELECT df._require(num_nonnulls(p_concurrency, p_rate) > 0, format('the limit %L needs a concurrency or a rate', p_name));
    SELECT df._require(coalesce(p_concurrency >= 0, true), 'concurrency must be a whole number from 0 up');
$$;

-- Limits that are put on one node in turn are taken together.
CREATE OR REPLACE FUNCTION df.limit_with(
    fut text, name text, concurrency integer DEFAULT NULL, rate text DEFAULT NULL, per text DEFAULT NULL, cost text DEFAULT NULL
) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(fut IS NOT NULL, 'the graph to limit cannot be NULL');
    SELECT df._check_limit_numbers(name, concurrency, rate);
    SELECT df._require(coalesce(per ~ '^\$?[A-Za-z_]\w*(\.\w+)*$', true),
        'per must name a result or a part of one, such as ''$input.tenant''');
    SELECT df._require(coalesce(cost ~ '^(\d{1,9}|\$?[A-Za-z_]\w*(\.\w+)*)$', true),
        'cost must be a whole number, or name a result or a part of one, such as ''$item.tokens''');
    SELECT df._envelope('LIMIT', CASE WHEN adds THEN node -> 'left_node' ELSE node END, p_query => jsonb_build_object(
        'limits', CASE WHEN adds THEN (node ->> 'query')::jsonb -> 'limits' ELSE '[]' END || jsonb_strip_nulls(jsonb_build_object(
            'name', name, 'concurrency', concurrency, 'rate_count', rate_count, 'rate_period', rate_period,
            'per', CASE WHEN per IS NOT NULL THEN jsonb_build_object('op', 'ref', 'path', ltrim(per, '$')) END,
            'cost', CASE WHEN cost ~ '^\d'
                             THEN jsonb_build_object('op', 'constant', 'value', jsonb_build_object('data', cost::integer))
                         WHEN cost IS NOT NULL THEN jsonb_build_object('op', 'ref', 'path', ltrim(cost, '$')) END))
    )::text, p_name => CASE WHEN adds THEN node ->> 'result_name' END,
    p_options => CASE WHEN adds THEN node -> 'options' END)::text
    FROM df._operand(fut) node, df._rate(rate), LATERAL (SELECT node ->> 'node_type' = 'LIMIT') l(adds);
$$;

CREATE OR REPLACE FUNCTION df.limit(
    fut text, name text, concurrency integer DEFAULT NULL, rate text DEFAULT NULL, per text DEFAULT NULL
) RETURNS text LANGUAGE sql STABLE RETURN df.limit_with(fut, name, concurrency, rate, per);

-- Override a limit's numbers. A number that is NULL stays as it is.
CREATE OR REPLACE FUNCTION df._set_limit(p_namespace text, p_name text, p_concurrency integer, p_rate text, p_key text)
RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._check_limit_numbers(p_name, p_concurrency, p_rate);
    INSERT INTO df._limit_settings AS s
    SELECT df._current_role(), p_namespace, p_name, coalesce('=' || p_key, ''), p_concurrency, r.* FROM df._rate(p_rate) r
    ON CONFLICT (submitted_by, namespace, name, key) DO UPDATE
    SET concurrency = coalesce(excluded.concurrency, s.concurrency), rate_count = coalesce(excluded.rate_count, s.rate_count),
        rate_period = coalesce(excluded.rate_period, s.rate_period)
    RETURNING 'OK';
$$;

CREATE OR REPLACE FUNCTION df.set_limit(
    name text, concurrency integer DEFAULT NULL, rate text DEFAULT NULL, key text DEFAULT NULL)
RETURNS text LANGUAGE sql RETURN df._set_limit(df._namespace(), name, concurrency, rate, key);

-- Remove an override. Returns false if there was none.
CREATE OR REPLACE FUNCTION df._reset_limit(p_namespace text, p_name text, p_key text) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH reset AS (
        DELETE FROM df._limit_settings
        WHERE (submitted_by, namespace, name, key) = (df._current_role(), p_namespace, p_name, coalesce('=' || p_key, ''))
        RETURNING 1
    )
    SELECT EXISTS (TABLE reset);
$$;

CREATE OR REPLACE FUNCTION df.reset_limit(name text, key text DEFAULT NULL) RETURNS boolean LANGUAGE sql
RETURN df._reset_limit(df._namespace(), name, key);

-- Each permit that is held.
CREATE OR REPLACE FUNCTION df._holders() RETURNS TABLE (bucket bigint, due_id uuid, run_id text) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT unnest(holds), id, coalesce(instance_id, abandoned_by) FROM df._due WHERE blocked_on IS NULL AND holds IS NOT NULL;
END;

-- For each bucket, how many rows wait and the first few runs that hold it. The handles prove that the caller may see the buckets.
CREATE OR REPLACE FUNCTION df._bucket_users(p_ids bigint[], p_handles uuid[])
RETURNS TABLE (id bigint, waiting bigint, holders text[])
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off BEGIN ATOMIC
    SELECT b.id, (SELECT count(*) FROM df._due WHERE blocked_on = b.id), coalesce(h.runs[:10], '{}')
    FROM unnest(p_ids, p_handles) shown(id, handle) JOIN df._buckets b USING (id, handle)
    LEFT JOIN (SELECT bucket, array_agg(DISTINCT run_id) AS runs FROM df._holders() GROUP BY 1) h ON h.bucket = b.id;
END;

CREATE OR REPLACE FUNCTION df._limits(p_namespace text)
RETURNS TABLE (name text, key text, concurrency integer, rate text, is_set boolean, in_use integer, waiting bigint,
    holders text[])
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH own AS (SELECT b, b.* FROM df._buckets b WHERE submitted_by = df._current_role() AND namespace = p_namespace),
    settings AS (SELECT * FROM df._limit_settings WHERE submitted_by = df._current_role() AND namespace = p_namespace)
    SELECT name, key, concurrency,
           rate_count || '/' || CASE rate_period WHEN 1 THEN 's' WHEN 60 THEN 'm' WHEN 3600 THEN 'h' ELSE rate_period || 's' END,
           is_set, in_use, waiting, holders
    FROM (
        SELECT o.name, o.key, f.concurrency, f.rate_count, f.rate_period,
               EXISTS (SELECT FROM settings s WHERE s.name = o.name AND s.key IN ('', '=' || o.key)) AS is_set, o.in_use,
               u.waiting, u.holders
        FROM own o JOIN (SELECT u.* FROM (SELECT array_agg(id), array_agg(handle) FROM own) a(ids, handles),
            df._bucket_users(ids, handles) u) u USING (id),
             df._in_force(o.b, 0) f
        UNION ALL
        SELECT name, substr(nullif(key, ''), 2), concurrency, rate_count, rate_period, true, 0, 0, '{}' FROM settings s
        WHERE NOT EXISTS (SELECT FROM own o WHERE o.name = s.name AND s.key IN ('', '=' || o.key))
    ) known ORDER BY name, key NULLS FIRST;
$$;

CREATE OR REPLACE FUNCTION df.limits()
RETURNS TABLE (name text, key text, concurrency integer, rate text, is_set boolean, in_use integer, waiting bigint,
    holders text[])
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT * FROM df._limits(df._namespace());
END;

-- Whether a bucket is in a deadlock: its holders wait only for other full buckets, whose own holders do the same.
CREATE OR REPLACE FUNCTION df._is_deadlocked(p_bucket bigint) RETURNS boolean LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE held AS MATERIALIZED (
        SELECT h.* FROM df._holders() h JOIN df._buckets b ON b.id = h.bucket
        WHERE b.in_use >= nullif((df._in_force(b, 0)).concurrency, 0)
    ), reached(id) AS (
        SELECT due_id FROM held WHERE bucket = p_bucket
        UNION
        SELECT next.id FROM reached JOIN df._due d USING (id), LATERAL (
            SELECT due_id FROM held WHERE bucket = d.blocked_on
            UNION ALL SELECT id FROM df._due WHERE instance_id = d.child_id
            UNION ALL SELECT id FROM df._due
            WHERE d.state = 'holding' AND instance_id = d.instance_id
              AND anchor BETWEEN d.node AND (d.limits ->> 'last')::integer AND item BETWEEN d.item AND d.item || 2147483647
        ) next(id)
    )
    SELECT coalesce(bool_or(blocked_on IS NOT NULL) AND bool_and(
        state IN ('awaiting child', 'holding') OR (blocked_on IN (SELECT bucket FROM held)) IS TRUE), false)
    FROM reached JOIN df._due USING (id);
$$;

-- A bucket as df.node_waits shows it.
CREATE OR REPLACE FUNCTION df._describe_bucket(p_bucket bigint) RETURNS text LANGUAGE sql STABLE
SET search_path = pg_catalog, pg_temp AS $$
    SELECT concat(b.name, ' (' || b.key || ')', CASE
        WHEN 0 IN (f.concurrency, f.rate_count) THEN ', which is zero'
        WHEN f.concurrency - b.in_use < greatest(b.unmet_cost, 1) THEN ', held by ' || (
            SELECT string_agg(run_id, ', ')
            FROM (SELECT DISTINCT run_id FROM df._holders() WHERE bucket = b.id ORDER BY 1 LIMIT 5) few)
        WHEN b.paused_until > df._epoch(now()) THEN ', held back by a Retry-After'
        WHEN f.rate_count IS NOT NULL THEN ', by its rate' END,
        CASE WHEN b.in_use >= f.concurrency AND df._is_deadlocked(b.id) THEN ', in a deadlock' END)
    FROM df._buckets b, df._in_force(b, 0) f WHERE b.id = p_bucket;
$$;
