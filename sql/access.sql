-- Who may do what. A role needs USAGE on the schema to do anything, and then row-level security shows each role
-- its own rows only. The schema's owner, as which the workers connect, is exempt.

ALTER TABLE df.instances ENABLE ROW LEVEL SECURITY;
ALTER TABLE df.nodes ENABLE ROW LEVEL SECURITY;
ALTER TABLE df.vars ENABLE ROW LEVEL SECURITY;
ALTER TABLE df.settings ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._migrations ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._runs ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._executions ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._attempts ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._signals ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._values ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._buckets ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._limit_settings ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._debounces ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._bindings ENABLE ROW LEVEL SECURITY;
-- A table with no policy stays shut even after a careless GRANT ON ALL TABLES.
ALTER TABLE df._graphs ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._due ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._workers ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._markers ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._schedules ENABLE ROW LEVEL SECURITY;

CREATE POLICY own ON df.instances USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df.nodes USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df.vars USING (owner = (SELECT df._current_role()));
CREATE POLICY readable ON df.settings FOR SELECT USING (true);
CREATE POLICY readable ON df._migrations FOR SELECT USING (true);
CREATE POLICY own ON df._runs FOR SELECT USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY start ON df._runs FOR INSERT WITH CHECK (submitted_by = df._current_role());
CREATE POLICY own ON df._executions FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._attempts FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._values FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._signals FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._buckets FOR SELECT USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df._limit_settings USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df._debounces USING (submitted_by = (SELECT df._current_role()))
WITH CHECK (submitted_by = df._current_role() AND (instance_id IS NULL OR (SELECT true FROM df._runs WHERE id = instance_id)));

-- Granted to all, so that pg_durable's grants, given by hand, are enough.
GRANT SELECT ON df.runs, df.settings, df._migrations, df._runs, df._executions, df._attempts, df._values, df._signals TO PUBLIC;
GRANT INSERT (submitted_by, label, database, graph, input, workflow, key, attempts, trace, namespace, priority, turn, not_before)
ON df._runs TO PUBLIC;
GRANT SELECT ON df._buckets TO PUBLIC;
GRANT SELECT, INSERT, UPDATE, DELETE ON df._limit_settings, df._debounces TO PUBLIC;

ALTER TABLE df._returned ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._signal_keys ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._workflows ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._bindings FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
-- A graph may hold credentials, so it is shown only to roles that could run it.
CREATE POLICY usable ON df._workflows FOR SELECT USING (
    (NOT 'TASK' = ANY (kinds) OR has_function_privilege('df.task(text, jsonb, jsonb, jsonb)', 'EXECUTE'))
    AND (NOT kinds && '{HTTP,HTTP_MULTIPART}' OR has_function_privilege('df.http(text, text, text, jsonb, integer)', 'EXECUTE')));
GRANT SELECT ON df._bindings, df._workflows TO PUBLIC;

ALTER TABLE df._tags ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._erasures ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._tags FOR SELECT USING (submitted_by = (SELECT df._current_role()));
CREATE POLICY own ON df._schedules USING (submitted_by = (SELECT df._current_role()));
GRANT SELECT ON df._tags TO PUBLIC;
GRANT INSERT (tags) ON df._runs TO PUBLIC;
GRANT SELECT, INSERT, UPDATE, DELETE ON df._schedules TO PUBLIC;

ALTER TABLE df._shared_steps ENABLE ROW LEVEL SECURITY;
GRANT INSERT (tenant, search_path) ON df._runs TO PUBLIC;

ALTER TABLE df._tasks ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._revoked ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._tasks FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
GRANT SELECT ON df._tasks TO PUBLIC;
GRANT INSERT (keep_for) ON df._runs TO PUBLIC;

ALTER TABLE df._streams ENABLE ROW LEVEL SECURITY;
ALTER TABLE df._stream_events ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON df._streams FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
CREATE POLICY own ON df._stream_events FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
GRANT SELECT ON df._streams, df._stream_events TO PUBLIC;

CREATE POLICY own ON df._returned FOR SELECT USING ((SELECT true FROM df._runs WHERE id = instance_id));
GRANT SELECT ON df._returned TO PUBLIC;
GRANT INSERT (schedule) ON df._runs TO PUBLIC;

REVOKE EXECUTE ON FUNCTION
    df.http, df.http_multipart, df.task, df.metrics, df.grant_usage, df.grant_tasks, df.revoke_usage
FROM PUBLIC;
