-- From version 2 to 3. The files of sql/functions follow, in the same transaction.

DROP INDEX df.attempts_by_node, df.runs_by_key, df.runs_by_end;
ALTER TABLE df._attempts ADD CONSTRAINT _attempts_pkey PRIMARY KEY USING INDEX new_attempts_key;
ALTER INDEX df.new_runs_by_key RENAME TO runs_by_key;
ALTER INDEX df.new_runs_by_pause RENAME TO runs_by_pause;
ALTER INDEX df.new_runs_by_original RENAME TO runs_by_original;
ALTER INDEX df.new_runs_by_error RENAME TO runs_by_error;
ALTER INDEX df.new_runs_by_end RENAME TO runs_by_end;
ALTER INDEX df.new_runs_by_graph RENAME TO runs_by_graph;

ALTER TABLE df._runs ADD COLUMN level smallint NOT NULL DEFAULT 1, ALTER COLUMN graph DROP NOT NULL,
    ADD COLUMN priority integer NOT NULL DEFAULT 0, ADD COLUMN turn bigint NOT NULL DEFAULT 0, ADD COLUMN not_before timestamptz,
    ADD COLUMN edition uuid, ADD COLUMN upgrade jsonb, ADD COLUMN upgrade_refusal text,
    ADD COLUMN parent_node integer, ADD COLUMN parent_item integer[];
GRANT INSERT (namespace, priority, turn, not_before) ON df._runs TO PUBLIC;

ALTER TABLE df._attempts
    ADD COLUMN value json, ADD COLUMN passed_at double precision, ADD COLUMN after_node integer, ADD COLUMN after_at timestamptz;
ALTER TABLE df._workers
    ADD COLUMN namespace text NOT NULL DEFAULT 'default', ADD COLUMN level smallint NOT NULL DEFAULT 0,
    ADD COLUMN beat_at timestamptz, ADD COLUMN backend_pid integer, ADD COLUMN server_started_at timestamptz,
    ADD COLUMN started_at timestamptz NOT NULL DEFAULT clock_timestamp(), ADD COLUMN workflows jsonb, ADD COLUMN hooks jsonb;
ALTER TABLE df._bindings ADD COLUMN bound_at timestamptz;
ALTER TABLE df._markers
    ADD COLUMN namespace text NOT NULL DEFAULT 'default', DROP CONSTRAINT _markers_pkey, ADD PRIMARY KEY (namespace, queue);
ALTER TABLE df._schedules
    ADD COLUMN namespace text NOT NULL DEFAULT 'default', DROP CONSTRAINT _schedules_pkey,
    ADD COLUMN key text,
    ADD COLUMN submitted_by regrole NOT NULL DEFAULT 0,
    ADD COLUMN cron text,
    ADD COLUMN tz text,
    ADD COLUMN missed text NOT NULL DEFAULT 'latest' CHECK (missed IN ('latest', 'all', 'skip')),
    ADD COLUMN overlap text NOT NULL DEFAULT 'allow' CHECK (overlap IN ('allow', 'skip', 'wait')),
    ADD COLUMN input json,
    ADD COLUMN tags jsonb,
    ADD COLUMN is_paused boolean NOT NULL DEFAULT false,
    ADD COLUMN next_tick timestamptz,
    ADD COLUMN look_at timestamptz,
    ADD COLUMN problem text;
UPDATE df._schedules SET key = workflow;
ALTER TABLE df._schedules ADD PRIMARY KEY (namespace, submitted_by, key),
    ADD CONSTRAINT schedules_readable_chk CHECK ((submitted_by = 0 OR cron IS NOT NULL) AND last_tick BETWEEN '2000-01-01 UTC' AND '9000-01-01 UTC');

-- This function depends on what is dropped below. It is emptied and not dropped, because users' objects may depend on it.
CREATE OR REPLACE FUNCTION df.node_waits(instance_id text)
RETURNS TABLE (node_id text, item integer[], waits_for text, detail text, until timestamptz, since timestamptz, task_id uuid, input text)
LANGUAGE sql AS 'SELECT NULL, NULL::integer[], NULL, NULL, now(), now(), NULL::uuid, NULL';

-- df.start_with gets more arguments. The old function is renamed and not dropped, so users' objects that depend on it still work.
ALTER FUNCTION df.start_with RENAME TO _start_with;

-- Those that have gone, or whose signatures change.
DROP FUNCTION
    df._waits, df._wake, df._flatten, df._epoch, df._lock_run, df._save, df._abandon, df._write_advance, df._write_executions,
    df._is_wanted, df._pin_run, df._claim, df._seize, df._log_attempt, df._refuse_outcome, df._fail_work, df._lost_at,
    df._record_and_save, df._take_pooled, df._record_and_take, df._leave_to_relay, df._relay, df._take_markers,
    df._marker_arrived, df._fleet_slots, df._is_served, df._lock_schedule, df._pass_tick, df._purge, df._health;
ALTER FUNCTION df._marker RENAME TO _symbol;

CREATE TEMP TABLE old_due ON COMMIT DROP AS SELECT * FROM df._due;
DROP TABLE df._due;

CREATE TABLE df._graphs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    digest bytea NOT NULL,
    has_undo boolean NOT NULL,
    queue text,
    graph jsonb NOT NULL,
    nodes jsonb NOT NULL
);
CREATE INDEX graphs_by_digest ON df._graphs (digest);

CREATE TABLE df._values (
    instance_id text NOT NULL,
    digest text NOT NULL,
    used_at timestamptz NOT NULL,
    value json NOT NULL,
    PRIMARY KEY (instance_id, digest)
);

CREATE TYPE df._line AS ENUM ('advance', 'undo', 'under way', 'unsorted', 'new');

CREATE TABLE df._due (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    instance_id text NOT NULL,
    namespace text NOT NULL,
    level smallint NOT NULL DEFAULT 1,
    kind text NOT NULL,
    state text NOT NULL,
    ready_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    due_at timestamptz,
    waiting_since timestamptz,
    written_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    queue text NOT NULL DEFAULT '',
    line df._line NOT NULL DEFAULT 'advance',
    rank integer NOT NULL DEFAULT 0,
    priority smallint NOT NULL DEFAULT 0,
    turn bigint NOT NULL DEFAULT 0,
    anchor integer,
    item integer[],
    race integer[],
    deadline timestamptz,
    is_undo boolean NOT NULL DEFAULT false,
    signal text,
    child_id text,
    sends integer NOT NULL DEFAULT 0,
    lost_at timestamptz,
    is_opaque boolean NOT NULL DEFAULT false,
    unknown_since timestamptz,
    attempt integer NOT NULL DEFAULT 1,
    retries integer NOT NULL DEFAULT 0,
    deaths integer NOT NULL DEFAULT 0,
  
    limits json,
    holds bigint[],
    blocked_on bigint,
    limited_at timestamptz,
    worker uuid,
    pid integer,
    token uuid,
    claimed_at timestamptz,
    progress json,
    last_node integer,
    last_at timestamptz,
    size integer NOT NULL DEFAULT 0,
    task_id uuid,
    node integer,
    generation bigint[],
    stamp text,
    payload json,
    CONSTRAINT due_state_chk CHECK (CASE state
        WHEN 'claimed' THEN token IS NOT NULL WHEN 'sent' THEN true
        WHEN 'ready' THEN token IS NULL WHEN 'waiting' THEN token IS NULL ELSE false END)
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
CREATE INDEX due_by_child ON df._due (child_id) WHERE child_id IS NOT NULL;

CREATE TYPE df._slot AS (
    token uuid,
    worker uuid,
    pid integer,
    namespace text,
    level integer,
    queues text[],
    favours_new boolean,
    turns jsonb
);

CREATE TYPE df._verdict AS (
    kind text,
    error json,
    delay double precision,
    max_deaths integer,
    is_atomic boolean,
    is_racing boolean,
    is_followed boolean,
    holds_back double precision,
    passed_at double precision
);

CREATE TABLE df._buckets (
    id bigint PRIMARY KEY,
    namespace text NOT NULL,
    submitted_by regrole NOT NULL,
    name text NOT NULL,
    key text,
    handle uuid NOT NULL DEFAULT gen_random_uuid(),
  
    concurrency integer,
    rate_count integer,
    rate_period double precision,
    in_use integer NOT NULL DEFAULT 0,
  
    permits integer NOT NULL DEFAULT 0,
    permit_times double precision[] NOT NULL DEFAULT '{}',
    permit_counts integer[] NOT NULL DEFAULT '{}',
    paused_until double precision,
    has_waiters boolean NOT NULL DEFAULT false,
    last_turn bigint,
    passed_over text[],
    look_at double precision
) WITH (fillfactor = 50);
CREATE INDEX buckets_by_name ON df._buckets (submitted_by, namespace, name);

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

CREATE TABLE df._debounces (
    submitted_by regrole NOT NULL,
    namespace text NOT NULL,
    key bytea NOT NULL,
    instance_id text,
    latest timestamptz,
    PRIMARY KEY (submitted_by, namespace, key)
);
CREATE INDEX debounces_by_run ON df._debounces (instance_id);

ALTER TABLE df._buckets ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._limit_settings ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._debounces ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._buckets FOR SELECT USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df._limit_settings USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df._debounces USING (submitted_by = (SELECT df._current_role()))
WITH CHECK (submitted_by = df._current_role() AND (instance_id IS NULL OR (SELECT true FROM df._runs WHERE id = instance_id)));
GRANT SELECT ON df._buckets TO PUBLIC;
GRANT SELECT, INSERT, UPDATE, DELETE ON df._limit_settings, df._debounces TO PUBLIC;

ALTER TABLE df._due ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._graphs ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._values ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._values FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
GRANT SELECT ON df._values TO PUBLIC;

CREATE TABLE df._returned (
    instance_id text NOT NULL,
    first integer NOT NULL,
    last integer NOT NULL,
    task integer NOT NULL,
    item integer[] NOT NULL,
    generation bigint[] NOT NULL,
    has_undo boolean NOT NULL,
    graph text NOT NULL,
    mount json NOT NULL,
    PRIMARY KEY (instance_id, last)
);
CREATE INDEX returned_by_task ON df._returned (instance_id, task, item);
CREATE TABLE df._signal_keys (
    instance_id text NOT NULL,
    digest bytea NOT NULL,
    PRIMARY KEY (instance_id, digest)
);
CREATE TABLE df._workflows (
    digest text PRIMARY KEY,
    graph jsonb NOT NULL,
    settings jsonb NOT NULL,
    kinds text[] NOT NULL,
    published_at timestamptz NOT NULL DEFAULT now()
);

ALTER TABLE df._returned ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._signal_keys ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._workflows ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._bindings FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY usable ON df._workflows FOR SELECT USING (
    (NOT 'TASK' = ANY (kinds) OR has_function_privilege('df.task(text, jsonb, jsonb, jsonb)', 'EXECUTE'))
    AND (NOT kinds && '{HTTP,HTTP_MULTIPART}' OR has_function_privilege('df.http(text, text, text, jsonb, integer)', 'EXECUTE')));
GRANT SELECT ON df._bindings, df._workflows TO PUBLIC;

CREATE TABLE df._tags (
    tag uuid NOT NULL,
    created_at timestamptz NOT NULL,
    instance_id text NOT NULL,
    submitted_by regrole NOT NULL,
    PRIMARY KEY (tag, created_at, instance_id)
);
CREATE TABLE df._erasures (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    namespace text NOT NULL,
    instance_id text,
    task_ids uuid[]
);
CREATE INDEX workers_with_hooks ON df._workers (namespace) WHERE hooks IS NOT NULL;
CREATE INDEX schedules_by_time ON df._schedules (namespace, look_at) WHERE look_at IS NOT NULL;

ALTER TABLE df._tags ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._erasures ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._tags FOR SELECT USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df._schedules USING (submitted_by = (SELECT df._current_role()));
GRANT SELECT ON df._tags TO PUBLIC;
GRANT INSERT (tags) ON df._runs TO PUBLIC;
GRANT SELECT, INSERT, UPDATE, DELETE ON df._schedules TO PUBLIC;

-- Claims stand, and so do messages that only a link will report on or that wait out a task's own retry.
-- All other work is handed out anew, by any slot, so a message that it still has is one more way to reach it.
INSERT INTO df._due (
    id, instance_id, namespace, kind, state, ready_at, due_at, queue, line, anchor, item, race, deadline, is_undo, signal,
    child_id, lost_at, is_opaque, unknown_since, attempt, retries, deaths, worker, pid, token, claimed_at, task_id, node,
    generation, stamp, payload, waiting_since
)
SELECT id, instance_id, 'default', kind, state,
       CASE WHEN kind = 'work' THEN ready_at ELSE coalesce(due_at, ready_at) END,
       CASE WHEN state = 'sent' AND is_opaque OR state = 'waiting' AND kind <> 'work' THEN due_at
            WHEN state = 'waiting' THEN greatest(due_at, ready_at) END,
       CASE WHEN state = 'sent' THEN coalesce(opaque_queue, queue, '') ELSE '' END,
       CASE WHEN kind <> 'work' THEN 'advance' WHEN is_undo THEN 'undo' ELSE 'under way' END::df._line,
       node, item, race, deadline, is_undo, signal, child_id, CASE WHEN state = 'sent' AND NOT is_opaque THEN lost_at END,
       is_opaque, unknown_since, attempt, retries, deaths, CASE WHEN state = 'claimed' THEN worker END, pid, token, claimed_at,
       CASE WHEN kind = 'work' THEN id END, node, generation, stamp,
       -- As text, since jsonb would reorder the keys of a task's arguments.
       CASE WHEN kind = 'work' AND race IS NOT NULL THEN ('{"is_racing":true,' || substr(payload::text, 2))::json ELSE payload END,
       least(ready_at, now())
FROM pg_temp.old_due, LATERAL (
    SELECT CASE WHEN token IS NOT NULL THEN 'claimed'
                WHEN kind = 'work' AND (is_opaque OR retries > 0 AND queue IS NOT NULL) THEN 'sent' ELSE 'waiting' END
) s(state);
DROP TABLE pg_temp.old_due;
