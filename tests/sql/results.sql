-- Each graph with its result, or with its error's message.
SELECT df.setvar('table', 'pg_class'), df.setvar('name', $$O'Neil$$);
CREATE TEMP TABLE cases AS SELECT df.start_with(graph, label => $$it's$$, attempts => 1) AS id, expected::jsonb FROM (VALUES
    ('SELECT 1 AS a, 1.50 AS b, NULL AS c', '{"rows": [{"a": 1, "b": "1.50", "c": null}], "row_count": 1}'),
    ($$SELECT '2031-02-03 05:05:06+01'::timestamptz AS t, '{"n": 0.1234567890123456789012}'::jsonb AS j;$$,
     '{"rows": [{"t": "2031-02-03T04:05:06+00:00", "j": {"n": 0.1234567890123456789012}}], "row_count": 1}'),
    ('DELETE FROM marks WHERE false', '{"rows": [], "row_count": 0, "rows_affected": 0}'),
    (df.sleep(0) & df.sleep(0) & df.loop(df.break()), '[[{"slept": true, "seconds": 0}, {"slept": true, "seconds": 0}], null]'),
    (df.sleep(600) | df.loop(df.break('stop')), '"stop"'),
    (df.loop(('SELECT 5 AS n' |=> 'r') ~> df.break('{"n": $r.n}')), '{"n": 5}'),
    (df.loop(df.sleep(600), df.break('1')) | df.loop(df.sleep(0), df.break('2')), '2'),
    (df.wait_for_signal('never', 1), '{"signal_name": "never", "timed_out": true, "data": null}'),
    ($$SELECT 'off'$$ ?> df.loop(df.break('true')) !> df.loop(df.break('false')), 'true'),
    (('SELECT false AS flag' |=> 'r') ~> ('$r.flag' ?> 'SELECT 1 / 0' !> df.loop(df.break('0'))), '0'),
    (df.task('add', '[1, 2]') |=> 'n' ~> df.task('gather', '["$n", "is $n"]', '{"k": "$n.x?"}'), '[[3, "is 3"], {"k": null}]'),
    ('SELECT n FROM generate_series(1, 3) n' |=> 'r' ~> df.map('$r', df.task('add', '["$item.n", "$map.index"]'), 2), '[1, 3, 5]'),
    (df.child(df.task('echo', '["$input.n"]'), '{"n": 4}'), '4'),
    (df.catch(df.timeout(df.sleep(600), 0.1), df.task('echo', '["$error.type"]')), '"Timeout"'),
    (df.loop_with('SELECT 1 / 0', min_interval => 0, max_failures => 2),
     '"Loop terminated: 2 consecutive failures exceeded limit of 2. Last error: SQL execution failed: error returned from database: division by zero"'),
    ('SELECT 1' & df.fail('no'), '"JOIN branch 2 failed: no"'),
    (df.sleep(600) | df.fail('no'), '"RACE right branch failed: no"'),
    (df.break(), '"Invalid durable function graph: root: a break is outside of a loop; it can only end a loop around it"'),
    (df.if('SELECT false', 'SELECT 1' |=> 'r', 'SELECT 2') ~> df.if_rows('r', 'a', 'b'), $$"if_rows: result 'r' not found"$$),
    (df.sleep(0) |=> 'r' ~> df.if_rows('r', 'a', 'b'), $$"if_rows: result 'r' is not a SQL result"$$),
    ('SELECT 1 WHERE false' |=> 'r' ~> 'SELECT $r', '"$r has no rows; write $r? to get NULL instead"'),
    ('SELECT NULL AS c' |=> 'r' ~> 'SELECT $r.c', '"$r.c is NULL; write $r.c? to get NULL instead"'),
    ('SELECT 1 AS c' |=> 'r' ~> 'SELECT $r.d', $$"$r: result has no field 'd' (available: c); write $r.d? to get NULL instead"$$),
    ('SELECT 1 AS c WHERE false' |=> 'r' ~> $$SELECT '$r.c'$$, '"$r has no rows; write $r.c? to get NULL instead"'),
    ('COMMIT', '"Invalid durable function graph: root: a SQL node cannot control its transaction: it is one statement, which the engine commits"'),
    ($$SELECT df.setvar('a', 'b')$$, '"SQL execution failed: error returned from database: df.setvar() cannot be called inside a workflow"'),
    ('{"node_type":"SIGNAL","query":"{}"}', '"Invalid durable function graph: root: signal_name is not valid: Field required"')
) c(graph, expected);

-- And the first rows of some more.
INSERT INTO cases SELECT df.start(graph, $$it's$$), jsonb_build_object('rows', jsonb_build_array(expected::jsonb), 'row_count', 1) FROM (VALUES
    ($$SELECT count(*) > 0 AS raw, '{name} {nope}' AS text, {sys_label} AS label, length('{sys_instance_id}') AS id FROM {table}$$,
     $${"raw": true, "text": "O'Neil {nope}", "label": "it's", "id": 8}$$),
    ($$SELECT '{"a":"{table}","b":"{table}"}'::jsonb AS j$$, '{"j": {"a": "pg_class", "b": "pg_class"}}'),
    ('SELECT -2 AS n' |=> 'r' ~> $$SELECT 9-$r AS a, $r.n::text AS b, $r.nope? AS c, '$rx' AS "$r" -- $r.nope$$, '{"a": 11, "b": "-2", "c": null, "$r": "$rx"}'),
    ('SELECT 1 AS n' |=> 'r' ~> $$SELECT '$r.csv $r.n $r.csv?' AS a, $q$ $r.csv$q$ AS b, 'mutation($input: X)' AS c$$,
     '{"a": "$r.csv 1 NULL", "b": " $r.csv", "c": "mutation($input: X)"}'),
    (df.sleep(0) |=> 's' ~> $$SELECT $s::jsonb ->> 'slept' AS whole, $s.seconds AS field$$, '{"whole": "true", "field": 0}'),
    ($$SELECT gen_random_uuid() AS u, ARRAY[1, 2] AS a, 'ab'::char(2) AS c, '"x"'::jsonb AS j$$ |=> 'r'
        ~> $$SELECT pg_typeof(u)::text AS u, 2 = ANY ($r.a) AND a[2] = 2 AS a, c, j FROM $r.*$$, '{"u": "uuid", "a": true, "c": "ab", "j": "x"}'),
    ('SELECT now() AS t WHERE false' |=> 'r' ~> 'SELECT pg_typeof(max(r.t))::text AS t FROM $r.*', '{"t": "timestamp with time zone"}')
) c(graph, expected);
SELECT df.clearvars();  -- They were captured at start.

SELECT pg_temp.same(pg_temp.outcome(id), expected) FROM cases;
SELECT pg_temp.same(count(*), 0) FROM cases c JOIN df.nodes n ON n.instance_id = c.id
WHERE n.status = 'failed' AND (n.result IS DISTINCT FROM to_jsonb(n.error) OR df.result(c.id) IS NOT NULL AND n.id = '00000001');

-- A retry policy, and the attempts it leaves.
SELECT df.start(df.retry('SELECT 1 / 0', attempts => 4, delay => 0) & df.retry('SELECT 1 / 0', never => '{22012}')) AS id \gset
SELECT df.await_instance(:'id', 60);
SELECT pg_temp.same(array_agg(node_id || ':' || attempt || ':' || (error ->> 'sqlstate') ORDER BY node_id, attempt),
    '{00000002:1:22012,00000002:2:22012,00000002:3:22012,00000002:4:22012,00000003:1:22012}') FROM df.node_attempts(:'id');

-- One statement can wait for a run and then read it.
SELECT df.start('SELECT pg_sleep(0.2)') AS id \gset
SELECT pg_temp.same(ARRAY[df.await_instance(:'id'), df.status(:'id'), df.result(:'id')::jsonb ->> 'row_count'], '{completed,completed,1}');

SELECT df.start('SELECT 1' ~> df.loop(df.fail('no'))) AS id \gset
SELECT pg_temp.same(pg_temp.outcome(:'id'), '"Loop sub-orchestration failed: no"');
