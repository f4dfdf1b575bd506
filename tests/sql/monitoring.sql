SELECT gen_random_uuid()::text AS label \gset
CREATE TEMP TABLE started AS SELECT df.start('SELECT 1 AS n', :'label') AS id FROM generate_series(1, 5);
SELECT df.start(df.loop_with('SELECT 1 / $loop.index', 'SELECT $loop.index < 2', 0), :'label') AS newest \gset
SELECT df.await_instance(id, 60) FROM (TABLE started UNION ALL SELECT :'newest') ids;

-- Pages are newest first, with ties by id.
SELECT array_agg(instance_id) AS first, min(next_cursor) AS cursor, pg_temp.same(count(DISTINCT next_cursor), 1)
FROM df.list_instances('completed', 3, :'label') \gset
SELECT array_agg(instance_id) AS second, pg_temp.same(count(next_cursor), 0) FROM df.list_instances(NULL, 3, :'label', :'cursor') \gset
SELECT pg_temp.same(:'first'::text[] || :'second'::text[], :'newest'::text || array_agg(id ORDER BY id)) FROM started;
SELECT pg_temp.same(convert_from(decode(:'cursor', 'hex'), 'UTF8') ~ '^v1\|[-\d]+T[:\d]+\.\d{6}\+00:00\|[0-9a-f]{8}$', true);
SELECT pg_temp.same(ROW(instance_id, function_name, execution_count)::text, format('(%s,pg_durable::orchestration::execute-function-graph,3)', :'newest'))
FROM df.list_instances(limit_count => 1);
SELECT pg_temp.same(count(*) >= 6, true) FROM df.list_instances('completed', 1000);

SELECT pg_temp.raises(expression, phrase) FROM (VALUES
    ($$df.list_instances(NULL, 0)$$, 'limit_count must be at least 1'),
    ($$df.list_instances(NULL, 1001)$$, 'limit_count (1001) exceeds pg_durable.list_instances_max_limit (1000)'),
    ($$df.list_instances(NULL, 1, NULL, 'xyz')$$, 'invalid after_cursor'),
    ($$df.list_instances(NULL, 1, NULL, encode('v1|2030-13-45|00000000', 'hex'))$$, 'invalid after_cursor')
) refusals(expression, phrase);

SELECT pg_temp.same(output, '{"rows":[{"n":1}],"row_count":1}') FROM started, df.instance_info(id);
SELECT pg_temp.same(array_agg(execution_id || status), '{3Completed,2ContinuedAsNew}') FROM df.instance_executions(:'newest', 2);
SELECT pg_temp.same(array_agg(execution_id), '{1,1,1}') FROM df.instance_nodes(:'newest', 99);
SELECT pg_temp.same(ROW(total_iterations, total_failures, recent_outcomes #> '{0,succeeded}')::text, '(3,1,false)') FROM df.loop_metrics(:'newest');
SELECT pg_temp.same(total_instances >= completed_instances AND completed_instances >= 6 AND total_executions > total_instances, true) FROM df.metrics();
SELECT pg_temp.same(count(*), 0) FROM df.instance_info('ffffffff'), df.instance_nodes('ffffffff');
SELECT pg_temp.same(df.version() ~ '^\d+\.\d+\.\d+ \(built .+\)$' AND df.target_database() = current_database(), true);

-- explain
SELECT pg_temp.same(regexp_replace(df.explain($$'SELECT 1' ~> df.loop(df.sleep(2) | df.break('x'), 'SELECT true')$$), ' {4,}$', '', 'gn'),
$$SQL: SELECT 1
→ LOOP (while)
    ↻ body:
      └─RACE
          ║ branch 1:
            ├─SLEEP 2s
          ║ branch 2:
            └─BREAK 'x'
    ? while:
      └─SQL: SELECT true$$);
SELECT pg_temp.same(rtrim(df.explain(input)), expected) FROM (VALUES
    (' ffffffff ', 'Instance ''ffffffff'' not found'),
    (df.sql(repeat('é', 51)), 'SQL: ' || repeat('é', 47) || '...'),
    ('SELECT df.start(a @> b)', 'SQL: SELECT df.start(a @> b)'),
    (df.http('https://me:hunter2@example.com'), 'HTTP POST https://***@example.com'),
    ('{"node_type":"LOOP","left_node":{}}', 'Invalid durable function graph: root.left: failed to deserialize Durofut child: it has no node_type'),
    ($$'a' ?> 'b'$$, 'SQL: {"_partial_if": true, "condition": "a", "then_b...'),
    ('df.sql(NULL)', 'Cannot explain input: the expression is NULL, as is any graph built from a NULL'),
    ('hello', 'Cannot explain input: it is not an instance id, a graph, a graph expression or a SQL statement')
) c(input, expected);
SELECT pg_temp.raises($$df.explain('df.start(''SELECT 1'')')$$, 'read-only transaction');
BEGIN;
SELECT df.explain('df.sleep(1)');
SELECT pg_temp.same(current_setting('transaction_read_only'), 'off');
COMMIT;
