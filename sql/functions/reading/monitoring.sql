-- Reading runs. Everything here runs as the caller, so row-level security decides what is seen.

CREATE OR REPLACE FUNCTION df.version() RETURNS text LANGUAGE sql STABLE
RETURN (SELECT format('0.3.0 (built %s)', to_char(max(applied_at) AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"'))
    FROM df._migrations);

CREATE OR REPLACE FUNCTION df.target_database() RETURNS text LANGUAGE sql STABLE RETURN current_database();

-- These three are volatile, so that they see what an await_instance in the same statement waited for.
CREATE OR REPLACE FUNCTION df.status(instance_id text) RETURNS text LANGUAGE sql STRICT
RETURN (SELECT i.status FROM df.instances i WHERE i.id = instance_id);

CREATE OR REPLACE FUNCTION df.result(instance_id text) RETURNS text LANGUAGE sql STRICT
RETURN (
    SELECT df._whole_result(i.id, n.result)::text
    FROM df.instances i JOIN df.nodes n ON (n.instance_id, n.id) = (i.id, i.root_node)
    WHERE i.id = result.instance_id AND n.status = 'completed' AND i.status NOT IN ('failed', 'cancelled')
);

CREATE OR REPLACE FUNCTION df._public_error(p_error json) RETURNS jsonb LANGUAGE sql IMMUTABLE STRICT
RETURN '{"node": null, "attempts": 0, "sqlstate": null}'
    || (p_error::jsonb - '{bases,is_fatal,exception,is_spent,is_cancel,classes}'::text[]);

CREATE OR REPLACE FUNCTION df.error(instance_id text) RETURNS jsonb LANGUAGE sql STRICT
RETURN (SELECT df._public_error(r.error) FROM df._runs r WHERE r.id = instance_id);

-- A run with all that is known of it, for dashboards and the Python client.
CREATE OR REPLACE VIEW df.runs WITH (security_invoker) AS
SELECT i.id, r.workflow, r.key, i.label, i.status, i.submitted_by, r.parent_id, (r.input -> 'data')::jsonb AS input,
       coalesce((df._whole(r.id, r.result) -> 'data')::text, r.error ->> 'message', r.cancel_reason) AS output,
       df._public_error(r.error) AS error, r.undo_failed, r.resumes, i.created_at, i.completed_at, r.ended_at,
       r.namespace, r.tags, r.is_paused AS paused, r.forked_from, r.upgrade IS NOT NULL AS is_upgrading, r.upgrade_refusal,
       nullif(r.tenant, '') AS tenant
FROM df.instances i LEFT JOIN df._runs r ON r.id = i.id;

CREATE OR REPLACE FUNCTION df._root_generation(p_id text) RETURNS bigint LANGUAGE sql STABLE
RETURN coalesce((SELECT generation[1] FROM df._executions WHERE (instance_id, node, item) = (p_id, 1, '{}')), 1);

CREATE OR REPLACE FUNCTION df._function_name() RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'pg_durable::orchestration::execute-function-graph';

CREATE OR REPLACE FUNCTION df._check_limit(p_limit integer) RETURNS void
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(p_limit >= 1, 'limit_count must be at least 1');
    SELECT df._require(p_limit <= most,
        format('limit_count (%s) exceeds pg_durable.list_instances_max_limit (%s)', p_limit, most))
    FROM coalesce(nullif(current_setting('pg_durable.list_instances_max_limit', true), '')::integer, 1000) most;
$$;

CREATE OR REPLACE FUNCTION df._read_cursor(p_cursor text, OUT created_at timestamptz, OUT id text)
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_parts text[];
BEGIN
    v_parts := regexp_match(convert_from(decode(p_cursor, 'hex'), 'UTF8'), '^v1\|(\d{4}-[^|]+)\|(.+)$');
    PERFORM df._require(v_parts IS NOT NULL, 'not a cursor');
    created_at := v_parts[1];
    id := v_parts[2];
EXCEPTION WHEN data_exception OR raise_exception THEN
    RAISE EXCEPTION 'invalid after_cursor: pass the next_cursor of the page before';
END $$;

CREATE OR REPLACE FUNCTION df.list_instances(
    status_filter text, limit_count integer, label_filter text, after_cursor text DEFAULT NULL)
RETURNS TABLE (
    instance_id text, label text, function_name text, status text, execution_count bigint, output text,
    created_at timestamptz, completed_at timestamptz, next_cursor text
) LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    v_after_time timestamptz;
    v_after_id text;
BEGIN
    PERFORM df._check_limit(limit_count);
    SELECT * INTO v_after_time, v_after_id FROM df._read_cursor(after_cursor);
    RETURN QUERY
    WITH page AS (
        SELECT r.id, r.label, r.status, r.output, r.created_at, r.completed_at,
               row_number() OVER (ORDER BY r.created_at DESC, r.id) AS n
        FROM df.runs r
        WHERE (r.namespace = df._namespace() OR r.namespace IS NULL AND df._namespace() = 'default')
          AND (status_filter IS NULL OR r.status = status_filter) AND (label_filter IS NULL OR r.label = label_filter)
          AND (after_cursor IS NULL OR r.created_at <= v_after_time AND (r.created_at < v_after_time OR r.id > v_after_id))
        ORDER BY r.created_at DESC, r.id LIMIT limit_count + 1
    )
    SELECT p.id::text, p.label, df._function_name(), p.status, df._root_generation(p.id), p.output, p.created_at,
           p.completed_at, (
        SELECT encode(convert_to(format('v1|%s|%s',
            to_char(l.created_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"+00:00"'), l.id), 'UTF8'), 'hex')
        FROM page l WHERE l.n = limit_count AND EXISTS (SELECT FROM page WHERE n > limit_count)
    )
    FROM page p WHERE p.n <= limit_count ORDER BY p.n;
END $$;

CREATE OR REPLACE FUNCTION df.list_instances(status_filter text DEFAULT NULL, limit_count integer DEFAULT 100)
RETURNS TABLE (instance_id text, label text, function_name text, status text, execution_count bigint, output text)
LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT instance_id, label, function_name, status, execution_count, output
    FROM df.list_instances(status_filter, limit_count, NULL, NULL);
END;

CREATE OR REPLACE FUNCTION df.instance_info(instance_id text)
RETURNS TABLE (
    instance_id text, label text, function_name text, function_version text, current_execution_id bigint,
    status text, output text
) LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT r.id, r.label, df._function_name(), '1.0.0', df._root_generation(r.id), r.status, r.output
    FROM df.runs r WHERE r.id = $1;
END;

-- A row for each generation of the root, newest first. Its events are its attempts, which a loop keeps only for its last
-- iterations.
CREATE OR REPLACE FUNCTION df.instance_executions(instance_id text, limit_count integer DEFAULT 5)
RETURNS TABLE (execution_id bigint, status text, event_count bigint, duration_ms bigint, output text)
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(limit_count >= 1, 'limit_count must be at least 1');
    SELECT g,
           CASE WHEN g < newest THEN 'ContinuedAsNew' WHEN r.status = 'pending' THEN 'Running' ELSE initcap(r.status) END,
           1 + a.events,
           (1000 * extract(epoch FROM CASE WHEN newest = 1 THEN coalesce(r.ended_at, now()) - r.created_at
                                           ELSE coalesce(a.duration, '0') END))::bigint,
           CASE WHEN g = newest THEN r.output END
    FROM df.runs r, df._root_generation(r.id) newest,
         generate_series(newest, greatest(newest - least(limit_count, 10000) + 1, 1), -1) g,
         LATERAL (
             SELECT count(*), max(t.ended_at) - min(t.started_at) FROM df._attempts t
             WHERE t.instance_id = r.id AND t.generation[1] = g
         ) a(events, duration)
    WHERE r.id = $1 ORDER BY g DESC;
$$;

-- The shape that df.instance_nodes had before it inferred statuses.
CREATE OR REPLACE FUNCTION df.instance_nodes(instance_id_param text, _last_n_executions integer)
RETURNS TABLE (
    execution_id bigint, node_id text, node_type text, query text, result_name text, left_node text,
    right_node text, status text, result text, updated_at timestamptz
) LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT 1, n.id, n.node_type, n.query, n.result_name, n.left_node, n.right_node, n.status,
           df._whole_result(n.instance_id, n.result)::text, n.updated_at
    FROM df.nodes n WHERE n.instance_id = instance_id_param ORDER BY n.id;
END;

CREATE OR REPLACE FUNCTION df.node_attempts(instance_id text, node_id text DEFAULT NULL)
RETURNS TABLE (
    node_id text, item integer[], execution_id text, attempt integer, task_id uuid, worker text,
    started_at timestamptz, ended_at timestamptz, error jsonb, at_least_once boolean, input text
) LANGUAGE sql STABLE BEGIN ATOMIC
    SELECT df._node_id(a.node), a.item, a.stamp, a.attempt, a.task_id, a.worker, a.started_at, a.ended_at,
           df._public_error(a.error) || jsonb_build_object('node', df._node_id(a.node)), a.at_least_once,
           df._shorten(a.input, 500)
    FROM df._attempts a
    WHERE a.instance_id = $1 AND a.attempt > 0 AND ($2 IS NULL OR df._node_id(a.node) = $2) ORDER BY a.ended_at;
END;

CREATE OR REPLACE FUNCTION df.loop_metrics(instance_id text)
RETURNS TABLE (
    node_id text, item integer[], total_iterations bigint, total_successes bigint, total_failures bigint,
    consecutive_failures bigint, recent_outcomes jsonb
) LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT df._node_id(e.node), e.item, m.*
    FROM df._executions e, json_to_record(e.progress -> 'metrics') m(
        total_iterations bigint, total_successes bigint, total_failures bigint, consecutive_failures bigint,
        recent_outcomes jsonb)
    WHERE e.instance_id = $1 AND e.progress -> 'metrics' IS NOT NULL ORDER BY e.node, e.item;
END;

CREATE OR REPLACE FUNCTION df.map_progress(instance_id text)
RETURNS TABLE (node_id text, item integer[], total bigint, started bigint, completed bigint, failed bigint)
LANGUAGE sql STABLE STRICT BEGIN ATOMIC
    SELECT df._node_id(e.node), e.item, m.*
    FROM df.nodes n
    JOIN df._executions e ON (e.instance_id, e.node) = ($1, ('x' || n.id)::bit(32)::integer),
    json_to_record(e.progress -> 'items') m(total bigint, started bigint, completed bigint, failed bigint)
    WHERE n.instance_id = $1 AND n.node_type = 'MAP' AND e.progress -> 'items' IS NOT NULL ORDER BY e.node, e.item;
END;

-- Counts across all roles, which is why it needs a grant of its own.
CREATE OR REPLACE FUNCTION df.metrics()
RETURNS TABLE (
    total_instances bigint, running_instances bigint, completed_instances bigint, failed_instances bigint,
    total_executions bigint, total_events bigint
) LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp BEGIN ATOMIC
    SELECT count(*), count(*) FILTER (WHERE status = 'running'), count(*) FILTER (WHERE status = 'completed'),
           count(*) FILTER (WHERE status = 'failed'), coalesce(sum(df._root_generation(id)), 0),
           count(*) + (SELECT count(*) FROM df._attempts)
    FROM df.instances;
END;

-- What the name was last bound to, outside any map.
CREATE OR REPLACE FUNCTION df._value(p_id text, p_name text) RETURNS json LANGUAGE sql STABLE STRICT
RETURN (
    SELECT df._whole(p_id, value) FROM df._bindings WHERE instance_id = p_id AND name = p_name AND item = '{}'
    ORDER BY bound_at DESC NULLS LAST, node LIMIT 1
);

CREATE OR REPLACE FUNCTION df.value(instance_id text, name text) RETURNS jsonb LANGUAGE sql STABLE STRICT
RETURN (df._value(instance_id, name) -> 'data')::jsonb;
