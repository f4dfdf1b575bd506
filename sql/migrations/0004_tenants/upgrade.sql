-- From version 3 to 4. The files of sql/functions follow, in the same transaction.

DROP INDEX df.runs_by_key, df.runs_by_end;
ALTER INDEX df.new_runs_by_key RENAME TO runs_by_key;
ALTER INDEX df.new_runs_by_end RENAME TO runs_by_end;
ALTER INDEX df.new_runs_by_expiry RENAME TO runs_by_expiry;
ALTER INDEX df.new_runs_by_schedule RENAME TO runs_by_schedule;
ALTER INDEX df.new_signal_keys_by_age RENAME TO signal_keys_by_age;
ALTER TABLE df._runs ALTER COLUMN level SET DEFAULT 2;
GRANT INSERT (tenant, search_path) ON df._runs TO PUBLIC;

ALTER TABLE df._schedules ADD COLUMN tenant text, ADD COLUMN search_path text;

ALTER TABLE df._due ADD COLUMN was_turned_away boolean NOT NULL DEFAULT false;
DROP TRIGGER deleted ON df._due;

-- Version 3 had one state for all kinds of waiting, and wrote a '~' in front of the id of a run that had abandoned a row.
ALTER TABLE df._due ADD COLUMN abandoned_by text, ADD COLUMN cost integer NOT NULL DEFAULT 1, ADD COLUMN emitted jsonb,
    ALTER COLUMN instance_id DROP NOT NULL, DROP CONSTRAINT due_state_chk;
UPDATE df._due
SET instance_id = CASE WHEN NOT starts_with(instance_id, '~') THEN instance_id END,
    abandoned_by = CASE WHEN starts_with(instance_id, '~') THEN nullif(substr(instance_id, 2), '') END,
    due_at = CASE WHEN state NOT IN ('ready', 'claimed') THEN due_at END,
    state = CASE
        WHEN state = 'sent' AND token IS NOT NULL THEN 'sending'
        WHEN state = 'sent' AND is_opaque THEN 'handed over'
        WHEN state <> 'waiting' THEN state
        WHEN due_at IS NOT NULL THEN 'scheduled'
        WHEN kind IN ('signal', 'child') THEN 'awaiting ' || kind
        WHEN blocked_on IS NOT NULL THEN 'blocked'
        WHEN kind = 'limit' AND holds IS NOT NULL THEN 'holding'
        ELSE 'parked' END
WHERE state NOT IN ('ready', 'claimed') OR due_at IS NOT NULL OR starts_with(instance_id, '~');
ALTER TABLE df._due
    ADD CONSTRAINT due_state_chk CHECK (CASE state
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
    ADD CONSTRAINT due_kind_chk CHECK (kind IN (
        'work', 'limit', 'signal', 'child', 'errand', 'wake', 'outcome', 'passed', 'resume', 'timer', 'entry',
        'upgrade', 'stall')),
    ADD CONSTRAINT due_token_chk CHECK ((token IS NOT NULL) = (state IN ('claimed', 'sending'))),
    ADD CONSTRAINT due_owner_chk CHECK (num_nonnulls(instance_id, abandoned_by) = 1 OR instance_id IS NULL AND kind = 'errand');
CREATE INDEX due_abandoned ON df._due (abandoned_by, anchor, item) WHERE abandoned_by IS NOT NULL;
ALTER TYPE df._slot ADD ATTRIBUTE is_in_test boolean;

ALTER TABLE df._buckets ADD COLUMN reserved_for uuid, ADD COLUMN reserved_until double precision,
    ADD COLUMN check_at timestamptz DEFAULT now(), ADD COLUMN reserved_cost integer,
    ADD COLUMN unmet_cost integer NOT NULL DEFAULT 0;
CREATE INDEX buckets_to_check ON df._buckets (namespace, check_at) WHERE key IS NOT NULL AND check_at IS NOT NULL;

ALTER TABLE df._signals ADD COLUMN is_fleeting boolean NOT NULL DEFAULT false;
CREATE UNIQUE INDEX signals_fleeting ON df._signals (instance_id, name) WHERE is_fleeting;

CREATE TABLE df._shared_steps (
    step text NOT NULL,
    instance_id text NOT NULL,
    is_final boolean NOT NULL DEFAULT false,
    PRIMARY KEY (step, instance_id)
);
CREATE INDEX shared_steps_by_run ON df._shared_steps (instance_id);
ALTER TABLE df._shared_steps ENABLE ROW LEVEL SECURITY;

CREATE TABLE df._tasks (
    instance_id text NOT NULL,
    key bigint NOT NULL,
    task_id text,
    state text NOT NULL CHECK (state IN ('expected', 'sent', 'ended', 'owed', 'announced')),
    message text,
    chord bigint,
    parts text,
    PRIMARY KEY (instance_id, key)
) WITH (fillfactor = 90);
CREATE INDEX tasks_by_id ON df._tasks (task_id) WHERE task_id IS NOT NULL;
CREATE INDEX tasks_by_chord ON df._tasks (instance_id, chord) WHERE chord IS NOT NULL;
CREATE INDEX tasks_owed ON df._tasks (instance_id) WHERE state IN ('owed', 'announced');

CREATE TABLE df._revoked (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    task_id text NOT NULL,
    namespace text NOT NULL,
    submitted_by regrole NOT NULL,
    revoked_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX revoked_by_id ON df._revoked (task_id);

ALTER TABLE df._tasks ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._revoked ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._tasks FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
GRANT SELECT ON df._tasks TO PUBLIC;
GRANT INSERT (keep_for) ON df._runs TO PUBLIC;

ALTER TABLE df._graphs ADD COLUMN task_ids text[];
ALTER TABLE df._erasures ALTER COLUMN task_ids TYPE text[];
ALTER TYPE df._verdict ADD ATTRIBUTE sent json;

CREATE TABLE df._streams (
    instance_id text NOT NULL,
    name text NOT NULL,
    namespace text NOT NULL,
    last bigint NOT NULL,
    written_by xid8 NOT NULL DEFAULT pg_current_xact_id(),
    oldest_at timestamptz DEFAULT now(),
    PRIMARY KEY (instance_id, name)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
CREATE INDEX streams_by_writer ON df._streams (written_by);
CREATE INDEX streams_by_age ON df._streams (namespace, oldest_at) WHERE oldest_at IS NOT NULL;

CREATE TABLE df._stream_events (
    instance_id text NOT NULL,
    name text NOT NULL,
    "offset" bigint NOT NULL,
    attempt bigint NOT NULL,
    node integer NOT NULL,
    item integer[] NOT NULL,
    emitted_at timestamptz NOT NULL DEFAULT now(),
    superseded text CHECK (superseded IN ('retried', 'failed', 'stopped')),
    value json NOT NULL,
    PRIMARY KEY (instance_id, name, "offset")
);
ALTER TABLE df._streams ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._stream_events ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._streams FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._stream_events FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
GRANT SELECT ON df._streams, df._stream_events TO PUBLIC;

CREATE POLICY own ON df._returned FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
GRANT SELECT ON df._returned TO PUBLIC;
GRANT INSERT (schedule) ON df._runs TO PUBLIC;

-- These depend on functions that are dropped below. They are emptied and not dropped, because users' objects may depend on them.
CREATE OR REPLACE FUNCTION df.schedules() RETURNS TABLE (
    key text, workflow text, cron text, tz text, missed text, overlap text, input jsonb, tags jsonb, paused boolean,
    next_tick timestamptz, last_run text, is_in_code boolean, problem text
) LANGUAGE plpgsql AS 'BEGIN END';

CREATE OR REPLACE FUNCTION df.run_schedule(key text) RETURNS text LANGUAGE plpgsql AS 'BEGIN END';

-- Those that have gone, or whose signatures change.
DROP FUNCTION
    df._start, df._start_many, df._lock_run, df._claim, df._record_and_save, df._record_and_take, df._heartbeat,
    df._record_retry, df._hand_over, df._renew_released, df._met_upgrade, df._signal, df._start_again, df._debounce,
    df._start_in_new_transaction, df._fork, df._of_input, df._find_schedule, df._list_schedules, df._tick,
    df._forget_graphs, df._on_limited_deleted, df._sort_graph, df._check_graph, df._check_nesting, df._can_see,
    df._is_under, df._walk, df._names_read, df._names_in_sql, df._places, df._limits_work, df._admit, df._free,
    df._run_schedule, df._start_scheduled;

-- df.filter gets more arguments, as df.start_with did in version 3. An old one stays if a user's object depends on it.
ALTER FUNCTION df.filter RENAME TO _filter;
DO $$
DECLARE
    v_name text;
BEGIN
    FOREACH v_name IN ARRAY '{_start_with,_filter}'::text[] LOOP
        BEGIN
            EXECUTE 'DROP FUNCTION df.' || v_name;
        EXCEPTION WHEN dependent_objects_still_exist THEN
        END;
    END LOOP;
END $$;
