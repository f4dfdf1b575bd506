-- Signals that expect an answer, and signals that come with a start.

-- The stream to which an ask's answer is written. No stream of a user's can have such a name.
-- `graph/streams.py` must build the same text. A failure is an event that is `superseded`, and a resumed run may still answer.
CREATE OR REPLACE FUNCTION df._answer_stream(p_ask text) RETURNS text LANGUAGE sql IMMUTABLE RETURN E'\x1f' || p_ask;

-- Send a signal that can be replied to, and return the ask's id. A repeat with the same key has the same id.
CREATE OR REPLACE FUNCTION df._ask(p_id text, p_handle uuid, p_address text, p_value json, p_key text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_ask text := df._tag(p_address, coalesce(p_key, gen_random_uuid()::text));
BEGIN
    PERFORM df._send(p_id, p_handle, p_address, df._with_members(p_value, json_build_object('ask', v_ask)), p_key, true);
    RETURN v_ask;
END $$;

CREATE OR REPLACE FUNCTION df.ask(
    instance_id text, name text, data jsonb DEFAULT NULL, match text DEFAULT NULL, key text DEFAULT NULL
) RETURNS text LANGUAGE sql
RETURN df._ask(instance_id, df._handle(instance_id), df._address(name, match), json_build_object('data', data), key);

-- An ask's answer, or NULL if there is none yet. It raises if none is to come.
CREATE OR REPLACE FUNCTION df.answer(instance_id text, ask text) RETURNS jsonb LANGUAGE plpgsql STRICT STABLE
SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    v_event df._stream_events;
    v_cause text;
BEGIN
    PERFORM df._handle(instance_id);
    SELECT * INTO v_event FROM df._stream_events e
    WHERE e.instance_id = instance_id AND e.name = df._answer_stream(ask) ORDER BY e."offset" DESC LIMIT 1;
    IF FOUND AND v_event.superseded IS NULL THEN
        RETURN v_event.value -> 'data';
    END IF;
    SELECT coalesce(v_event.value #>> '{data,message}', r.error ->> 'message', CASE
        WHEN r.ended_at IS NOT NULL THEN 'it has completed' WHEN NOT r.has_undo THEN r.cancel_reason END)
    INTO v_cause FROM df._runs r WHERE r.id = instance_id;
    PERFORM df._require(v_cause IS NULL, format('run %s did not answer: %s', instance_id, v_cause));
    RETURN NULL;
END $$;

-- Signal the runs that a start has returned, and add to each whether the signal was sent.
CREATE OR REPLACE FUNCTION df._signal_started(p_started json, p_address text, p_value json, p_key text) RETURNS json
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(json_agg(json_build_array(
        run -> 0, run -> 1, df._send(run ->> 0, df._handle(run ->> 0), p_address, p_value, p_key, true)) ORDER BY n), '[]')
    FROM json_array_elements(p_started) WITH ORDINALITY s(run, n);
$$;
