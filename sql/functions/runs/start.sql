-- Starting a run. The caller inserts a row into df._runs, and row-level security checks that it names the caller's own role.
-- Triggers that run as the schema's owner then check the graph and write everything else.

CREATE OR REPLACE FUNCTION df._in_workflow() RETURNS boolean LANGUAGE sql STABLE
RETURN current_setting('df.in_workflow', true) IS NOT DISTINCT FROM 'true';

-- Note that the relays have something to hear of. No function notifies them in its caller's transaction: PostgreSQL commits such
-- transactions one at a time across the whole server, and cannot prepare them. The caller notifies afterwards, or else
-- df._announce does.
CREATE OR REPLACE FUNCTION df._note_news() RETURNS text LANGUAGE sql
RETURN set_config('df.woke', 'true', true);

-- Write the due row that makes a slot advance the run.
CREATE OR REPLACE FUNCTION df._wake(
    p_id text, p_kind text DEFAULT 'wake', p_payload json DEFAULT NULL, p_due uuid DEFAULT gen_random_uuid(),
    p_line df._line DEFAULT 'advance', p_queue text DEFAULT ''
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF p_line = 'advance' THEN
        INSERT INTO df._due (id, instance_id, namespace, kind, state, payload)
        SELECT p_due, id, namespace, p_kind, 'ready', p_payload FROM df._runs WHERE id = p_id;
    ELSE  -- A start waits its turn.
        INSERT INTO df._due (instance_id, namespace, kind, state, line, queue, rank, turn, ready_at, due_at, payload)
        SELECT id, namespace, p_kind, CASE WHEN not_before IS NULL THEN 'ready' ELSE 'scheduled' END, p_line, p_queue,
               priority, turn,
               coalesce(not_before, clock_timestamp()),
               not_before, CASE WHEN not_before IS NOT NULL THEN '{"is_debounced": true}'::json END
        FROM df._runs WHERE id = p_id;
    END IF;
    PERFORM df._note_news();
END $$;

CREATE OR REPLACE FUNCTION df._default_attempts() RETURNS integer LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_setting text := nullif(trim(current_setting('pg_durable.max_retries', true)), '');
BEGIN
    IF v_setting IS NULL THEN
        RETURN coalesce((SELECT max_retries FROM df.settings), 3);
    ELSIF v_setting !~ '^0*([1-9][0-9]?|100)$' THEN
        RAISE EXCEPTION 'pg_durable.max_retries is "%", but must be a whole number from 1 to 100', v_setting
            USING ERRCODE = 'invalid_parameter_value', HINT = 'It counts all attempts, so 1 means no retry.';
    END IF;
    RETURN v_setting::integer;
END $$;

CREATE OR REPLACE FUNCTION df._check_tags(p_tags jsonb) RETURNS void LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF jsonb_typeof(p_tags) <> 'object' OR p_tags @? 'strict $.* ? (@.type() == "array" || @.type() == "object")' THEN
        RAISE data_exception USING MESSAGE = 'tags are names with plain values, such as {"customer": 7}';
    ELSIF (SELECT count(*) > 32 OR max(greatest(octet_length(key), octet_length(value))) > 1000 FROM jsonb_each_text(p_tags)) THEN
        RAISE data_exception USING MESSAGE = 'a run can have 32 tags, with names and values of up to 1000 bytes';
    END IF;
END $$;

-- Return the stored copy of a graph. If there is none, check the graph's shape and store it.
CREATE OR REPLACE FUNCTION df._store_graph(p_graph jsonb, OUT id bigint, OUT has_undo boolean)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_digest bytea := sha256(convert_to(p_graph::text, 'UTF8'));
BEGIN
    SELECT g.id, g.has_undo INTO id, has_undo FROM df._graphs g WHERE digest = v_digest LIMIT 1 FOR KEY SHARE SKIP LOCKED;
    IF NOT FOUND THEN
        INSERT INTO df._graphs AS g (digest, has_undo, graph, nodes, task_ids)
        SELECT v_digest, bool_or(node_type = 'COMPENSATE'), p_graph, jsonb_agg(jsonb_strip_nulls(to_jsonb(n))),
               array_agg(df._parse_object(query) ->> 'task_id') FILTER (WHERE node_type = 'TASK' AND query LIKE '%"task_id"%')
        FROM df._flatten(p_graph) n RETURNING g.id, g.has_undo INTO id, has_undo;
    END IF;
END $$;

-- A start that has lost its key to another may have stored its graph for nothing.
CREATE OR REPLACE FUNCTION df._forget_graph(p_namespace text, p_graph jsonb) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    PERFORM df._forget_graphs(p_namespace, ARRAY(
        SELECT id FROM df._graphs g
        WHERE digest = sha256(convert_to(p_graph::text, 'UTF8')) AND NOT EXISTS (SELECT FROM df._runs WHERE graph_id = g.id)));
END $$;

CREATE OR REPLACE FUNCTION df._before_start() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_role record;
BEGIN
    SELECT rolname, rolcanlogin, rolsuper INTO STRICT v_role FROM pg_roles WHERE oid = NEW.submitted_by;
    IF NOT v_role.rolcanlogin AND NEW.submitted_by <> df._owner() THEN
        RAISE EXCEPTION 'role "%" does not have LOGIN privilege', v_role.rolname
            USING HINT = 'A run''s SQL is executed logged in as the role that started it.';
    ELSIF v_role.rolsuper AND NOT nullif(current_setting('pg_durable.enable_superuser_instances', true), '')::boolean THEN
        RAISE EXCEPTION 'superuser instances are disabled by pg_durable.enable_superuser_instances';
    ELSIF NOT has_column_privilege(NEW.submitted_by, 'df.instances'::regclass, 'id', 'INSERT') THEN
        RAISE EXCEPTION 'permission denied for table instances' USING ERRCODE = 'insufficient_privilege',
            HINT = format('Have the schema''s owner run: SELECT df.grant_usage(%L);', v_role.rolname);
    ELSIF NEW.database IS NOT NULL AND NOT EXISTS (SELECT FROM pg_database WHERE datname = NEW.database) THEN
        RAISE EXCEPTION 'database "%" does not exist', NEW.database;
    ELSIF NEW.attempts NOT BETWEEN 1 AND 100 THEN
        RAISE EXCEPTION 'attempts is %, but must be from 1 to 100', NEW.attempts;
    ELSIF octet_length(NEW.key) > 1000 OR octet_length(NEW.label) > 1000 THEN
        RAISE EXCEPTION 'a key or label is over the limit of 1000 bytes; put long text in the input';
    ELSIF octet_length(NEW.input::text) > 64 * 1024 * 1024 THEN
        RAISE EXCEPTION 'the input is over the limit of 64 MiB; store the data in a table and pass its id';
    ELSIF NEW.namespace !~ '^[A-Za-z0-9_.-]{1,63}$' THEN
        RAISE invalid_parameter_value USING MESSAGE = format(
            'the namespace %L is not valid: use up to 63 letters, digits, dots, hyphens and underscores', NEW.namespace);
    END IF;
    IF NEW.tags IS NOT NULL THEN
        PERFORM df._check_tags(NEW.tags);
    END IF;
    LOOP
        NEW.id := left(gen_random_uuid()::text, 8);
        EXIT WHEN NOT EXISTS (SELECT FROM df.instances WHERE id = NEW.id);
    END LOOP;
    NEW.attempts := coalesce(NEW.attempts, df._default_attempts());
    NEW.vars := (SELECT jsonb_object_agg(name, value) FROM df.vars WHERE owner = NEW.submitted_by AND value IS NOT NULL);
    SELECT id, has_undo, NULL INTO NEW.graph_id, NEW.has_undo, NEW.graph FROM df._store_graph(NEW.graph);
    -- Make up a trace, so that the run's nodes still share one. Samplers go by its bits, some of which a UUID has fixed.
    IF NEW.trace IS NULL OR length(NEW.trace) <> 55 THEN
        NEW.trace := format('00-%s-%s-01', left(encode(sha256(uuid_send(gen_random_uuid())), 'hex'), 32), repeat(NEW.id, 2));
    END IF;
    NEW.started_by := pg_current_xact_id();
    RETURN NEW;
END $$;

CREATE OR REPLACE FUNCTION df._after_start() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_graph record;
BEGIN
    SELECT nodes, task_ids, nullif(queue, '*') AS queue, queue = '*' OR EXISTS (
        SELECT FROM df._workers WHERE namespace = NEW.namespace AND expires_at > now() AND profile -> 'queues' ? g.queue
    ) AS is_sorted INTO STRICT v_graph FROM df._graphs g WHERE id = NEW.graph_id;
    -- Check the foreign keys now. At the commit, their queries would be planned without this function's settings.
    SET CONSTRAINTS df.instances_root_node_same_instance_fkey, df.nodes_instance_identity_fkey,
        df.nodes_left_node_same_instance_fkey, df.nodes_right_node_same_instance_fkey IMMEDIATE;
    WITH instance AS (
        INSERT INTO df.instances (id, label, root_node, submitted_by, database)
        VALUES (NEW.id, NEW.label, df._node_id(1), NEW.submitted_by, NEW.database)
    )
    INSERT INTO df.nodes (id, instance_id, node_type, query, result_name, left_node, right_node, submitted_by, database)
    SELECT id, NEW.id, node_type, query, result_name, left_node, right_node, NEW.submitted_by, NEW.database
    FROM jsonb_to_recordset(v_graph.nodes) n(
        id text, node_type text, query text, result_name text, left_node text, right_node text);
    SET CONSTRAINTS df.instances_root_node_same_instance_fkey, df.nodes_instance_identity_fkey,
        df.nodes_left_node_same_instance_fkey, df.nodes_right_node_same_instance_fkey DEFERRED;
    IF NEW.tags IS NOT NULL THEN
        INSERT INTO df._tags SELECT df._tag(key, value), NEW.created_at, NEW.id, NEW.submitted_by FROM jsonb_each_text(NEW.tags);
    END IF;
    IF v_graph.task_ids IS NOT NULL THEN
        INSERT INTO df._tasks (instance_id, key, task_id, state)
        SELECT NEW.id, -n, given, 'expected' FROM unnest(v_graph.task_ids) WITH ORDINALITY t(given, n) WHERE given IS NOT NULL;
    END IF;
    -- A start with a fair_by value is never unsorted, or a whole backlog would be advanced before any of it ran.
    PERFORM df._wake(NEW.id, p_line => CASE WHEN v_graph.is_sorted OR NEW.turn <> 0 THEN 'new' ELSE 'unsorted' END::df._line,
                     p_queue => coalesce(CASE WHEN v_graph.is_sorted THEN v_graph.queue END, ''));
    RETURN NULL;
END $$;

-- A run's timeout counts from its start's ready_at. Move that to the commit, if the start's transaction has gone on for long.
CREATE OR REPLACE FUNCTION df._on_start_committed() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
BEGIN
    IF clock_timestamp() - NEW.created_at > interval '50 ms' THEN
        UPDATE df._due SET ready_at = clock_timestamp()
        WHERE (SELECT nodes @> '[{"node_type": "TIMEOUT"}]' FROM df._graphs WHERE id = NEW.graph_id)
          AND instance_id = NEW.id AND anchor IS NULL AND line <> 'advance' AND ready_at < clock_timestamp();
    END IF;
    RETURN NULL;
END $$;

DROP TRIGGER IF EXISTS start_committed ON df._runs;
CREATE CONSTRAINT TRIGGER start_committed AFTER INSERT ON df._runs INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION df._on_start_committed();
CREATE OR REPLACE TRIGGER before_start BEFORE INSERT ON df._runs FOR EACH ROW EXECUTE FUNCTION df._before_start();
CREATE OR REPLACE TRIGGER after_start AFTER INSERT ON df._runs FOR EACH ROW EXECUTE FUNCTION df._after_start();

CREATE OR REPLACE FUNCTION df._free_key(p_id text, p_handle uuid) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._runs SET key = NULL WHERE id = p_id AND handle = p_handle;
$$;

-- The turn that a start's `fair_by` gives it, or else the one that it has inherited.
CREATE OR REPLACE FUNCTION df._turn(p_flow json) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN coalesce(hashtextextended(p_flow ->> 'fair_by', 0) & 4503599627370495 | 1, (p_flow ->> 'turn')::bigint, 0);

-- A start's flow, with what it takes from the run that it comes from: that run's tags, and its priority and turn unless it has
-- its own.
CREATE OR REPLACE FUNCTION df._inherit(p_flow jsonb, p_run df._runs) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('priority', p_run.priority, 'turn', p_run.turn, 'tenant', p_run.tenant,
    'search_path', p_run.search_path)
    || coalesce(p_flow, '{}') || jsonb_build_object('tags', coalesce(p_run.tags, '{}') || coalesce(p_flow -> 'tags', '{}'));

-- Give a run other tags.
CREATE OR REPLACE FUNCTION df._retag(p_id text, p_tags jsonb) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    r record;
BEGIN
    SELECT tags, created_at, submitted_by INTO r FROM df._runs WHERE id = p_id;
    IF r.tags IS DISTINCT FROM nullif(p_tags, '{}') THEN
        PERFORM df._check_tags(p_tags);
        DELETE FROM df._tags t USING jsonb_each_text(r.tags)
        WHERE (t.tag, t.created_at, t.instance_id) = (df._tag(key, value), r.created_at, p_id);
        INSERT INTO df._tags SELECT df._tag(key, value), r.created_at, p_id, r.submitted_by FROM jsonb_each_text(p_tags);
        UPDATE df._runs SET tags = nullif(p_tags, '{}') WHERE id = p_id;
    END IF;
END $$;

-- Make a run that has just been started a child of the run whose task started it.
CREATE OR REPLACE FUNCTION df._link(p_id text, p_handle uuid, p_parent_handle uuid, p_step json) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
    UPDATE df._runs r SET parent_id = p.id, parent_node = s.node, parent_item = s.item, is_detached = true,
        is_paused = p.is_paused
    FROM json_to_record(p_step) s(run text, node integer, item integer[]), df._runs p
    WHERE p.id = s.run AND p.handle = p_parent_handle AND p.id <> p_id
      AND r.id = p_id AND r.handle = p_handle AND r.started_by = pg_current_xact_id() AND r.parent_id IS NULL
      AND NOT EXISTS (SELECT FROM df._runs WHERE parent_id = p_id);
$$;

-- Every run is started here: from Python, from SQL, as a child or by a schedule. Only the engine may name a role other than its
-- own. p_flow may have tags, priority, fair_by or turn, debounce with debounce_per and max_wait, keep_for, schedule, and what
-- df._caller gives.
CREATE OR REPLACE FUNCTION df._start_in(
    p_graph jsonb, p_label text, p_database text, p_input json, p_key text, p_reuse_key boolean,
    p_attempts integer, p_workflow text, p_trace text, p_role regrole DEFAULT df._current_role(),
    p_namespace text DEFAULT df._namespace(), p_flow json DEFAULT NULL, OUT id text, OUT created boolean
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_holder record;
    v_quiet interval := make_interval(secs => (p_flow ->> 'debounce')::double precision);
    v_max_wait interval := make_interval(secs => (p_flow ->> 'max_wait')::double precision);
    v_debounce bytea;
    v_tenant text := p_flow ->> 'tenant';
BEGIN
    p_role := df._acting_role(p_role);
    LOOP
        IF p_key IS NOT NULL THEN
            SELECT r.id, r.handle, (SELECT status FROM df.instances i WHERE i.id = r.id) INTO v_holder
            FROM df._runs r WHERE r.id = (SELECT df._holder(p_key, p_role, p_namespace, coalesce(v_tenant, '')));
            IF p_reuse_key AND v_holder.status NOT IN ('pending', 'running') THEN
                PERFORM df._free_key(v_holder.id, v_holder.handle);
            ELSIF FOUND THEN
                SELECT v_holder.id, false INTO id, created;
                RETURN;
            END IF;
        END IF;
        IF v_quiet IS NOT NULL AND v_debounce IS NULL THEN
            v_debounce := sha256(convert_to(
                concat(json_build_array(coalesce(p_workflow, p_graph::text), p_flow ->> 'debounce_per'), v_tenant), 'UTF8'));
            SELECT df._debounce(p_role, p_namespace, v_debounce, p_input, p_flow, v_quiet, v_max_wait), false INTO id, created;
            EXIT WHEN id IS NOT NULL;
        END IF;
        -- A conflict means that another start has just taken the key, or the same random id. The loop then looks again.
        INSERT INTO df._runs AS r (
            submitted_by, label, database, graph, input, workflow, key, attempts, trace, namespace, priority, turn,
            not_before, tags,
            tenant, search_path, keep_for, schedule
        ) VALUES (
            p_role, p_label, p_database, p_graph, p_input, p_workflow, p_key, p_attempts, p_trace, p_namespace,
            coalesce((p_flow ->> 'priority')::integer, 0), df._turn(p_flow),
            clock_timestamp() + CASE WHEN v_quiet IS NOT NULL THEN least(v_quiet, v_max_wait) END,
            nullif((p_flow ->> 'tags')::jsonb, '{}'),
            v_tenant, p_flow ->> 'search_path', make_interval(secs => (p_flow ->> 'keep_for')::double precision),
            p_flow ->> 'schedule'
        ) ON CONFLICT DO NOTHING RETURNING r.id, true INTO id, created;
        EXIT WHEN FOUND;
        PERFORM df._forget_graph(p_namespace, p_graph);
    END LOOP;
    IF created AND v_debounce IS NOT NULL THEN
        UPDATE df._debounces d SET instance_id = id WHERE (submitted_by, namespace, key) = (p_role, p_namespace, v_debounce);
    END IF;
END $$;

-- p_starts is an array of objects with input, label, key and flow. A `step` in one makes its run a child of that step's run.
CREATE OR REPLACE FUNCTION df._start_each(
    p_graph jsonb, p_starts json, p_reuse_key boolean, p_attempts integer, p_workflow text, p_trace text, p_namespace text,
    p_caller jsonb
) RETURNS json LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    s record;
    v_flow jsonb;
    v_parent df._runs;
    v_is_child boolean;
    v_run record;
    v_started json[];
BEGIN
    FOR s IN
        -- Sort by the debounce's value, so that two batches lock their runs in the same order and cannot deadlock.
        SELECT * FROM ROWS FROM (json_to_recordset(p_starts) AS (
            input json, label text, key text, flow jsonb, step json, announced json))
            WITH ORDINALITY s(input, label, key, flow, step, announced, n) ORDER BY flow ->> 'debounce_per', n
    LOOP
        IF s.step IS NOT NULL AND v_parent.id IS NULL THEN
            SELECT * INTO v_parent FROM df._runs WHERE id = s.step ->> 'run' AND namespace = p_namespace;
        END IF;
        -- A debounced run takes in other starters' starts, so it is no one's child.
        v_is_child := s.step IS NOT NULL AND v_parent.id IS NOT NULL AND s.flow -> 'debounce' IS NULL;
        v_flow := CASE WHEN v_is_child THEN df._inherit(s.flow, v_parent) ELSE coalesce(s.flow, '{}') END || p_caller;
        v_run := df._start_in(p_graph, s.label, NULL, s.input, s.key, p_reuse_key AND s.step IS NULL, p_attempts,
            p_workflow, p_trace,
                              p_namespace => p_namespace, p_flow => v_flow::json);
        IF v_run.created AND v_is_child THEN
            PERFORM df._link(v_run.id, df._handle(v_run.id), v_parent.handle, s.step);
        END IF;
        IF s.announced IS NOT NULL THEN
            PERFORM df._announce_task(v_run.id, df._handle(v_run.id), s.announced);
        END IF;
        v_started[s.n] := json_build_array(v_run.id, v_run.created);
    END LOOP;
    RETURN to_json(coalesce(v_started, '{}'));
END $$;

-- The clients' start. The first of p_starts may have a `caller`, for df._caller.
CREATE OR REPLACE FUNCTION df._start_many_in(
    p_graph jsonb, p_starts json, p_reuse_key boolean, p_attempts integer, p_workflow text, p_trace text,
    p_namespace text DEFAULT 'default'
) RETURNS json LANGUAGE sql
RETURN df._start_each(p_graph, p_starts, p_reuse_key, p_attempts, p_workflow, p_trace, p_namespace,
    df._caller(p_starts #> '{0,caller}'));

-- Unlike a builder, a start refuses an unknown node_type instead of taking it for SQL.
CREATE OR REPLACE FUNCTION df._root(p_fut text) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_graph jsonb := df._parse_object(p_fut);
BEGIN
    PERFORM df._require(p_fut IS NOT NULL, 'Invalid durable function: the graph is NULL, as is any graph built from a NULL');
    IF jsonb_typeof(v_graph -> 'node_type') IS DISTINCT FROM 'string' THEN
        RETURN df._operand(p_fut);
    ELSIF v_graph ->> 'node_type' <> ALL (df._node_types()) OR df._shape_problem(v_graph) IS NOT NULL THEN
        RAISE EXCEPTION 'Invalid durable function: %', df._node_problem(v_graph) USING ERRCODE = 'DF001';
    END IF;
    RETURN v_graph;
END $$;

CREATE OR REPLACE FUNCTION df._start_in_new_transaction(p_fut text, p_label text, p_database text, p_caller jsonb) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_schema regnamespace := (SELECT extnamespace FROM pg_extension WHERE extname = 'dblink');
    v_login text := (SELECT CASE WHEN rolcanlogin THEN rolname ELSE session_user END FROM pg_roles WHERE rolname = current_user);
    v_conninfo text;
    v_id text;
    v_detail text;
BEGIN
    PERFORM df._require(NOT df._in_workflow(), 'df.start() with transaction_mode ''new'' cannot be called inside a workflow');
    PERFORM df._require(v_schema IS NOT NULL,
        'transaction_mode ''new'' needs a second connection: run CREATE EXTENSION dblink, or use ''caller''');
    PERFORM df._flatten(df._root(p_fut));
    -- Later keywords win, so the setting can supply the host and password but not change who or where.
    SELECT format('port=%s %s %s', current_setting('port'), current_setting('pg_durable.dblink_options', true),
                  string_agg(format('%s=''%s''', keyword, regexp_replace(value, '([''\\])', '\\\1', 'g')), ' '))
    INTO v_conninfo FROM (VALUES ('dbname', current_database()::text), ('user', v_login)) o(keyword, value);
    IF has_parameter_privilege('unix_socket_directories', 'ALTER SYSTEM') THEN
        v_conninfo := format('host=''%s'' %s', trim(split_part(current_setting('unix_socket_directories'), ',', 1)), v_conninfo);
    END IF;
    EXECUTE format('SELECT id FROM %s.dblink($1, $2) AS started(id text)', v_schema) INTO v_id
    USING v_conninfo, format('SELECT id FROM df._start_in(%L, %L, %L, NULL, NULL, false, %s, NULL, NULL, %L, %L, %L)',
                             df._root(p_fut), p_label, p_database, df._default_attempts(), df._current_role(),
                             df._namespace(), p_caller);
    RETURN v_id;
EXCEPTION WHEN sqlclient_unable_to_establish_sqlconnection OR prohibited_sql_statement_attempted THEN
    GET STACKED DIAGNOSTICS v_detail = PG_EXCEPTION_DETAIL;
    RAISE EXCEPTION 'transaction_mode ''new'' could not log in through dblink: %', SQLERRM USING DETAIL = v_detail,
        HINT = 'Give the host and this role''s password: SET pg_durable.dblink_options = ''host=... password=...''';
END $$;

CREATE OR REPLACE FUNCTION df.start_with(
    fut text, input jsonb DEFAULT NULL, key text DEFAULT NULL, label text DEFAULT NULL,
    attempts integer DEFAULT NULL, database text DEFAULT NULL, workflow text DEFAULT NULL,
    reuse_key boolean DEFAULT false, priority integer DEFAULT 0, fair_by text DEFAULT NULL,
    debounce double precision DEFAULT NULL, debounce_per text DEFAULT NULL, max_wait double precision DEFAULT NULL,
    tags jsonb DEFAULT NULL
) RETURNS text LANGUAGE sql BEGIN ATOMIC
    SELECT df._require(coalesce(least(debounce, max_wait) >= 0, true), 'debounce and max_wait must be non-negative');
    SELECT df._require(debounce IS NOT NULL OR num_nonnulls(debounce_per, max_wait) = 0,
        'debounce_per and max_wait need debounce');
    SELECT df._check_value(json_build_object('data', input), 'the input');
    SELECT id FROM df._start_in(
        df._root(fut), label, database, json_build_object('data', input), key, reuse_key, attempts, workflow, NULL,
        p_flow => (df._caller() || jsonb_build_object(
            'priority', priority, 'fair_by', fair_by, 'debounce', debounce, 'debounce_per', debounce_per, 'max_wait', max_wait,
            'tags', tags))::json);
END;

CREATE OR REPLACE FUNCTION df.start(
    fut text, label text DEFAULT NULL, database text DEFAULT NULL, transaction_mode text DEFAULT 'caller'
) RETURNS text LANGUAGE sql
RETURN CASE lower(transaction_mode)
    WHEN 'caller' THEN df.start_with(fut, label => label, database => database)
    WHEN 'new' THEN df._start_in_new_transaction(fut, label, database, df._caller())
    ELSE df._require(false,
        format('invalid transaction_mode %s: use ''caller'' or ''new''', quote_nullable(transaction_mode)))::text
END;
