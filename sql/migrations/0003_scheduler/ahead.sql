-- What takes long on large tables, and so is done ahead of the upgrade's transaction while workers go on.
-- Each statement is safe to repeat, and changes nothing for the version before.

ALTER TABLE df._runs ADD COLUMN IF NOT EXISTS namespace text NOT NULL DEFAULT 'default';

ALTER TABLE df._runs ADD COLUMN IF NOT EXISTS graph_id bigint;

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
