-- Signals are kept, and their data is JSON if it parses.
SELECT df.start((df.wait_for_signal('go') |=> 'a') ~> (df.wait_for_signal('go') |=> 'b') ~> 'SELECT $a.data.ok AS a, $b.data AS b') AS id \gset
SELECT pg_temp.raises(format('df.await_instance(%L, 1)', :'id'), format('Timeout after 1s waiting for instance %s (status: ', :'id'));
SELECT pg_temp.raises(format('df.await_instance(%L, 0)', :'id'), 'Timeout must be positive');
SELECT pg_temp.raises(format('df.signal(%1$L, ''go''), df.await_instance(%1$L)', :'id'), 'in this same transaction');
SELECT pg_temp.same(df.signal(:'id', 'go', '{"ok": true}') || df.signal(:'id', 'go', 'plain text'), 'OKOK');
SELECT pg_temp.same(pg_temp.row(:'id'), '{"a": true, "b": "plain text"}');
SELECT pg_temp.same(df.wait_for_completion(:'id'), 'completed');
SELECT pg_temp.same(df.signal(:'id', 'go'), 'OK');
SELECT pg_temp.same(df.cancel(:'id') || df.status(:'id'), format('Instance %s cancelled: Cancelled by usercompleted', :'id'));

-- A cancel goes with its transaction.
SELECT df.start(df.sleep(600) ~> 'SELECT 1') AS id \gset
BEGIN;
SELECT df.cancel(:'id');
ROLLBACK;
SELECT pg_temp.same(df.status(:'id') IN ('pending', 'running'), true);
SELECT df.cancel(:'id', 'enough');
SELECT pg_temp.same(ROW(status, output)::text, '(cancelled,enough)') FROM df.instance_info(:'id');
SELECT pg_temp.same(array_agg(DISTINCT inferred_status), '{skipped}') FROM df.instance_nodes(:'id');

-- A node may start, signal and cancel runs, its own too.
SELECT df.start(
    $$SELECT df.start(df.wait_for_signal('go'))$$ |=> 'other' ~> $$SELECT df.signal($other, 'go', '5')$$
    ~> $$SELECT df.cancel('{sys_instance_id}', $other)$$ ~> 'SELECT 1'
) AS id \gset
SELECT pg_temp.same(df.await_instance(:'id', 60), 'cancelled');
SELECT pg_temp.same(pg_temp.outcome(output) -> 'data', '5') FROM df.instance_info(:'id');

-- Undo steps run latest first. The step that failed is undone only with if_started.
CREATE TABLE undone (turn serial, step text);
SELECT df.start_with(
    df.compensate($$SELECT 'held' AS step$$ |=> 'hold', 'INSERT INTO undone (step) VALUES ($hold.step)')
    ~> df.join(
        df.compensate('SELECT 1 / 0', $$INSERT INTO undone (step) VALUES ('started')$$, if_started => true),
        df.compensate('SELECT 1 / 0', $$INSERT INTO undone (step) VALUES ('never')$$)
    ),
    attempts => 1
) AS id \gset
SELECT pg_temp.same(df.await_instance(:'id', 60), 'failed');
SELECT pg_temp.same(array_agg(step ORDER BY turn), '{started,held}') FROM undone;

-- Resume, with the failed step's result supplied.
SELECT df.start_with('SELECT 1 / 0' |=> 'n' ~> 'SELECT $n + 1 AS n', attempts => 1) AS id \gset
SELECT df.await_instance(:'id', 60);
SELECT df.resume(:'id', '41');
SELECT pg_temp.same(pg_temp.row(:'id'), '{"n": 42}');

SELECT pg_temp.same(df.setvar('v', '1') || df.setvar('v', '2'), 'OKOK');
SELECT pg_temp.same(df.getvar('v'), '2');
SELECT df.unsetvar('v');
SELECT pg_temp.same(df.getvar('v'), NULL);
