-- For workers of level 0, which are those of the first release. The functions that their relays call are gone,
-- so they fail, see the schema's version, and stand aside. The functions here give them no more work, but let them keep
-- their leases and record what they had begun.

-- The first release's clients start runs with these two. An upgrade must not drop them, or a start that waits for it would fail.
CREATE OR REPLACE FUNCTION df._start(
    p_graph jsonb, p_label text, p_database text, p_input json, p_key text, p_reuse_key boolean,
    p_attempts integer, p_workflow text, p_trace text, p_role regrole DEFAULT df._current_role(),
    OUT id text, OUT created boolean
) LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT * FROM df._start_in($1, $2, $3, $4, $5, $6, $7, $8, $9, $10);
$$;

CREATE OR REPLACE FUNCTION df._start_many(
    p_graph jsonb, p_starts json, p_reuse_key boolean, p_attempts integer, p_workflow text, p_trace text
) RETURNS json LANGUAGE sql RETURN df._start_many_in($1, $2, $3, $4, $5, $6);

CREATE OR REPLACE FUNCTION df._start_with(
    fut text, input jsonb DEFAULT NULL, key text DEFAULT NULL, label text DEFAULT NULL,
    attempts integer DEFAULT NULL, database text DEFAULT NULL, workflow text DEFAULT NULL,
    reuse_key boolean DEFAULT false
) RETURNS text LANGUAGE sql RETURN df.start_with($1, $2, $3, $4, $5, $6, $7, $8);

CREATE OR REPLACE FUNCTION df._lock_run(text, uuid) RETURNS json LANGUAGE sql RETURN NULL::json;

CREATE OR REPLACE FUNCTION df._claim(uuid, integer, integer, uuid, uuid, integer) RETURNS json LANGUAGE sql RETURN NULL::json;

CREATE OR REPLACE FUNCTION df._record_and_save(
    uuid, uuid, json, boolean, text, text, bigint, json, json, json, json, json, json, json
) RETURNS boolean LANGUAGE sql RETURN nullif(df._record($1, $2, $3, NULL, $4, NULL, false), true);

CREATE OR REPLACE FUNCTION df._record_and_take(uuid, uuid, json, boolean, text, text, uuid, uuid, integer) RETURNS json
LANGUAGE sql RETURN to_json(nullif(df._record($1, $2, $3, NULL, $4, NULL, false), true));

CREATE OR REPLACE FUNCTION df._heartbeat(p_id uuid, p_name text, p_tasks json, p_profile jsonb, p_lease double precision)
RETURNS json LANGUAGE sql RETURN df._beat(p_id, p_name, p_tasks, p_profile, p_lease) -> 'pids';

CREATE OR REPLACE FUNCTION df._record_retry(
    p_id uuid, p_token uuid, p_error json, p_attempt integer, p_retries integer, p_delay double precision,
    p_queue text, p_payload json
) RETURNS boolean LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT CASE WHEN df._met_upgrade(p_error) THEN df._release(p_token, NULL) ELSE df._settle(
        p_id, p_token, json_build_object('kind', 'retry', 'error', p_error, 'delay', p_delay), NULL,
        json_build_object('attempt', p_attempt, 'retries', p_retries, 'payload', coalesce(p_payload, payload)), NULL
    ) IS NOT NULL END FROM df._due WHERE id = p_id;
$$;

CREATE OR REPLACE FUNCTION df._hand_over(p_id uuid, p_token uuid, p_deadline double precision) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._settle(p_id, p_token, json_build_object('kind', 'hand_over', 'delay', p_deadline), NULL, NULL, NULL) IS NOT NULL;
$$;

-- Such a worker stops its heartbeats after one has failed, although its tasks go on running. So today's workers
-- call it on the broker. p_answered has, by the name of each worker that answered, the ids of the tasks that it is running.
-- This renews their leases, and returns the names to call next, or NULL once there are no such workers.
--
-- It also frees the claims that none of those tasks can hold. The engine's own tasks are listed as "engine", and may hold any.
-- A call of df._release that begins just as the migration commits fails in the old function, and such a worker does not repeat it.
CREATE OR REPLACE FUNCTION df._renew_released(p_answered jsonb, p_lease double precision) RETURNS json
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    UPDATE df._workers w SET expires_at = clock_timestamp() + make_interval(secs => p_lease)
    WHERE level = 0 AND p_answered ? name AND NOT EXISTS (SELECT FROM df._workers WHERE name = w.name AND expires_at > w.expires_at);
    SELECT df._release(d.token, NULL) FROM df._workers w JOIN df._due d ON d.worker = w.id
    WHERE w.level = 0 AND NOT p_answered -> w.name ?| ARRAY[d.id::text, 'engine']
      AND d.claimed_at < now() - make_interval(secs => p_lease);
    SELECT coalesce(json_agg(name) FILTER (WHERE has_claims OR expires_at < now() + make_interval(secs => p_lease / 2)), '[]')
    FROM df._workers w, LATERAL (SELECT EXISTS (SELECT FROM df._due WHERE worker = w.id)) c(has_claims)
    WHERE level = 0 AND (expires_at > now() OR has_claims) HAVING count(*) > 0;
$$;

REVOKE EXECUTE ON FUNCTION df._renew_released, df._heartbeat, df._record_retry, df._hand_over FROM PUBLIC;
