-- From version 2 to 3. The files of sql/functions follow, in the same transaction.

DROP INDEX df.attempts_by_node, df.runs_by_key, df.runs_by_end, df.due_unsent, df.due_sent, df.due_winners;
ALTER TABLE df._attempts ADD CONSTRAINT _attempts_pkey PRIMARY KEY USING INDEX new_attempts_key;
ALTER INDEX df.new_runs_by_key RENAME TO runs_by_key;
ALTER INDEX df.new_runs_by_end RENAME TO runs_by_end;
ALTER INDEX df.new_due_unsent RENAME TO due_unsent;
ALTER INDEX df.new_due_sent RENAME TO due_sent;
ALTER INDEX df.new_due_undecided RENAME TO due_undecided;

ALTER TABLE df._runs ADD COLUMN level smallint NOT NULL DEFAULT 1;
GRANT INSERT (namespace) ON df._runs TO PUBLIC;

ALTER TABLE df._due DROP COLUMN wins;
-- As text, since jsonb would reorder the keys of a task's arguments.
UPDATE df._due SET payload = ('{"is_racing":true,' || substr(payload::text, 2))::json
WHERE kind = 'work' AND race IS NOT NULL AND payload -> 'is_racing' IS NULL;

ALTER TABLE df._workers
    ADD COLUMN namespace text NOT NULL DEFAULT 'default', ADD COLUMN level smallint NOT NULL DEFAULT 0,
    ADD COLUMN beat_at timestamptz, ADD COLUMN backend_pid integer, ADD COLUMN server_started_at timestamptz;
ALTER TABLE df._markers
    ADD COLUMN namespace text NOT NULL DEFAULT 'default', DROP CONSTRAINT _markers_pkey, ADD PRIMARY KEY (namespace, queue);
ALTER TABLE df._schedules
    ADD COLUMN namespace text NOT NULL DEFAULT 'default', DROP CONSTRAINT _schedules_pkey, ADD PRIMARY KEY (namespace, workflow);

-- This depends on df._start, and is emptied instead of dropped because users' objects may depend on it.
CREATE OR REPLACE FUNCTION df.start_with(
    fut text, input jsonb DEFAULT NULL, key text DEFAULT NULL, label text DEFAULT NULL,
    attempts integer DEFAULT NULL, database text DEFAULT NULL, workflow text DEFAULT NULL,
    reuse_key boolean DEFAULT false
) RETURNS text LANGUAGE sql RETURN NULL;

-- Those whose signatures change.
DROP FUNCTION
    df._start, df._start_many, df._epoch, df._lock_run, df._claim, df._release, df._record_and_save, df._take_pooled,
    df._record_and_take, df._relay, df._take_markers, df._marker_arrived, df._fleet_slots, df._is_served,
    df._lock_schedule, df._pass_tick, df._purge, df._health;
