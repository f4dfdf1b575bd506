-- A bad graph is refused with the path of the bad node, and nothing is stored.
\set leaf '{"node_type":"SQL","query":"SELECT 1"}'
SELECT pg_temp.raises(format('df.start(%L, ''refused'')', replace(graph, 'LEAF', :'leaf')), phrase) FROM (VALUES
    ('{"node_type":"NOPE"}', 'Invalid durable function: Unknown node_type ''NOPE''. Valid types: SQL, THEN, IF, JOIN, LOOP, BREAK, RACE, SLEEP, WAIT_SCHEDULE, HTTP, HTTP_MULTIPART, SIGNAL'),
    ('{"node_type":"THEN","left_node":"x"}', 'Malformed Durofut JSON with node_type ''THEN'': Durofut children must be JSON objects'),
    ('{"node_type":"IF","condition_node":"x"}', 'condition_node must be a Durofut JSON object'),
    ('{"node_type":"JOIN","extra_nodes":[1]}', 'extra_nodes entries must be Durofut JSON objects'),
    ('{"node_type":"LOOP","left_node":{"query":"x"}}', 'Invalid durable function graph: root.left: failed to deserialize Durofut child'),
    ('{"node_type":"LOOP","left_node":{"node_type":"LOOP","left_node":LEAF,"condition_node":{"node_type":"X"}}}', 'root.left.condition_node: Unknown node_type'),
    ('{"node_type":"JOIN","left_node":LEAF,"right_node":LEAF,"extra_nodes":[{"node_type":"THEN","left_node":LEAF,"right_node":{"node_type":"X"}}]}', 'root.extra_nodes[0].right: Unknown'),
    ('{"node_type":"SQL","query":"x","condition_node":LEAF}', 'condition_node is not valid for SQL nodes'),
    ('{"node_type":"RACE","left_node":LEAF,"right_node":LEAF,"extra_nodes":[LEAF]}', 'extra_nodes is not valid for RACE nodes'),
    ('{"node_type":"IF","left_node":LEAF,"right_node":LEAF,"query":"{\"condition_node\":\"x\"}"}', 'condition_node in IF must be a first-class Durofut field, not embedded in query'),
    ('{"node_type":"LOOP","left_node":LEAF,"condition_node":LEAF,"query":"x"}', 'query in LOOP must be valid JSON config'),
    ('{"node_type":"LOOP","left_node":LEAF,"condition_node":LEAF,"query":"[]"}', 'query in LOOP must be a JSON config object'),
    ('{"node_type":"THEN","left_node":LEAF}', 'root: this THEN node lacks')
) refusals(graph, phrase);

CREATE FUNCTION pg_temp.chain(steps int) RETURNS text LANGUAGE sql AS $$
    WITH RECURSIVE chain(n, graph) AS (SELECT 1, 'SELECT 1' UNION ALL SELECT n + 1, graph ~> 'SELECT 1' FROM chain WHERE n < steps)
    SELECT graph FROM chain WHERE n = steps;
$$;
SELECT pg_temp.raises(expression, phrase) FROM (VALUES
    ($$df.start(pg_temp.chain(258), 'refused')$$, 'maximum nesting depth of 256'),
    ($$df.start(df.join_all(array_fill('SELECT 1'::text, '{10000}')), 'refused')$$, 'maximum node count of 10000'),
    ($$df.start('SELECT 1', 'refused', 'nowhere')$$, 'database "nowhere" does not exist'),
    ($$df.start('SELECT 1', transaction_mode => 'later')$$, 'invalid transaction_mode'),
    ($$df.start(NULL)$$, 'the graph is NULL'),
    ($$df.await_instance('ffffffff')$$, 'Instance not found: ffffffff'),
    ($$df.await_instance(df.start('SELECT 1'))$$, 'in this same transaction'),
    ($$df.cancel('ffffffff')$$, 'Instance not found or access denied: ffffffff'),
    ($$df.signal('ffffffff', 'go')$$, 'Instance not found or access denied: ffffffff'),
    ($$df.signal('ffffffff', '')$$, 'cannot be empty')
) refusals(expression, phrase);
SELECT pg_temp.same(count(*), 0) FROM df.instances WHERE label = 'refused';
SELECT pg_temp.same(coalesce(df.status('ffffffff'), df.result('ffffffff')), NULL);

SELECT df.start(pg_temp.chain(257)) AS deepest \gset
SELECT pg_temp.same(df.await_instance(:'deepest', 60), 'completed');

-- A start goes with its transaction, however late that commits, and may follow a setvar in it.
BEGIN;
SELECT df.start('SELECT 1') AS rolled_back \gset
ROLLBACK;
SELECT pg_temp.same(df.status(:'rolled_back'), NULL);
DO $$ BEGIN PERFORM df.setvar('n', '1'); PERFORM df.start('SELECT {n}'); PERFORM df.clearvars(); END $$;

-- Input and a key.
SELECT gen_random_uuid() AS key \gset
SELECT df.start_with('SELECT $input.customer.id AS id', input => '{"customer": {"id": 7}}', key => :'key') AS keyed \gset
SELECT pg_temp.same(ARRAY[df.start_with('SELECT 0', key => :'key'), df.find(:'key')], ARRAY[:'keyed', :'keyed']);
SELECT pg_temp.same(pg_temp.row(:'keyed'), '{"id": 7}');

-- The rows.
SELECT df.start(df.if('SELECT true', df.join3('SELECT 1', 'SELECT 2', 'SELECT 3'), 'SELECT 4') |=> 'x', 'rows') AS id \gset
SELECT pg_temp.same(df.await_instance(:'id', 60), 'completed');
SELECT pg_temp.same(
    ROW(id ~ '^[0-9a-f]{8}$', label, root_node, submitted_by::text, database, completed_at IS NOT NULL)::text,
    format('(t,rows,00000001,%s,,t)', current_user)) FROM df.instances WHERE id = :'id';
SELECT pg_temp.same(array_agg(query ORDER BY id), ARRAY['{"condition_node":"00000002"}', '{"extra_nodes":["00000006"]}'])
FROM df.nodes WHERE instance_id = :'id' AND node_type <> 'SQL';
SELECT pg_temp.same(count(*), 4) FROM pg_constraint WHERE condeferred AND conname IN (
    'nodes_left_node_same_instance_fkey', 'nodes_right_node_same_instance_fkey',
    'instances_root_node_same_instance_fkey', 'nodes_instance_identity_fkey');
