-- The tables. df.instances, df.nodes and df.vars have pg_durable's shape and are public; those
-- with a leading underscore belong to the engine.
--
-- Lock order, everywhere: df.instances (a parent before its children), df._runs, df._due,
-- df._executions, df.nodes. No engine row is locked while a node runs.

CREATE SCHEMA IF NOT EXISTS df;

CREATE TABLE df._migrations (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

-- One row, for hosts on which pg_durable.max_retries cannot be set.
CREATE TABLE df.settings (
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    max_retries integer NOT NULL DEFAULT 3 CHECK (max_retries BETWEEN 1 AND 100)
);
INSERT INTO df.settings DEFAULT VALUES;

CREATE TABLE df.vars (
    name text NOT NULL,
    value text,
    owner regrole NOT NULL DEFAULT quote_ident(current_user)::regrole,
    PRIMARY KEY (owner, name)
);

CREATE TABLE df.instances (
    id varchar(8) PRIMARY KEY,
    label text,
    root_node varchar(8) NOT NULL,
    status text DEFAULT 'pending',
    submitted_by regrole NOT NULL,
    database text,
    created_at timestamptz DEFAULT now(),
    updated_at timestamptz DEFAULT now(),
    completed_at timestamptz,
    CONSTRAINT instances_id_format_chk CHECK (id ~ '^[0-9a-f]{8}$'),
    CONSTRAINT instances_root_node_format_chk CHECK (root_node ~ '^[0-9a-f]{8}$'),
    CONSTRAINT instances_status_chk
        CHECK (status = ANY ('{pending,running,completed,failed,cancelled}')),
    CONSTRAINT instances_identity_key UNIQUE (id, submitted_by)
);
CREATE INDEX instances_newest ON df.instances (created_at DESC, id);
CREATE INDEX instances_by_status ON df.instances (status, created_at DESC, id);
CREATE INDEX instances_by_label ON df.instances (label, created_at DESC, id) WHERE label IS NOT NULL;

CREATE FUNCTION df._node_types() RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN ARRAY['SQL', 'THEN', 'IF', 'JOIN', 'LOOP', 'BREAK', 'RACE', 'SLEEP', 'WAIT_SCHEDULE', 'HTTP',
             'HTTP_MULTIPART', 'SIGNAL', 'TASK', 'FAIL', 'VALUE', 'MAP', 'CHILD', 'TIMEOUT', 'CATCH',
             'COMPENSATE'];

-- Whether a node has the children and the query that its type calls for.
CREATE FUNCTION df._is_well_formed(p_type text, p_left boolean, p_right boolean, p_query boolean)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN p_type IN ('THEN', 'RACE') THEN p_left AND p_right AND NOT p_query
    WHEN p_type IN ('CATCH', 'COMPENSATE') THEN p_left AND p_right
    WHEN p_type = 'JOIN' THEN p_left AND (p_right OR p_query)
    WHEN p_type = 'IF' THEN p_left AND p_query
    WHEN p_type = 'LOOP' THEN p_left AND NOT p_right
    WHEN p_type IN ('MAP', 'TIMEOUT') THEN p_left AND NOT p_right AND p_query
    ELSE p_query AND NOT p_left AND NOT p_right
END;

-- One row for each node as written, showing its latest execution.
CREATE TABLE df.nodes (
    id varchar(8) NOT NULL,
    instance_id varchar(8) NOT NULL,
    node_type text NOT NULL,
    query text,
    result_name text,
    left_node varchar(8),
    right_node varchar(8),
    status text DEFAULT 'pending',
    result jsonb,
    error text,
    submitted_by regrole NOT NULL,
    database text,
    created_at timestamptz DEFAULT now(),
    updated_at timestamptz DEFAULT now(),
    PRIMARY KEY (instance_id, id),
    CONSTRAINT nodes_status_chk CHECK (status = ANY ('{pending,running,completed,failed}')),
    CONSTRAINT nodes_result_status_chk CHECK (result IS NULL OR status = ANY ('{completed,failed}')),
    CONSTRAINT nodes_left_node_same_instance_fkey FOREIGN KEY (instance_id, left_node)
        REFERENCES df.nodes DEFERRABLE INITIALLY DEFERRED,
    CONSTRAINT nodes_right_node_same_instance_fkey FOREIGN KEY (instance_id, right_node)
        REFERENCES df.nodes DEFERRABLE INITIALLY DEFERRED,
    CONSTRAINT nodes_instance_identity_fkey FOREIGN KEY (instance_id, submitted_by)
        REFERENCES df.instances (id, submitted_by) ON DELETE CASCADE DEFERRABLE INITIALLY DEFERRED
) WITH (fillfactor = 35);  -- A stamp and a result double a row, which should stay on its page.
-- Without these, the foreign keys read all of a run's nodes for each one that is deleted.
CREATE INDEX nodes_by_left ON df.nodes (instance_id, left_node) WHERE left_node IS NOT NULL;
CREATE INDEX nodes_by_right ON df.nodes (instance_id, right_node) WHERE right_node IS NOT NULL;

-- Not a CHECK, which PostgreSQL would parse anew for every step's update.
CREATE FUNCTION df._check_node() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM unnest(ARRAY[NEW.id, NEW.instance_id, NEW.left_node, NEW.right_node]) id WHERE id !~ '^[0-9a-f]{8}$')
       OR NEW.result_name !~ '^[A-Za-z_][A-Za-z0-9_]*$' OR NEW.node_type <> ALL (df._node_types())
       OR NOT df._is_well_formed(NEW.node_type, NEW.left_node IS NOT NULL, NEW.right_node IS NOT NULL, NEW.query IS NOT NULL)
    THEN
        RAISE check_violation USING CONSTRAINT = 'nodes_structure_chk',
            MESSAGE = 'new row for relation "nodes" violates check constraint "nodes_structure_chk"',
            HINT = 'Ids are 8 hex digits, a name is an identifier, and children and query must fit the node_type.';
    END IF;
    RETURN NEW;
END $$;

-- A start's own rows, which come from a trigger of the owner's, have been checked by df._flatten.
CREATE TRIGGER check_node BEFORE INSERT ON df.nodes FOR EACH ROW
WHEN (pg_trigger_depth() = 0 OR row_security_active('df.nodes'::regclass)) EXECUTE FUNCTION df._check_node();

ALTER TABLE df.instances ADD CONSTRAINT instances_root_node_same_instance_fkey
    FOREIGN KEY (id, root_node) REFERENCES df.nodes DEFERRABLE INITIALLY DEFERRED;

-- What the engine knows of a run beyond df.instances. Inserting a row here is what starts a run,
-- so rows written by hand into the public tables are never executed.
CREATE TABLE df._runs (
    id text PRIMARY KEY,
    submitted_by regrole NOT NULL,
    label text,
    database text,
    graph jsonb NOT NULL,
    input json,
    vars jsonb,
    workflow text,
    key text,
    attempts integer,
    parent_id text,
    trace text,  -- a W3C traceparent
    -- A definer function cannot see who called it. Showing the handle, which row-level security
    -- hides from other roles, proves the caller's right to the run.
    handle uuid NOT NULL DEFAULT gen_random_uuid(),
    started_by xid8,
    -- Rises with each advance; a worker's cached state is good while it stands.
    version bigint NOT NULL DEFAULT 0,
    resumes integer NOT NULL DEFAULT 0,
    has_undo boolean NOT NULL DEFAULT false,
    progress json,
    cancel_reason text,
    cancelled_by xid8,
    result json,
    error json,
    undo_failed boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT now(),  -- as in df.instances, for the indexes below
    ended_at timestamptz
) WITH (fillfactor = 70);
CREATE INDEX runs_by_workflow ON df._runs (workflow, created_at DESC, id) WHERE workflow IS NOT NULL;
CREATE INDEX runs_by_failed_undo ON df._runs (created_at DESC, id) WHERE undo_failed;
CREATE UNIQUE INDEX runs_by_key ON df._runs (key, submitted_by) WHERE key IS NOT NULL;
CREATE INDEX runs_by_parent ON df._runs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX runs_by_end ON df._runs (ended_at) WHERE ended_at IS NOT NULL;

-- In the tables below, node is the number of a node in the order it was written (its id, in hex),
-- so a subtree is a range. item holds one index for each enclosing map, and generation one count
-- for each enclosing scope. They have no foreign keys, which would cost a lock with every step.

CREATE TABLE df._executions (
    instance_id text NOT NULL,
    node integer NOT NULL,
    item integer[] NOT NULL,
    generation bigint[] NOT NULL,
    stamp text NOT NULL,
    status text NOT NULL,
    value json,
    error json,
    progress json NOT NULL,
    PRIMARY KEY (instance_id, node, item)
) WITH (fillfactor = 70);

-- Named results. A binding is good only in the generation that made it.
CREATE TABLE df._bindings (
    instance_id text NOT NULL,
    node integer NOT NULL,
    item integer[] NOT NULL,
    name text NOT NULL,
    generation bigint[] NOT NULL,
    value json NOT NULL,
    PRIMARY KEY (instance_id, node, item, name)
);

CREATE TABLE df._attempts (
    instance_id text NOT NULL,
    node integer NOT NULL,
    item integer[] NOT NULL,
    generation bigint[] NOT NULL,
    stamp text NOT NULL,
    attempt integer NOT NULL,
    task_id uuid NOT NULL,
    worker text,
    started_at timestamptz,
    ended_at timestamptz NOT NULL,
    error json,
    at_least_once boolean NOT NULL,
    input text
);
CREATE INDEX attempts_by_node ON df._attempts (instance_id, node, item);

CREATE TABLE df._signals (
    instance_id text NOT NULL,
    name text NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    data json NOT NULL,
    wake uuid NOT NULL DEFAULT gen_random_uuid(),  -- the due row that announces it
    sent_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (instance_id, name, id)
);

-- Whatever must happen next, written in the transaction that made it necessary.
--
--   due_at     from then on a coordinator of the run takes the row
--   queue      a message that will lead to the row is on this queue; without one, the relay sends it
--   lost_at    a marker sent down that queue after this time finds the message lost
--   pooled_at  the work has no message of its own, and any lane of the run may claim it
--   token      an attempt is running, and only this token can record its outcome
CREATE TABLE df._due (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),  -- for work, the id of its Celery task
    instance_id text NOT NULL,
    kind text NOT NULL,  -- wake, resume, timer, signal, work, outcome or child
    node integer,
    item integer[],
    generation bigint[],
    stamp text,
    payload json,
    signal text,  -- the name that a node waits for; with a timeout, the row is its timer
    due_at timestamptz,
    queue text,
    lost_at timestamptz,
    pooled_at timestamptz,
    sends integer NOT NULL DEFAULT 0,
    deadline timestamptz,  -- of the nearest timeout, so that it holds while no slot is free
    is_undo boolean NOT NULL DEFAULT false,
    race integer[],  -- the node and item of the outermost race that this work is in
    wins int4range,  -- the nodes of the race that this work's outcome ends
    is_opaque boolean NOT NULL DEFAULT false,  -- handed to a task that reports only by its links
    opaque_queue text,
    ready_at timestamptz NOT NULL DEFAULT clock_timestamp(),  -- from when work could run; it keeps a lane's place once pooled_at is cleared
    attempt integer NOT NULL DEFAULT 1,
    retries integer NOT NULL DEFAULT 0,  -- Celery's count, which a task's own retries raise
    deaths integer NOT NULL DEFAULT 0,
    unknown_since timestamptz,
    token uuid,
    worker uuid,
    pid integer,
    claimed_at timestamptz,
    child_id text
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX due_by_run ON df._due (instance_id, due_at);
CREATE INDEX due_unsent ON df._due (due_at) WHERE queue IS NULL AND due_at IS NOT NULL;
CREATE INDEX due_sent ON df._due (queue, lost_at) WHERE queue IS NOT NULL;
CREATE INDEX due_claimed ON df._due (token) WHERE token IS NOT NULL;
CREATE INDEX due_pooled ON df._due (instance_id, pooled_at, item, node) WHERE pooled_at IS NOT NULL;
CREATE INDEX due_by_node ON df._due (instance_id, node, item) WHERE node IS NOT NULL;
CREATE INDEX due_winners ON df._due (instance_id, race) WHERE kind = 'outcome' AND wins IS NOT NULL;
CREATE INDEX due_by_signal ON df._due (instance_id, signal, ready_at) WHERE signal IS NOT NULL;
CREATE INDEX due_by_child ON df._due (child_id) WHERE child_id IS NOT NULL;

-- One row for each start of a worker. Its claims are leased until expires_at.
CREATE TABLE df._workers (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    tasks text[] NOT NULL,
    profile jsonb NOT NULL,
    expires_at timestamptz NOT NULL
);

CREATE TABLE df._markers (
    queue text PRIMARY KEY,
    sent_at timestamptz NOT NULL
);

CREATE TABLE df._schedules (
    workflow text PRIMARY KEY,
    last_tick timestamptz NOT NULL,
    last_run text
);

-- Counters for the metrics. Sequences, because rows would be locked until each commit.
CREATE SEQUENCE df._retries;
CREATE SEQUENCE df._lost_claims;
CREATE SEQUENCE df._lost_messages;
CREATE SEQUENCE df._loop_failures;

CREATE FUNCTION df._schema_version() RETURNS integer
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT max(version) FROM df._migrations);

CREATE FUNCTION df._current_role() RETURNS regrole LANGUAGE sql STABLE
RETURN quote_ident(current_user)::regrole;

CREATE FUNCTION df._node_id(p_node bigint) RETURNS text LANGUAGE sql IMMUTABLE
RETURN lpad(to_hex(p_node), 8, '0');

-- Deleting an instance, by retention or by hand, deletes all that the engine kept for it.
CREATE FUNCTION df._on_instances_deleted() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_ids text[] := ARRAY(SELECT id FROM deleted);
BEGIN
    UPDATE df._runs SET ended_at = now(), error = '{"type": "Deleted", "message": "it was deleted"}'
    WHERE id = ANY (v_ids) AND ended_at IS NULL;
    IF FOUND THEN
        PERFORM df._report_to_parents(id) FROM unnest(v_ids) id;
    END IF;
    DELETE FROM df._runs WHERE id = ANY (v_ids);
    DELETE FROM df._due WHERE instance_id = ANY (v_ids);
    DELETE FROM df._executions WHERE instance_id = ANY (v_ids);
    DELETE FROM df._bindings WHERE instance_id = ANY (v_ids);
    DELETE FROM df._attempts WHERE instance_id = ANY (v_ids);
    DELETE FROM df._signals WHERE instance_id = ANY (v_ids);
    RETURN NULL;
END $$;

CREATE TRIGGER deleted AFTER DELETE ON df.instances REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION df._on_instances_deleted();
