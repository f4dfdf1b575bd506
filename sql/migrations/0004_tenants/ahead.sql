-- What takes long on large tables, and so is done ahead of the upgrade's transaction while workers go on.
-- Each statement is safe to repeat, and changes nothing for the version before.

ALTER TABLE df._runs ADD COLUMN IF NOT EXISTS tenant text, ADD COLUMN IF NOT EXISTS search_path text,
    ADD COLUMN IF NOT EXISTS is_detached boolean NOT NULL DEFAULT false,
    ADD COLUMN IF NOT EXISTS is_spared boolean NOT NULL DEFAULT false,
    ADD COLUMN IF NOT EXISTS keep_for interval, ADD COLUMN IF NOT EXISTS kept_until timestamptz,
    ADD COLUMN IF NOT EXISTS schedule text;

ALTER TABLE df._signal_keys ADD COLUMN IF NOT EXISTS namespace text, ADD COLUMN IF NOT EXISTS sent_at timestamptz;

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

CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_key ON df._runs (key, submitted_by, namespace, coalesce(tenant, ''))
WHERE key IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_end ON df._runs (namespace, is_spared, ended_at) WHERE ended_at IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_expiry ON df._runs (namespace, is_spared, kept_until)
WHERE kept_until IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_runs_by_schedule ON df._runs (schedule, created_at DESC, id)
WHERE schedule IS NOT NULL;

CREATE INDEX CONCURRENTLY IF NOT EXISTS new_signal_keys_by_age ON df._signal_keys (namespace, sent_at) WHERE sent_at IS NOT NULL;
