SELECT set_config('role', current_setting('df.migrator'), true);

-- An upgrade ends by cancelling the workers' calls that wait for its locks. They have begun in the old functions, and
-- would go on in them on the new tables. A worker takes a cancelled call for an outage, and makes it again.
SELECT count(pg_cancel_backend(pid)) FROM pg_stat_get_activity(NULL)
WHERE pg_backend_pid() = ANY (pg_blocking_pids(pid)) AND query LIKE 'SELECT to_json(df.\_%'
  AND pg_has_role(usesysid, 'USAGE')
  AND (SELECT rolsuper FROM pg_roles WHERE oid = usesysid) <= current_setting('is_superuser')::boolean;
