-- For workers of level 0, which are those of the first release. The functions with which they take work are gone,
-- so they fail, see the schema's version, and stand aside. With these they keep their leases, and record what
-- they had begun.

CREATE OR REPLACE FUNCTION df._heartbeat(p_id uuid, p_name text, p_tasks json, p_profile jsonb, p_lease double precision)
RETURNS json LANGUAGE sql RETURN df._beat(p_id, p_name, p_tasks, p_profile, p_lease) -> 'pids';

CREATE OR REPLACE FUNCTION df._record_retry(
    p_id uuid, p_token uuid, p_error json, p_attempt integer, p_retries integer, p_delay double precision,
    p_queue text, p_payload json
) RETURNS boolean LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._settle(
        p_id, p_token, json_build_object('kind', 'retry', 'error', p_error, 'delay', p_delay), NULL,
        json_build_object('attempt', p_attempt, 'retries', p_retries, 'payload', coalesce(p_payload, payload)), NULL
    ) IS NOT NULL FROM df._due WHERE id = p_id;
$$;

CREATE OR REPLACE FUNCTION df._hand_over(p_id uuid, p_token uuid, p_deadline double precision) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._settle(p_id, p_token, json_build_object('kind', 'hand_over', 'delay', p_deadline), NULL, NULL, NULL) IS NOT NULL;
$$;

REVOKE EXECUTE ON FUNCTION df._heartbeat, df._record_retry, df._hand_over FROM PUBLIC;
