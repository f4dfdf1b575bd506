-- Envelopes are compact, with their keys in one order.
SELECT pg_temp.same(df.loop(df.sleep(5)), '{"node_type":"LOOP","left_node":{"node_type":"SLEEP","query":"5"}}');
SELECT pg_temp.same(df.if('c', 'a', 'b') |=> 'x',
    '{"node_type":"IF","left_node":{"node_type":"SQL","query":"a"},"right_node":{"node_type":"SQL","query":"b"},'
    '"condition_node":{"node_type":"SQL","query":"c"},"result_name":"x"}');
SELECT pg_temp.same(df.join3('a', 'b', 'c')::jsonb -> 'extra_nodes', '[{"node_type":"SQL","query":"c"}]');
SELECT pg_temp.same(df.break()::json ->> 'query', '{"break_value":null}');
SELECT pg_temp.same(df.wait_for_signal('go')::json ->> 'query', '{"signal_name":"go","timeout_seconds":null}');
SELECT pg_temp.same(df.wait_for_schedule('0 9 * * 1-5')::json ->> 'query', '{"cron_expr":"0 9 * * 1-5"}');
SELECT df.wait_for_schedule(cron) FROM unnest(ARRAY['0 0 L jan-dec SUN-SAT', '0 0 LW 2-MAR 1-FRI', '*/5 * * * MON#2']) cron;
SELECT pg_temp.same(df.if_rows('r', 'a', 'b')::json ->> 'query', '{"condition_type":"result_has_rows","result_name":"r"}');
SELECT pg_temp.same(df.http('https://example.com', 'get')::json ->> 'query',
    '{"url":"https://example.com","method":"GET","body":null,"headers":null,"timeout_seconds":30}');
SELECT pg_temp.same('a' |=> 'x' |=> 'y', df.as(fut => 'a', name => 'y'));
SELECT pg_temp.same(coalesce(df.sql(NULL), df.seq('a', NULL), df.as('a', NULL), df.sleep(NULL), df.if('c', 'a', NULL)), NULL);

-- Auto-wrap: only an envelope of a known type is taken as one, and df.sql never looks.
SELECT pg_temp.same(df.loop(text)::json -> 'left_node' ->> 'query', text)
FROM unnest(ARRAY['{"a":1}', '{"node_type":"sql"}', '{oops', '[1]', '']) text;
SELECT pg_temp.same(df.sql(df.sleep(1))::json ->> 'query', df.sleep(1));
SELECT pg_temp.same(df.loop(' { "query": "5", "x": [], "node_type": "SLEEP" }')::json -> 'left_node' ->> 'node_type', 'SLEEP');

-- The operators share one precedence and group from the left, and shadow nothing.
SELECT pg_temp.same('a' ~> 'b' |=> 'x', df.as(df.seq('a', 'b'), 'x'));
SELECT pg_temp.same('a' ~> 'b' & 'c' | 'd', df.race(df.join(df.seq('a', 'b'), 'c'), 'd'));
SELECT pg_temp.same('p' ~> 'c' ?> 'a' !> 'b' ~> 'd', df.seq(df.if(df.seq('p', 'c'), 'a', 'b'), 'd'));
SELECT pg_temp.same(@> 'a' ~> 'b', df.seq(df.loop('a'), 'b'));
SELECT pg_temp.same(ARRAY[6 & 3, 6 | 3, (ARRAY[1] @> ARRAY[1])::int], '{2,7,1}');

SELECT pg_temp.raises(expression, phrase) FROM (VALUES
    ($$df.as('a', '1x')$$, 'not a valid identifier'),
    ($$df.as('a', '')$$, 'result name cannot be empty'),
    ($$df.sleep(-1)$$, 'Sleep duration must be non-negative'),
    ($$df.wait_for_schedule('every day')$$, 'Invalid cron expression ''every day'': '),
    ($$df.wait_for_schedule('* 24 * * *')$$, '''24'' is not a valid hour'),
    ($$df.wait_for_schedule('*/0 * * * *')$$, 'not a valid minute'),
    ($$df.wait_for_schedule('0 0 * * FRI-MON')$$, 'not a valid weekday'),
    ($$df.wait_for_schedule('0 0 * DEC-2 *')$$, 'not a valid month'),
    ($$df.sleep(99999999999)$$, 'over the limit'),
    ($$df.wait_for_signal(repeat('x', 251))$$, 'over the limit'),
    ($$df.map('$r', 'a', 10001)$$, 'from 1 to 10000'),
    ($$df.map('$r', 'a', item_name => '1x')$$, 'not a valid identifier'),
    ($$df.wait_for_schedule_in('* * * * *', 'Mars/Olympus')$$, 'time zone'),
    ($$df.wait_for_signal('')$$, 'Signal name cannot be empty'),
    ($$df.wait_for_signal('go', 0)$$, 'Timeout must be positive'),
    ($$df.loop(NULL)$$, 'cannot be NULL'),
    ($$df.http('https://example.com', 'TRACE')$$, 'Invalid HTTP method'),
    ($$df.http('file:///etc/hosts')$$, 'unsupported URL scheme'),
    ($$df.http('https://example.com', timeout_seconds => 0)$$, 'Timeout must be positive'),
    ($$df.http_multipart('https://example.com', 'GET', '[{}]')$$, 'Invalid HTTP method'),
    ($$df.http_multipart('https://example.com')$$, 'parts is required'),
    ($$df.http_multipart('https://example.com', parts => '{}')$$, 'parts must be a JSON array'),
    ($$df.http_multipart('https://example.com', parts => '[]')$$, 'parts must contain at least one part'),
    ($$df.task('celery.chord_unlock')$$, 'own tasks'),
    ($$df.task('add', options => '{"link": {}}')$$, 'cannot carry links'),
    ($$df.retry('a', attempts => 0)$$, 'from 1 to 100'),
    ($$'c' ?> 'a' ~> 'b' !> 'd'$$, 'Invalid if-then-else: left side of !> must be a ?> expression'),
    ($$df.seq('{"node_type":"THEN","left_node":"x"}', 'b')$$, 'Invalid Durofut JSON'),
    ($$df.setvar('a', 'b') ~> 'SELECT 1'$$, 'df.setvar cannot be used as a workflow step'),
    ($$df.start(df.clearvars())$$, 'df.clearvars cannot be used as a workflow step')
) refusals(expression, phrase);
