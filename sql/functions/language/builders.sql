-- The graph language. Builders touch no table: each returns an envelope as text. A node's settings
-- are a JSON object in its query, written with to_json() of a row, which is compact and keeps nulls.

CREATE OR REPLACE FUNCTION df.sql(query text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('SQL', p_query => query)::text;

CREATE OR REPLACE FUNCTION df.seq(a text, b text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('THEN', df._operand(a), df._operand(b))::text;

CREATE OR REPLACE FUNCTION df.as(fut text, name text) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(name <> '', 'result name cannot be empty');
    SELECT df._require(name ~ '^[A-Za-z_][A-Za-z0-9_]*$', format(
        'result name ''%s'' is not a valid identifier: use letters, digits and underscores, and no digit first', name));
    SELECT df._amend(fut, name, '{}');
$$;

CREATE OR REPLACE FUNCTION df.join(a text, b text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('JOIN', df._operand(a), df._operand(b))::text;

CREATE OR REPLACE FUNCTION df.join3(a text, b text, c text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('JOIN', df._operand(a), df._operand(b), p_extras => json_build_array(df._operand(c)))::text;

CREATE OR REPLACE FUNCTION df.join_all(branches text[], fail_fast boolean DEFAULT false) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(cardinality(branches) > 0 AND array_position(branches, NULL) IS NULL,
        'join_all needs at least one branch, and none may be NULL');
    SELECT df._envelope(
        'JOIN', (json_agg(node) FILTER (WHERE n = 1)) -> 0, (json_agg(node) FILTER (WHERE n = 2)) -> 0,
        p_extras => json_agg(node ORDER BY n) FILTER (WHERE n > 2),
        p_query => CASE WHEN fail_fast THEN '{"fail_fast":true}' WHEN count(*) = 1 THEN '{}' END
    )::text
    FROM unnest(branches) WITH ORDINALITY b(branch, n), df._operand(branch) node;
$$;

CREATE OR REPLACE FUNCTION df.race(a text, b text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('RACE', df._operand(a), df._operand(b))::text;

CREATE OR REPLACE FUNCTION df.if(condition text, then_branch text, else_branch text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('IF', df._operand(then_branch), df._operand(else_branch), df._operand(condition))::text;

CREATE OR REPLACE FUNCTION df.if_rows(result_name text, then_branch text, else_branch text) RETURNS text
LANGUAGE sql STABLE STRICT
RETURN df._envelope('IF', df._operand(then_branch), df._operand(else_branch), p_query => (
    SELECT to_json(config)::text FROM (SELECT 'result_has_rows'::text AS condition_type, result_name) config
))::text;

CREATE OR REPLACE FUNCTION df.loop(body text, condition text DEFAULT NULL) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(body IS NOT NULL, 'the loop''s body cannot be NULL');
    SELECT df._envelope('LOOP', df._operand(body), p_condition => df._operand(condition))::text;
$$;

CREATE OR REPLACE FUNCTION df.loop_with(
    body text, condition text DEFAULT NULL, min_interval double precision DEFAULT 1, max_failures integer DEFAULT 10
) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(body IS NOT NULL, 'the loop''s body cannot be NULL');
    SELECT df._require(min_interval >= 0, 'min_interval must be non-negative');
    SELECT df._require(max_failures > 0, 'max_failures must be positive');
    SELECT df._envelope('LOOP', df._operand(body), p_condition => df._operand(condition), p_query => to_json(config)::text)::text
    FROM (SELECT min_interval, max_failures) config;
$$;

CREATE OR REPLACE FUNCTION df.break(value text DEFAULT NULL) RETURNS text LANGUAGE sql STABLE
RETURN df._envelope('BREAK', p_query => format('{"break_value":%s}', coalesce(to_json(value), 'null')))::text;

CREATE OR REPLACE FUNCTION df.fail(reason text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('FAIL', p_query => format('{"reason":%s}', to_json(reason)))::text;

-- The data may hold references, such as '"$rows.count"'.
CREATE OR REPLACE FUNCTION df.emit(data jsonb, name text DEFAULT 'default') RETURNS text LANGUAGE sql STABLE
RETURN df._envelope('EMIT', p_query => jsonb_build_object(
    'value', jsonb_build_object('value', data, 'is_text', true), 'stream', jsonb_build_object('value', name, 'is_text', true)
)::text)::text;

-- `event` is the name of a df.wait_for_signal.
CREATE OR REPLACE FUNCTION df.reply(event text, data jsonb DEFAULT NULL) RETURNS text LANGUAGE sql STABLE
RETURN df._envelope('REPLY', p_query => jsonb_build_object(
    'value', jsonb_build_object('value', data, 'is_text', true),
    'event', jsonb_build_object('refs', jsonb_build_array(jsonb_build_array(
        '[]'::jsonb, jsonb_build_object('op', 'ref', 'path', ltrim(event, '$')))))
)::text)::text;

CREATE OR REPLACE FUNCTION df.sleep(seconds bigint) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(seconds >= 0, 'Sleep duration must be non-negative');
    SELECT df._require(seconds <= 31536000000, 'Sleep duration is over the limit of 1000 years');
    SELECT df._envelope('SLEEP', p_query => seconds::text)::text;
$$;

-- One end of a range: a number, or one of the field's names, which count from p_low.
CREATE OR REPLACE FUNCTION df._cron_number(p_end text, p_words text, p_low integer) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN coalesce(substring(p_end FROM '\d+')::integer, array_position(string_to_array(p_words, '|'), p_end) - 1 + p_low);

-- What is wrong with a cron expression, or NULL. It is the twin of pgdurable_celery/graph/cron.py.
CREATE OR REPLACE FUNCTION df._cron_problem(p_cron text) RETURNS text
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH written AS (
        SELECT CASE WHEN cardinality(parts) = 5 THEN '0'::text || parts ELSE parts END AS parts
        FROM regexp_split_to_array(translate(upper(regexp_replace(p_cron, '^\s+|\s+$', '', 'g')), '?$', '*L'), '\s+') parts
    ), fields AS (
        SELECT f.* FROM written, unnest(
            parts, '{second,minute,hour,day,month,weekday}'::text[], '{0,0,0,1,1,0}'::integer[], '{59,59,23,31,12,7}'::integer[],
            ARRAY['', '', '', 'LW?', 'JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC', 'SUN|MON|TUE|WED|THU|FRI|SAT']
        ) f(field, name, low, high, words)
    ), terms AS (
        SELECT fields.*, ends, first, last, substring(term FROM '/(\d{1,9})')::integer AS step
        FROM fields,
             unnest(string_to_array(CASE WHEN name = 'weekday' THEN regexp_replace(field, '^\+', '') ELSE field END, ',')) term,
             regexp_match(term, format('^(?:\*|(\d{1,2}|%1$s)(?:-(\d{1,2}|%1$s))?)(?:/0*[1-9]\d*%2$s)?$',
                 coalesce(nullif(words, ''), '\d'), CASE WHEN name = 'weekday' THEN '|L|#[1-5]' END)) ends,
             df._cron_number(ends[1], words, low) first, df._cron_number(ends[2], words, low) last
    )
    SELECT CASE WHEN p_cron ~* '^\s*@(yearly|annually|monthly|weekly|daily|midnight|hourly|every\s+[1-9][0-9]{0,8}\s*[smhd])\s*$'
        THEN NULL
        WHEN (SELECT bool_or(field IS NULL OR name IS NULL) FROM fields)
        THEN 'it needs five fields (minute, hour, day, month and weekday), or six with seconds first'
        ELSE coalesce((
            SELECT format('%L is not a valid %s', field, name) FROM terms
            WHERE ends IS NULL OR first NOT BETWEEN low AND high OR last NOT BETWEEN first AND high LIMIT 1
        ), (
            SELECT 'none of its months has such a day' FROM written WHERE parts[6] ~ '^[*+]'
              AND (SELECT min(coalesce(first, 1)) FROM terms WHERE name = 'day') > (
                  SELECT max(('{31,29,31,30,31,30,31,31,30,31,30,31}'::integer[])[month]) FROM terms,
                      generate_series(coalesce(first, 1), coalesce(last, CASE WHEN step IS NULL THEN first END, 12),
                          coalesce(step, 1)) month
                  WHERE name = 'month')
        ))
    END;
$$;

CREATE OR REPLACE FUNCTION df.wait_for_schedule_in(cron_expr text, tz text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(cron_expr IS NOT NULL AND problem IS NULL,
        format('Invalid cron expression ''%s'': %s', cron_expr, problem))
    FROM df._cron_problem(cron_expr) problem;
    SELECT now() AT TIME ZONE tz;
    SELECT df._envelope('WAIT_SCHEDULE', p_query => json_strip_nulls(to_json(config))::text)::text
    FROM (SELECT cron_expr, tz) config;
$$;

CREATE OR REPLACE FUNCTION df.wait_for_schedule(cron_expr text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df.wait_for_schedule_in(cron_expr, NULL);

CREATE OR REPLACE FUNCTION df.wait_for_signal(name text, timeout_seconds integer DEFAULT NULL) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(name <> '', 'Signal name cannot be empty');
    SELECT df._require(length(name) <= 250, 'Signal name is over the limit of 250 characters');
    SELECT df._require(coalesce(timeout_seconds > 0, true), 'Timeout must be positive');
    SELECT df._envelope('SIGNAL', p_query => to_json(config)::text)::text
    FROM (SELECT name AS signal_name, timeout_seconds) config;
$$;

-- Only a signal that is sent with the same match will do. That may be a reference, such as '$item.id'.
CREATE OR REPLACE FUNCTION df.wait_for_signal_with(name text, timeout_seconds integer DEFAULT NULL, match text DEFAULT NULL)
RETURNS text LANGUAGE sql STABLE
RETURN df._envelope('SIGNAL', p_query => (
    (df.wait_for_signal(name, timeout_seconds)::json ->> 'query')::jsonb || jsonb_build_object(
    'match', CASE WHEN match IS NOT NULL THEN jsonb_build_object('value', match, 'is_text', true) END))::text)::text;

CREATE OR REPLACE FUNCTION df.after(fut text, VARIADIC names text[]) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._amend(fut, NULL,
    jsonb_build_object('after', coalesce(df._operand(fut)::jsonb #> '{options,after}', '[]') || to_jsonb(names)));

CREATE OR REPLACE FUNCTION df.atomic(fut text) RETURNS text LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(df._operand(fut) ->> 'node_type' = 'TASK', 'df.atomic() is for one task; a SQL node is atomic already');
    SELECT df._envelope('TASK', p_query => ((n ->> 'query')::jsonb || '{"is_atomic": true}')::text, p_name => n ->> 'result_name',
                        p_options => n -> 'options')::text FROM df._operand(fut) n;
$$;

CREATE OR REPLACE FUNCTION df._check_request(p_url text, p_method text, p_methods text[], p_headers jsonb, p_timeout integer)
RETURNS void LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(p_url IS NOT NULL, 'url cannot be NULL');
    SELECT df._require(upper(p_method) = ANY (p_methods),
        format('Invalid HTTP method: %s. Use one of %s', p_method, array_to_string(p_methods, ', ')));
    SELECT df._require(p_timeout > 0, 'Timeout must be positive');
    SELECT df._require(coalesce(jsonb_typeof(p_headers) IN ('object', 'null'), true), 'headers must be a JSON object');
    SELECT df._require(p_url ~* '^\s*(https?://|\$)|\{', 'Blocked: unsupported URL scheme; use http:// or https://');
$$;

CREATE OR REPLACE FUNCTION df.http(
    url text, method text DEFAULT 'POST', body text DEFAULT NULL, headers jsonb DEFAULT NULL, timeout_seconds integer DEFAULT 30
) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._check_request(url, method, '{GET,POST,PUT,DELETE,PATCH,HEAD,OPTIONS}', headers, timeout_seconds);
    SELECT df._envelope('HTTP', p_query => to_json(config)::text)::text
    FROM (SELECT url, upper(method) AS method, body, headers, timeout_seconds) config;
$$;

CREATE OR REPLACE FUNCTION df.http_multipart(
    url text, method text DEFAULT 'POST', parts jsonb DEFAULT NULL, headers jsonb DEFAULT NULL, timeout_seconds integer DEFAULT 30
) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._check_request(url, method, '{POST,PUT,PATCH}', headers, timeout_seconds);
    SELECT df._require(parts IS NOT NULL, 'parts is required');
    SELECT df._require(jsonb_typeof(parts) = 'array', 'parts must be a JSON array');
    SELECT df._require(parts <> '[]', 'parts must contain at least one part');
    SELECT df._envelope('HTTP_MULTIPART', p_query => to_json(config)::text)::text
    FROM (SELECT url, upper(method) AS method, parts, headers, timeout_seconds) config;
$$;

CREATE OR REPLACE FUNCTION df.task(name text, args jsonb DEFAULT '[]', kwargs jsonb DEFAULT '{}', options jsonb DEFAULT '{}')
RETURNS text LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(name <> '', 'the task''s name cannot be empty');
    SELECT df._require(name !~ '^(celery|pgdurable)\.', format('%s is one of Celery''s or the engine''s own tasks', name));
    SELECT df._require(jsonb_typeof(args) = 'array', 'args must be a JSON array');
    SELECT df._require(jsonb_typeof(kwargs) = 'object' AND jsonb_typeof(options) = 'object',
        'kwargs and options must be JSON objects');
    SELECT df._require(NOT options ?| '{link,link_error,chain,chord}', 'a task node cannot carry links; use ~> and df.catch()');
    SELECT df._envelope('TASK', p_query => to_json(config)::text,
                        p_options => (
        SELECT json_strip_nulls(json_build_object(
            'celery', jsonb_object_agg(key, value) FILTER (WHERE NOT is_ref),
            'celery_refs', jsonb_object_agg(key, jsonb_build_object('value', value, 'is_text', true)) FILTER (WHERE is_ref)))
        FROM jsonb_each(options), LATERAL (SELECT value::text ~ '^"\$[A-Za-z_]\w*(\.\w+)*\??"$') r(is_ref) HAVING count(*) > 0
    ))::text
    FROM (SELECT name AS task, jsonb_build_object('value', jsonb_build_array(args, kwargs), 'is_text', true) AS arguments) config;
$$;

CREATE OR REPLACE FUNCTION df.retry(
    fut text, attempts integer DEFAULT NULL, delay double precision DEFAULT NULL, max_delay double precision DEFAULT NULL,
    jitter double precision DEFAULT NULL, never text[] DEFAULT NULL, statuses integer[] DEFAULT NULL
) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(fut IS NOT NULL, 'the graph to retry cannot be NULL');
    SELECT df._require(coalesce(attempts BETWEEN 1 AND 100, true), 'attempts must be from 1 to 100');
    SELECT df._require(coalesce(least(delay, max_delay) >= 0, true), 'delay and max_delay must be non-negative');
    SELECT df._require(coalesce(jitter BETWEEN 0 AND 1, true), 'jitter must be from 0 to 1');
    SELECT df._amend(fut, NULL, jsonb_build_object('retry', to_jsonb(policy)))
    FROM (SELECT attempts, delay, max_delay, jitter, never, statuses) policy;
$$;

CREATE OR REPLACE FUNCTION df.map(
    items text, body text, concurrency integer DEFAULT 100, item_name text DEFAULT 'item', on_error text DEFAULT 'stop'
) RETURNS text LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(items ~ '^\$?[A-Za-z_]\w*(\.\w+)*$',
        'items must name a result or a part of one, such as ''$rows'' or ''$input.ids''');
    SELECT df._require(concurrency BETWEEN 1 AND 10000, 'concurrency must be from 1 to 10000');
    SELECT df._require(item_name ~ '^[A-Za-z_][A-Za-z0-9_]*$', format('item_name ''%s'' is not a valid identifier', item_name));
    SELECT df._require(on_error IN ('stop', 'collect'), 'on_error must be ''stop'' or ''collect''');
    SELECT df._envelope('MAP', df._operand(body), p_query => to_json(config)::text)::text
    FROM (SELECT jsonb_build_object('value', '$' || ltrim(items, '$'), 'is_text', true) AS items, concurrency, item_name,
        on_error) config;
$$;

-- A map whose result is only its counts, so that no limit on a gathered result applies.
CREATE OR REPLACE FUNCTION df.for_each(
    items text, body text, concurrency integer DEFAULT 100, item_name text DEFAULT 'item', on_error text DEFAULT 'stop'
) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('MAP', df._operand(body), p_query => (
    (df.map(items, body, concurrency, item_name, on_error)::json ->> 'query')::jsonb || '{"gather": false}'
)::text)::text;

CREATE OR REPLACE FUNCTION df.child(fut text, input jsonb DEFAULT NULL, key text DEFAULT NULL) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(fut IS NOT NULL, 'the child''s graph cannot be NULL');
    -- The child's graph is kept out of the query, because that is text and would be escaped again at each level of nesting.
    SELECT df._envelope('CHILD', p_query => json_strip_nulls(json_build_object('workflow', name))::jsonb
        || to_jsonb(config) #>> '{}',
                        p_options => CASE WHEN name IS NULL THEN json_build_object('graph', df._operand(fut)) END)::text
    FROM (SELECT jsonb_build_object('value', input, 'is_text', true) AS input,
                 jsonb_build_object('value', key, 'is_text', true) AS key) config,
         substring(fut FROM '(?i)^\s*(?!(?:vacuum|analyze|checkpoint);?\s*$)([^\s{]+)\s*$') name;
$$;

CREATE OR REPLACE FUNCTION df.timeout(fut text, seconds double precision) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(seconds > 0, 'Timeout must be positive');
    SELECT df._envelope('TIMEOUT', df._operand(fut), p_query => to_json(config)::text)::text FROM (SELECT seconds) config;
$$;

CREATE OR REPLACE FUNCTION df.catch(fut text, handler text, errors text[] DEFAULT '{}', reraise boolean DEFAULT false)
RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._envelope('CATCH', df._operand(fut), df._operand(handler), p_query => (
    SELECT to_json(config)::text FROM (SELECT errors AS on, reraise) config
))::text;

CREATE OR REPLACE FUNCTION df.compensate(fut text, undo text, if_started boolean DEFAULT false) RETURNS text
LANGUAGE sql STABLE STRICT
RETURN df._envelope('COMPENSATE', df._operand(fut), df._operand(undo), p_query => (
    SELECT to_json(config)::text FROM (SELECT if_started) config
))::text;
