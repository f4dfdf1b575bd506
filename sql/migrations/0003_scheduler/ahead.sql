-- What takes long on large tables, and so is done ahead of the upgrade's transaction while workers go on.
-- Each statement is safe to repeat, and changes nothing for the version before.

ALTER TABLE df._runs ADD COLUMN IF NOT EXISTS namespace text NOT NULL DEFAULT 'default';

ALTER TABLE df._runs ADD COLUMN IF NOT EXISTS graph_id bigint, ADD COLUMN IF NOT EXISTS tags jsonb,
    ADD COLUMN IF NOT EXISTS is_paused boolean NOT NULL DEFAULT false, ADD COLUMN IF NOT EXISTS forked_from text;

-- A build that was interrupted leaves an index that cannot be used.
DO $$
DECLARE
    v_index regclass;
BEGIN
    FOR v_index IN
        SELECT indexrelid FROM pg_catalog.pg_index JOIN pg_catalog.pg_class c ON c.oid = indexrelid
        WHERE NOT indisvalid AND relnamespace = 'df'::regnamespace AND relname ~ '^new_'
    LOOP
        EXECUTE pg_catalog.format('DROP INDEX %s', v_index);
    END LOOP;
END $$;

CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS new_attempts_key ON df._attempts (instance_id, node, item, ended_at);

CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_key ON df._runs (key, submitted_by, namespace) WHERE key IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_end ON df._runs (namespace, ended_at) WHERE ended_at IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_graph ON df._runs (graph_id) WHERE graph_id IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_pause ON df._runs (created_at DESC, id) WHERE is_paused;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_original ON df._runs (forked_from) WHERE forked_from IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_error ON df._runs ((error ->> 'type'), created_at DESC, id) WHERE error IS NOT NULL;
