-- The tables. df.instances, df.nodes and df.vars have pg_durable's shape and are public; those
-- with a leading underscore belong to the engine.
--
-- Lock order, everywhere: an advance's advisory lock on its run, df.instances (a parent before its children),
-- df._runs, df._due, df._executions, df.nodes, df._streams. No engine row is locked while a node runs.
--
-- Every table has a primary key, without which a publication of it would refuse each DELETE.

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
    owner regrole NOT NULL,  -- By default it is df._current_role().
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
    status_details jsonb,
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

ALTER TABLE df.instances ADD CONSTRAINT instances_root_node_same_instance_fkey
    FOREIGN KEY (id, root_node) REFERENCES df.nodes DEFERRABLE INITIALLY DEFERRED;

-- Each graph that some run has. Nothing makes the digest unique, since a start would then wait for
-- another's open transaction.
CREATE TABLE df._graphs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest bytea NOT NULL,
    has_undo boolean NOT NULL,
    -- The queue on which all its runs have begun, with work of the default priority. New starts can then wait their turn
    -- there without an advance. It is NULL until a run has begun, and '' if runs begin in different ways. It is '*' if they begin
    -- by waiting for a limit, which a slot of any queue can deal with.
    queue text,
    graph jsonb NOT NULL,
    nodes jsonb NOT NULL,  -- as df._flatten gives them
    task_ids text[]  -- those that its tasks' signatures have
);
CREATE INDEX graphs_by_digest ON df._graphs (digest);

-- What the engine knows of a run beyond df.instances. Inserting a row here is what starts a run,
-- so rows written by hand into the public tables are never executed.
CREATE TABLE df._runs (
    id text PRIMARY KEY,
    submitted_by regrole NOT NULL,
    label text,
    database text,
    graph jsonb,  -- A start moves it to df._graphs. Runs from before schema version 3 keep it here.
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
    -- This rises with each advance. A worker may use its cached state for as long as it is unchanged.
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
    ended_at timestamptz,
    namespace text NOT NULL DEFAULT 'default',
    graph_id bigint,
    tags jsonb,
    is_paused boolean NOT NULL DEFAULT false,
    forked_from text,
    -- The least engine level that can run it. A worker of a lower level leaves it alone.
    level smallint NOT NULL DEFAULT 2,
    priority integer NOT NULL DEFAULT 0,
    turn bigint NOT NULL DEFAULT 0,  -- a hash of its fairness key, or 0
    not_before timestamptz,  -- if it is debounced
    edition uuid,  -- It changes with the input or the graph, so that workers read those again.
    -- The move that its next advance is to make: a graph and its workflow, an edition, and for a fork where it goes on from.
    upgrade jsonb,
    upgrade_refusal text,
    -- Where its parent started it.
    parent_node integer,
    parent_item integer[],
    -- Whose key it has: see df._caller. It is '' for no tenant. A run from before schema version 4 has NULL, and holds its key
    -- for all.
    tenant text,
    search_path text,  -- of its SQL nodes, unless that is their login's own
    is_detached boolean NOT NULL DEFAULT false,  -- A task of its parent started it, and no node waits for it.
    is_spared boolean NOT NULL DEFAULT false,  -- It is past the retention, and df._purge keeps it for its family's sake.
    -- For how long it is kept if it completes, in place of the retention, and then until when.
    keep_for interval,
    kept_until timestamptz,
    schedule text  -- the key of the one that started it, as in df._schedules
) WITH (fillfactor = 70);
CREATE INDEX runs_by_workflow ON df._runs (workflow, created_at DESC, id) WHERE workflow IS NOT NULL;
CREATE INDEX runs_by_failed_undo ON df._runs (created_at DESC, id) WHERE undo_failed;
CREATE UNIQUE INDEX runs_by_key ON df._runs (key, submitted_by, namespace, coalesce(tenant, '')) WHERE key IS NOT NULL;
CREATE INDEX runs_by_parent ON df._runs (parent_id) WHERE parent_id IS NOT NULL;
CREATE INDEX runs_by_graph ON df._runs (graph_id) WHERE graph_id IS NOT NULL;
CREATE INDEX runs_by_pause ON df._runs (created_at DESC, id) WHERE is_paused;
CREATE INDEX runs_by_original ON df._runs (forked_from) WHERE forked_from IS NOT NULL;
CREATE INDEX runs_by_schedule ON df._runs (schedule, created_at DESC, id) WHERE schedule IS NOT NULL;
CREATE INDEX runs_by_error ON df._runs ((error ->> 'type'), created_at DESC, id) WHERE error IS NOT NULL;
CREATE INDEX runs_by_end ON df._runs (namespace, is_spared, ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX runs_by_expiry ON df._runs (namespace, is_spared, kept_until) WHERE kept_until IS NOT NULL;

-- In the tables below, node is the number of a node in the order it was written (its id, in hex),
-- so a subtree is a range. item holds one index for each enclosing map, and generation one count
-- for each enclosing scope. They have no foreign keys, which would cost a lock with every step.

-- What the engine has derived from the step log. A run that completes keeps only what reports read.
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
    bound_at timestamptz,
    PRIMARY KEY (instance_id, node, item, name)
);

-- The step log: a row for each attempt, written with its verdict. A wait in a loop has one too, whose attempt is 0.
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
    input text,
    value json,
    passed_at double precision,  -- If its claim was passed on, the time at which the next node was entered.
    -- The step before it, if that had not been folded in. Node 0 is the start of the run.
    after_node integer,
    after_at timestamptz,
    PRIMARY KEY (instance_id, node, item, ended_at)
);

-- A run's large values, each once. The other tables hold a reference: see df._keep.
CREATE TABLE df._values (
    instance_id text NOT NULL,
    digest text NOT NULL,
    used_at timestamptz NOT NULL,
    value json NOT NULL,
    PRIMARY KEY (instance_id, digest)
);

CREATE TABLE df._signals (
    instance_id text NOT NULL,
    name text NOT NULL,
    id bigint GENERATED ALWAYS AS IDENTITY,
    data json NOT NULL,
    wake uuid NOT NULL DEFAULT gen_random_uuid(),  -- the due row that announces it
    sent_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    is_fleeting boolean NOT NULL DEFAULT false,  -- It is only for a node that is waiting now.
    PRIMARY KEY (instance_id, name, id)
);
CREATE UNIQUE INDEX signals_fleeting ON df._signals (instance_id, name) WHERE is_fleeting;

-- The first part of the order in which slots take rows. See df._first_in_order.
CREATE TYPE df._line AS ENUM ('advance', 'undo', 'under way', 'unsorted', 'new');

-- Whatever must happen next, written in the transaction that made it necessary. Its kind says what:
--
--   work     a SQL, HTTP or task node, which a slot claims and runs
--   limit    a structure that needs permits, which a slot takes to the gate
--   signal, child   a node that waits for one
--   errand   a small job of the engine's own: see functions/engine/errands.sql
--
-- The other kinds are events, for which a slot advances the run:
--
--   wake     a start, a signal or a cancel          outcome  the end of some work, or of a child
--   passed   steps that are not folded in yet       timer    a node's time, or its permits, have come
--   entry    a node that a pause has put off        stall    the run could not be advanced
--   resume, upgrade   those requests
--
-- sql/states.toml says what each state means, and lists the transitions.
CREATE TABLE df._due (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    instance_id text,  -- NULL for an errand, and for what has been abandoned
    namespace text NOT NULL,  -- This and the level are copied from its run.
    level smallint NOT NULL DEFAULT 1,
    kind text NOT NULL,
    state text NOT NULL,
    ready_at timestamptz NOT NULL DEFAULT clock_timestamp(),  -- from when it could be acted on
    due_at timestamptz,  -- when a relay makes it ready
    waiting_since timestamptz,  -- for a row that was made to wait for its time
    -- The transaction that wrote it, so that an idle relay can see that nothing is new.
    written_by xid8 NOT NULL DEFAULT pg_current_xact_id(),

    queue text NOT NULL DEFAULT '',  -- The slots that serve this queue may take it. If it is '', any slot may.
    line df._line NOT NULL DEFAULT 'advance',
    rank integer NOT NULL DEFAULT 0,  -- its run's priority
    priority smallint NOT NULL DEFAULT 0,  -- Celery's, negated for a broker that puts higher ones first
    turn bigint NOT NULL DEFAULT 0,

    -- The node that the row was made for. When a claim is passed on, `node` changes and this does not. So no indexed column
    -- changes, and PostgreSQL can update the row without touching an index.
    anchor integer,
    item integer[],
    race integer[],  -- the node and item of the outermost race that it is in
    deadline timestamptz,  -- of the nearest timeout, so that it holds while no slot is free
    is_undo boolean NOT NULL DEFAULT false,
    signal text,  -- the address that a node waits at; with a timeout, the row is its timer
    child_id text,

    sends integer NOT NULL DEFAULT 0,  -- how often it has been handed out with no result, for backing off
    lost_at timestamptz,  -- Its message may be lost if a marker that is sent after this time arrives first.
    is_opaque boolean NOT NULL DEFAULT false,  -- sent to a task that reports only by its links
    unknown_since timestamptz,
    attempt integer NOT NULL DEFAULT 1,
    retries integer NOT NULL DEFAULT 0,  -- Celery's count, which a task's own retries raise
    deaths integer NOT NULL DEFAULT 0,

    -- Its limits: see sql/functions/engine/limits.sql. It is {} for work that only runs inside a limited structure.
    limits json,
    holds bigint[],  -- the buckets in which it has a permit
    blocked_on bigint,  -- the bucket that it waits for
    limited_at timestamptz,  -- when it got its permits, or else was last woken

    worker uuid,
    pid integer,
    token uuid,  -- only this can record a verdict
    claimed_at timestamptz,
    progress json,  -- from current_step().progress()

    -- The last of its steps that no advance has folded in, and the bytes of their results.
    last_node integer,
    last_at timestamptz,
    size integer NOT NULL DEFAULT 0,

    task_id uuid,  -- Celery's. It is the row's id too, except while a claim is passed on.
    node integer,
    generation bigint[],
    stamp text,
    payload json,

    was_turned_away boolean NOT NULL DEFAULT false,  -- One of its buckets has called it while another was full.

    abandoned_by text,  -- the run that no longer waits for it: see functions/engine/abandoned.sql
    cost integer NOT NULL DEFAULT 1,  -- how many permits it needs of the bucket that it waits for
    emitted jsonb,  -- for a claim whose task has emitted: its last batch, and the offset of its first event in each stream

    CONSTRAINT due_state_chk CHECK (CASE state
        WHEN 'ready' THEN due_at IS NULL AND kind NOT IN ('signal', 'child')
        WHEN 'scheduled' THEN due_at IS NOT NULL
        WHEN 'dispatched' THEN due_at IS NOT NULL AND kind NOT IN ('work', 'limit', 'errand')
        WHEN 'parked' THEN due_at IS NULL
        WHEN 'blocked' THEN due_at IS NULL AND kind IN ('work', 'limit') AND blocked_on IS NOT NULL AND holds IS NULL
        WHEN 'holding' THEN due_at IS NULL AND kind = 'limit' AND holds IS NOT NULL
        WHEN 'awaiting signal' THEN due_at IS NULL AND kind = 'signal'
        WHEN 'awaiting child' THEN due_at IS NULL AND kind = 'child'
        WHEN 'claimed' THEN due_at IS NULL AND kind = 'work'
        WHEN 'sent' THEN kind = 'work' AND NOT is_opaque
        WHEN 'sending' THEN kind = 'work' AND is_opaque
        WHEN 'handed over' THEN due_at IS NOT NULL AND kind = 'work' AND is_opaque
        ELSE false END),
    CONSTRAINT due_kind_chk CHECK (kind IN (
        'work', 'limit', 'signal', 'child', 'errand', 'wake', 'outcome', 'passed', 'resume', 'timer', 'entry',
        'upgrade', 'stall')),
    CONSTRAINT due_token_chk CHECK ((token IS NOT NULL) = (state IN ('claimed', 'sending'))),
    CONSTRAINT due_owner_chk CHECK (num_nonnulls(instance_id, abandoned_by) = 1 OR instance_id IS NULL AND kind = 'errand')
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX due_in_order ON df._due (namespace, queue, line, rank, priority, turn DESC, ready_at) WHERE state = 'ready';
CREATE INDEX due_by_bucket ON df._due (blocked_on, state, is_undo DESC, rank, priority, turn DESC, line, ready_at)
    WHERE blocked_on IS NOT NULL OR holds IS NOT NULL;
CREATE INDEX due_by_time ON df._due (namespace, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX due_by_writer ON df._due (written_by) WHERE state <> 'claimed';
CREATE INDEX due_sent ON df._due (namespace, queue, lost_at) WHERE lost_at IS NOT NULL;
CREATE INDEX due_by_holder ON df._due (worker, pid) WHERE worker IS NOT NULL;
CREATE INDEX due_claimed ON df._due (instance_id, pid) WHERE state = 'claimed';
CREATE INDEX due_events ON df._due (instance_id, ready_at) WHERE kind NOT IN ('work', 'signal', 'child', 'limit');
CREATE INDEX due_by_node ON df._due (instance_id, anchor, item);
CREATE INDEX due_undecided ON df._due (instance_id, race) WHERE kind = 'outcome' AND race IS NOT NULL;
CREATE INDEX due_by_signal ON df._due (instance_id, signal, ready_at) WHERE signal IS NOT NULL;
CREATE INDEX due_abandoned ON df._due (abandoned_by, anchor, item) WHERE abandoned_by IS NOT NULL;
CREATE INDEX due_by_child ON df._due (child_id) WHERE child_id IS NOT NULL;

-- Who asks for work. Like the next type, it travels as JSON, so a new field changes no signature.
CREATE TYPE df._slot AS (
    token uuid,  -- for the claim that it may get
    worker uuid,
    pid integer,
    namespace text,
    level integer,
    queues text[],  -- in the order in which it is to serve them now
    favours_new boolean,  -- It is the turn of runs that have not begun.
    turns jsonb,  -- for each line and queue, the turn of the last row that its process took there
    is_in_test boolean  -- It is the test harness, which takes only the rows that its own transaction has written.
);

-- How a claim ends. See df._settle.
CREATE TYPE df._verdict AS (
    kind text,  -- succeed, fail, retry, release, send or hand_over
    error json,
    delay double precision,  -- until the work is tried again
    max_deaths integer,  -- given if what ran the work has died
    is_atomic boolean,  -- This is the statement's own transaction.
    is_racing boolean,
    is_followed boolean,  -- The caller will do what comes next: advance the run, or send the retry's message.
    holds_back double precision,  -- for how long a server wants no more requests
    passed_at double precision,  -- The claim is to pass to the next node, entered at this time.
    sent json  -- what an adopted task has sent: see df._record_sent
);

-- One limit, for one role, namespace and key. Its id is a hash of those, and the advisory lock that guards it.
CREATE TABLE df._buckets (
    id bigint PRIMARY KEY,
    namespace text NOT NULL,
    submitted_by regrole NOT NULL,
    name text NOT NULL,
    key text,
    handle uuid NOT NULL DEFAULT gen_random_uuid(),  -- as in df._runs
    -- The numbers that the workflow's code last gave.
    concurrency integer,
    rate_count integer,
    rate_period double precision,
    in_use integer NOT NULL DEFAULT 0,
    -- The starts within the last period. Those that are close together are counted at the time of the latest.
    permits integer NOT NULL DEFAULT 0,
    permit_times double precision[] NOT NULL DEFAULT '{}',
    permit_counts integer[] NOT NULL DEFAULT '{}',
    paused_until double precision,  -- by a Retry-After
    has_waiters boolean NOT NULL DEFAULT false,
    last_turn bigint,
    passed_over text[],  -- the needs of waiters that another of their buckets has just turned away
    look_at double precision,  -- when an errand is due to call its waiters
    -- A due row for which a permit is kept while it waits for another bucket: see df._admit.
    reserved_for uuid,
    reserved_until double precision,
    check_at timestamptz DEFAULT now(),  -- when to see whether it can be forgotten
    reserved_cost integer,
    unmet_cost integer NOT NULL DEFAULT 0  -- that of its first waiter, if there is some room, but not enough
) WITH (fillfactor = 50);
CREATE INDEX buckets_by_name ON df._buckets (submitted_by, namespace, name);
CREATE INDEX buckets_to_check ON df._buckets (namespace, check_at) WHERE key IS NOT NULL AND check_at IS NOT NULL;

-- The numbers given to df.set_limit. The key is '' for all of a limit's keys, and otherwise one key with '=' in front.
CREATE TABLE df._limit_settings (
    submitted_by regrole NOT NULL,
    namespace text NOT NULL,
    name text NOT NULL,
    key text NOT NULL,
    concurrency integer CHECK (concurrency >= 0),
    rate_count integer CHECK (rate_count >= 0),
    rate_period double precision CHECK (rate_period > 0 AND rate_period < 1e9),
    PRIMARY KEY (submitted_by, namespace, name, key)
);

-- The debounced runs that still take in further starts.
CREATE TABLE df._debounces (
    submitted_by regrole NOT NULL,
    namespace text NOT NULL,
    key bytea NOT NULL,
    instance_id text,
    latest timestamptz,  -- from max_wait
    PRIMARY KEY (submitted_by, namespace, key)
);
CREATE INDEX debounces_by_run ON df._debounces (instance_id);

-- One row for each start of a worker. Its claims are leased until expires_at.
CREATE TABLE df._workers (
    id uuid PRIMARY KEY,
    name text NOT NULL,
    tasks text[] NOT NULL,
    profile jsonb NOT NULL,
    expires_at timestamptz NOT NULL,
    namespace text NOT NULL DEFAULT 'default',
    level smallint NOT NULL DEFAULT 0,
    -- When its last heartbeat came, and on which session of which server. Behind a pooler there is no pid.
    beat_at timestamptz,
    backend_pid integer,
    server_started_at timestamptz,
    started_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    workflows jsonb,  -- by name, the digests of its definitions
    hooks jsonb  -- see df._start_hooks
);

CREATE TABLE df._markers (
    queue text NOT NULL,
    sent_at timestamptz NOT NULL,
    namespace text NOT NULL DEFAULT 'default',
    PRIMARY KEY (namespace, queue)
);

CREATE TABLE df._schedules (
    workflow text NOT NULL,
    last_tick timestamptz NOT NULL,
    last_run text,
    namespace text NOT NULL DEFAULT 'default',
    key text NOT NULL,
    submitted_by regrole NOT NULL DEFAULT 0,  -- 0 for a schedule in a workflow's code. Its key is the workflow's name.
    cron text,
    tz text,
    missed text NOT NULL DEFAULT 'latest' CHECK (missed IN ('latest', 'all', 'skip')),
    overlap text NOT NULL DEFAULT 'allow' CHECK (overlap IN ('allow', 'skip', 'wait')),
    input json,
    tags jsonb,
    is_paused boolean NOT NULL DEFAULT false,
    next_tick timestamptz,
    look_at timestamptz,  -- NULL for a schedule in code, since only the workers that have that code look at it
    problem text,
    -- As in df._runs. A tenant's key has the tenant in front: see df._schedule_key.
    tenant text,
    search_path text,
    PRIMARY KEY (namespace, submitted_by, key),
    -- Roles write these rows, and one that a worker could not read would hold up the others.
    CONSTRAINT schedules_readable_chk
        CHECK ((submitted_by = 0 OR cron IS NOT NULL) AND last_tick BETWEEN '2000-01-01 UTC' AND '9000-01-01 UTC')
);

-- The graphs that tasks have returned. Their nodes are numbered on from 10,001, each graph's in a range of its own.
CREATE TABLE df._returned (
    instance_id text NOT NULL,
    first integer NOT NULL,
    last integer NOT NULL,
    task integer NOT NULL,  -- with the next two, the execution that returned it
    item integer[] NOT NULL,
    generation bigint[] NOT NULL,
    has_undo boolean NOT NULL,
    graph text NOT NULL,
    mount json NOT NULL,  -- see Mount in pgdurable_celery/graph/plan.py
    PRIMARY KEY (instance_id, last)
);
CREATE INDEX returned_by_task ON df._returned (instance_id, task, item);

-- The keys of the signals that a run has been sent.
CREATE TABLE df._signal_keys (
    instance_id text NOT NULL,
    digest bytea NOT NULL,
    -- Keys from before schema version 4 lack these, and last as long as their run.
    namespace text,
    sent_at timestamptz,
    PRIMARY KEY (instance_id, digest)
);
CREATE INDEX signal_keys_by_age ON df._signal_keys (namespace, sent_at) WHERE sent_at IS NOT NULL;

-- The finished steps that a live run has in common with its forks or its original, and that one of them may have to undo.
CREATE TABLE df._shared_steps (
    step text NOT NULL,
    instance_id text NOT NULL,
    is_final boolean NOT NULL DEFAULT false,  -- Another of those runs has completed with it.
    PRIMARY KEY (step, instance_id)
);
CREATE INDEX shared_steps_by_run ON df._shared_steps (instance_id);

-- Each definition of a workflow that some worker has. df._workers says which.
CREATE TABLE df._workflows (
    digest text PRIMARY KEY,
    graph jsonb NOT NULL,
    settings jsonb NOT NULL,
    kinds text[] NOT NULL,  -- of its nodes and its children's
    published_at timestamptz NOT NULL DEFAULT now()
);

-- A row for each tag of each run, in the order of a list. An index of the JSON would not serve under row-level security.
CREATE TABLE df._tags (
    tag uuid NOT NULL,  -- see df._tag
    created_at timestamptz NOT NULL,
    instance_id text NOT NULL,
    submitted_by regrole NOT NULL,
    PRIMARY KEY (tag, created_at, instance_id)
);

-- What is left to do of a delete: a run that has yet to end, or else task ids for the result backend to forget.
CREATE TABLE df._erasures (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    namespace text NOT NULL,
    instance_id text,
    task_ids text[]
);
CREATE INDEX workers_with_hooks ON df._workers (namespace) WHERE hooks IS NOT NULL;
CREATE INDEX schedules_by_time ON df._schedules (namespace, look_at) WHERE look_at IS NOT NULL;

-- The Celery ids of a run's tasks, where its caller has chosen them, and the messages of adopted calls.
CREATE TABLE df._tasks (
    instance_id text NOT NULL,
    key bigint NOT NULL,  -- A node finds its message by this. It is negative for an id with no message.
    task_id text,  -- NULL for the engine's own steps
    -- It is `owed` if its run has ended without it, and the result backend has yet to hear of that. One that is `announced`
    -- has been shown to the publish handlers, and is to be sent: see pgdurable_celery/context.py.
    state text NOT NULL CHECK (state IN ('expected', 'sent', 'ended', 'owed', 'announced')),
    message text,  -- see pgdurable_celery/adoption/messages.py
    chord bigint,  -- with the next, the key of the step that closes its chord, and what it has reported to that
    parts text,
    PRIMARY KEY (instance_id, key)
) WITH (fillfactor = 90);
CREATE INDEX tasks_by_id ON df._tasks (task_id) WHERE task_id IS NOT NULL;
CREATE INDEX tasks_by_chord ON df._tasks (instance_id, chord) WHERE chord IS NOT NULL;
CREATE INDEX tasks_owed ON df._tasks (instance_id) WHERE state IN ('owed', 'announced');

-- The task ids that have been revoked. No id is unique here, so that a revoke never waits for another's transaction.
CREATE TABLE df._revoked (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    task_id text NOT NULL,
    namespace text NOT NULL,
    submitted_by regrole NOT NULL,
    revoked_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX revoked_by_id ON df._revoked (task_id);

-- A run's streams. Locking a row here, after any due row, makes its events commit in the order of their offsets.
CREATE TABLE df._streams (
    instance_id text NOT NULL,
    name text NOT NULL,  -- An answer to an ask is a stream too: see df._answer_stream.
    namespace text NOT NULL,
    last bigint NOT NULL,
    written_by xid8 NOT NULL DEFAULT pg_current_xact_id(),  -- so that idle readers can see that nothing is new
    oldest_at timestamptz DEFAULT now(),  -- of the events that it still has
    PRIMARY KEY (instance_id, name)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX streams_by_writer ON df._streams (written_by);
CREATE INDEX streams_by_age ON df._streams (namespace, oldest_at) WHERE oldest_at IS NOT NULL;

CREATE TABLE df._stream_events (
    instance_id text NOT NULL,
    name text NOT NULL,
    "offset" bigint NOT NULL,
    attempt bigint NOT NULL,  -- the offset of the first event of the attempt that emitted it
    node integer NOT NULL,
    item integer[] NOT NULL,
    emitted_at timestamptz NOT NULL DEFAULT now(),
    superseded text CHECK (superseded IN ('retried', 'failed', 'stopped')),  -- It says why its attempt was given up.
    value json NOT NULL,
    PRIMARY KEY (instance_id, name, "offset")
);

-- Counters for the metrics. Sequences, because rows would be locked until each commit.
CREATE SEQUENCE df._retries;
CREATE SEQUENCE df._lost_claims;
CREATE SEQUENCE df._lost_messages;
CREATE SEQUENCE df._loop_failures;
