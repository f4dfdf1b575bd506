-- Debounced starts: later ones are merged into the run that the first has made.

-- Give a later start's input and flow to a debounced run that has not begun. Returns false if the run no longer takes in starts.
-- The caller has locked its row of df.instances.
CREATE OR REPLACE FUNCTION df._start_again(p_id text, p_handle uuid, p_input json, p_flow json, p_until timestamptz)
RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_version bigint;
BEGIN
    PERFORM df._require(octet_length(p_input::text) <= 64 * 1024 * 1024,
        'the input is over the limit of 64 MiB; store the data in a table and pass its id');
    UPDATE df._runs
    SET input = p_input, edition = gen_random_uuid(), version = version + (version > 0)::integer,
        priority = coalesce((p_flow ->> 'priority')::integer, 0), turn = df._turn(p_flow), search_path = p_flow ->> 'search_path',
        not_before = CASE WHEN not_before > clock_timestamp() THEN p_until ELSE not_before END
    WHERE id = p_id AND handle = p_handle AND not_before IS NOT NULL AND cancel_reason IS NULL AND ended_at IS NULL
      AND id IN (SELECT instance_id FROM df._debounces WHERE instance_id = p_id)
    RETURNING version INTO v_version;
    IF FOUND THEN
        PERFORM df._retag(p_id, (p_flow ->> 'tags')::jsonb);
        DELETE FROM df._due WHERE instance_id = p_id AND (kind <> 'wake' OR payload ->> 'signal' IS NULL);
        DELETE FROM df._executions WHERE instance_id = p_id;
        PERFORM df._wake(p_id, p_line => 'new');
    END IF;
    RETURN v_version IS NOT NULL;
END $$;

-- Merge a debounced start into the run that is already waiting under p_key, and return that run's id. If there is none, return
-- NULL and reserve the key for the run that the caller is about to make.
-- This locks the waiting run as a cancel does, so that it cannot begin before the start has committed.
CREATE OR REPLACE FUNCTION df._debounce(
    p_role regrole, p_namespace text, p_key bytea, p_input json, p_flow json, p_quiet interval, p_max_wait interval
) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_open df._debounces;
BEGIN
    LOOP
        SELECT * INTO v_open FROM df._debounces WHERE (submitted_by, namespace, key) = (p_role, p_namespace, p_key);
        IF NOT FOUND THEN
            INSERT INTO df._debounces VALUES (p_role, p_namespace, p_key, NULL, clock_timestamp() + p_max_wait)
            ON CONFLICT DO NOTHING;
            CONTINUE WHEN NOT FOUND;
            RETURN NULL;
        END IF;
        PERFORM FROM df.instances WHERE id = v_open.instance_id FOR UPDATE;
        -- At REPEATABLE READ, this raises a serialization error if the run has begun since the snapshot was taken.
        PERFORM FROM df._debounces WHERE instance_id = v_open.instance_id FOR UPDATE;
        IF FOUND AND df._start_again(v_open.instance_id, (SELECT handle FROM df._runs WHERE id = v_open.instance_id),
            p_input, p_flow,
                                     least(clock_timestamp() + p_quiet, v_open.latest)) THEN
            RETURN v_open.instance_id;
        END IF;
        DELETE FROM df._debounces
        WHERE (submitted_by, namespace, key) = (p_role, p_namespace, p_key)
          AND instance_id IS NOT DISTINCT FROM v_open.instance_id;
    END LOOP;
END $$;
