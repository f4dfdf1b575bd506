-- What a node's task calls: claim an attempt, then record how it ended. Only the token of the
-- claim can record, so a late message or a worker that lost its lease changes nothing.

-- Whether a run still wants some work. A statement that cancels its own run is let through, since
-- refusing it would roll the cancel back too.
CREATE FUNCTION df._is_wanted(p_due df._due) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF p_due.race IS NOT NULL THEN
        -- A race is lost when the winner is recorded, which can be long before a coordinator looks.
        PERFORM FROM df._due
        WHERE instance_id = p_due.instance_id AND race = p_due.race AND kind = 'outcome'
          AND wins @> p_due.node AND item = p_due.item[:cardinality(item)];
        IF FOUND THEN
            RETURN false;
        END IF;
    END IF;
    PERFORM FROM df._runs WHERE id = p_due.instance_id
        AND (cancel_reason IS NULL OR p_due.is_undo AND has_undo
             OR p_due.token IS NOT NULL AND cancelled_by = pg_current_xact_id_if_assigned());
    RETURN FOUND AND coalesce(p_due.deadline > clock_timestamp(), true);
END $$;

-- Hold off a cancel until this transaction ends. False if one has committed, or is about to.
CREATE FUNCTION df._pin_run(p_due df._due) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM df.instances WHERE id = p_due.instance_id FOR KEY SHARE SKIP LOCKED;
    RETURN FOUND AND df._is_wanted(p_due);
END $$;

-- The work's payload, NULL if the message is not to be acted on, or "early" for a task's own retry
-- that has arrived before the attempt that sent it was recorded.
CREATE FUNCTION df._claim(p_id uuid, p_attempt integer, p_retries integer, p_token uuid, p_worker uuid, p_pid integer)
RETURNS json LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_due df._due;
BEGIN
    SELECT * INTO v_due FROM df._due WHERE id = p_id AND kind = 'work' AND attempt = p_attempt;
    IF NOT FOUND OR v_due.retries > p_retries THEN
        RETURN NULL;
    ELSIF v_due.retries < p_retries THEN
        RETURN '"early"';
    ELSIF NOT df._pin_run(v_due) THEN
        RETURN NULL;
    END IF;
    UPDATE df._due
    SET token = p_token, worker = p_worker, pid = p_pid, claimed_at = clock_timestamp(),
        due_at = NULL, queue = NULL, lost_at = NULL, sends = 0, is_opaque = false, unknown_since = NULL
    WHERE id = p_id AND kind = 'work' AND attempt = p_attempt AND retries = p_retries AND token IS NULL;
    RETURN CASE WHEN FOUND THEN v_due.payload END;
END $$;

-- Take over an attempt that has ended out of its guard's sight: on a worker without this package,
-- at a hard time limit, or by a revoke. With p_attempt it must be unclaimed, since what ended may
-- be a duplicate of a message that is running. Without, it is whichever p_worker has claimed.
CREATE FUNCTION df._seize(p_id uuid, p_attempt integer, p_token uuid, p_worker uuid, p_pid integer)
RETURNS json LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due
    SET token = p_token, worker = p_worker, pid = p_pid, due_at = NULL, queue = NULL, lost_at = NULL
    WHERE id = p_id AND kind = 'work'
      AND CASE WHEN p_attempt IS NULL THEN worker = p_worker ELSE attempt = p_attempt AND token IS NULL END
    RETURNING json_build_object('call', payload, 'attempt', attempt, 'retries', retries);
$$;

-- The start of what a call was given, for people to read. Never a header, or a URL's credentials or query.
CREATE FUNCTION df._input_of(p_call json) RETURNS text LANGUAGE sql IMMUTABLE
RETURN left(coalesce(
    p_call ->> 'sql', p_call #>> '{arguments,data}',
    (p_call ->> 'method') || ' ' || regexp_replace(p_call ->> 'url', '(?<=//)[^/?#]*@|[?#].*', '', 'g')
), 500);

CREATE FUNCTION df._log_attempt(p_due df._due, p_error json, p_at_least_once boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO df._attempts VALUES (
        p_due.instance_id, p_due.node, p_due.item, p_due.generation, p_due.stamp, p_due.attempt, p_due.id,
        (SELECT name FROM df._workers WHERE id = p_due.worker), p_due.claimed_at, clock_timestamp(), p_error,
        p_at_least_once, df._input_of(p_due.payload)
    );
    RETURN true;
END $$;

CREATE FUNCTION df._refuse_outcome() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE SQLSTATE 'DF003' USING MESSAGE = 'the outcome is dropped: its attempt is over, or no longer wanted';
END $$;

-- Record a node's last attempt. This is all that another role's connection may call, and a SQL
-- node calls it inside its statement's transaction (p_atomic), which a refusal then aborts.
--
-- p_queue is where the coordinator's message will be. p_show has df.nodes updated now, for a node
-- whose coordinator waits for the rest of a chord.
CREATE FUNCTION df._record(
    p_id uuid, p_token uuid, p_outcome json, p_error json, p_atomic boolean, p_queue text, p_show boolean
) RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_due df._due;
    v_outcome jsonb := p_outcome::jsonb;  -- If it cannot be, fail the node now, not the coordinator later.
    v_count integer;
BEGIN
    SELECT * INTO v_due FROM df._due WHERE id = p_id AND token = p_token;
    IF NOT FOUND OR v_due.deadline <= clock_timestamp() THEN
        PERFORM df._refuse_outcome();
    END IF;
    IF p_atomic AND v_due.race IS NOT NULL THEN
        -- Rivals commit one at a time, so that the later sees the earlier. The wait is short: whoever
        -- holds the lock has already sent its COMMIT.
        PERFORM pg_advisory_xact_lock(hash_array_extended(v_due.race, uuid_hash_extended(handle, 0)))
        FROM df._runs WHERE id = v_due.instance_id;
    END IF;
    IF p_atomic THEN
        IF NOT df._pin_run(v_due) THEN
            PERFORM df._refuse_outcome();
        END IF;
    END IF;
    UPDATE df._due
    SET kind = 'outcome', payload = p_outcome, due_at = clock_timestamp(), queue = p_queue,
        lost_at = df._lost_at(0), token = NULL, worker = NULL
    WHERE id = p_id AND token = p_token;
    IF NOT FOUND THEN
        PERFORM df._refuse_outcome();
    END IF;
    IF p_show THEN
        v_count := df._show(ARRAY[(
            v_due.instance_id, v_due.node, v_due.item, v_due.generation, v_due.stamp,
            CASE WHEN p_error IS NULL THEN 'completed' ELSE 'failed' END, p_outcome -> 'value', p_error, NULL
        )::df._executions]);
    END IF;
    RETURN df._log_attempt(v_due, p_error, NOT p_atomic AND (p_error IS NULL OR v_due.payload ->> 'type' <> 'SqlCall'));
END $$;

-- Record a failed attempt that will be followed by another after p_delay. With p_queue, a message
-- for it is sent there; without, the relay will see to it.
CREATE FUNCTION df._record_retry(
    p_id uuid, p_token uuid, p_error json, p_attempt integer, p_retries integer, p_delay double precision,
    p_queue text, p_payload json
) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_due df._due;
BEGIN
    SELECT * INTO v_due FROM df._due WHERE id = p_id AND token = p_token FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    UPDATE df._due
    SET attempt = p_attempt, retries = p_retries, payload = coalesce(p_payload, payload), queue = p_queue,
        due_at = CASE WHEN p_queue IS NULL THEN clock_timestamp() + make_interval(secs => p_delay) END,
        ready_at = clock_timestamp() + make_interval(secs => p_delay), opaque_queue = NULL,
        lost_at = df._lost_at(0, p_delay), sends = 0, is_opaque = false, token = NULL, worker = NULL, claimed_at = NULL
    WHERE id = p_id;
    PERFORM df._log_attempt(v_due, p_error, v_due.payload ->> 'type' <> 'SqlCall'), nextval('df._retries');
    RETURN true;
END $$;

-- A task is replacing itself: from now on it reports by its links, or is found lost by the deadline.
CREATE FUNCTION df._hand_over(p_id uuid, p_token uuid, p_deadline double precision) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due
    SET is_opaque = true, due_at = clock_timestamp() + make_interval(secs => p_deadline), token = NULL, worker = NULL
    WHERE id = p_id AND token = p_token RETURNING true;
$$;

-- Work that is given up on is failed in place, for its coordinator to find.
CREATE FUNCTION df._fail_work(p_due df._due, p_type text, p_message text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_error json := json_build_object('type', p_type, 'message', p_message, 'attempts', p_due.attempt);
BEGIN
    UPDATE df._due
    SET kind = 'outcome', payload = json_build_object('error', v_error), due_at = clock_timestamp(),
        queue = NULL, token = NULL, worker = NULL
    WHERE id = p_due.id;
    PERFORM df._log_attempt(p_due, v_error, p_due.payload ->> 'type' <> 'SqlCall');
END $$;

-- Void a claim and make its work due again, spending no attempt. If it is given up because the
-- process or connection running it died, p_max_deaths bounds how often. A claim whose outcome did
-- commit has no token any more, which settles a commit whose answer was lost.
CREATE FUNCTION df._release(p_token uuid, p_max_deaths integer) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_due df._due;
BEGIN
    SELECT * INTO v_due FROM df._due WHERE token = p_token FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF v_due.deaths + 1 >= p_max_deaths THEN
        PERFORM df._fail_work(v_due, 'WorkerLost', format(
            'worker lost: the process or connection running this node died %s times', v_due.deaths + 1));
    ELSE
        UPDATE df._due
        SET deaths = deaths + (p_max_deaths IS NOT NULL)::integer, token = NULL, worker = NULL, claimed_at = NULL,
            is_opaque = false, due_at = clock_timestamp() + interval '100 ms'
        WHERE id = v_due.id;
        PERFORM nextval('df._lost_claims') WHERE p_max_deaths IS NOT NULL;
    END IF;
    RETURN true;
END $$;

-- A worker has thrown a message away because it does not know the task. During a rolling deploy
-- another one will, so the work is sent again until p_patience runs out.
CREATE FUNCTION df._record_unknown(p_id uuid, p_attempt integer, p_patience double precision) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_due df._due;
BEGIN
    UPDATE df._due
    SET unknown_since = coalesce(unknown_since, clock_timestamp()), queue = NULL, is_opaque = false, sends = 0,
        due_at = clock_timestamp() + interval '0.5 s'
    WHERE id = p_id AND kind = 'work' AND attempt = p_attempt AND token IS NULL RETURNING * INTO v_due;
    IF v_due.unknown_since + make_interval(secs => p_patience) <= clock_timestamp() THEN
        PERFORM df._fail_work(v_due, 'NotRegistered', format(
            'no worker on its queue has known the task %s for %s s; check its name, and that a worker imports it',
            v_due.payload -> 'name', p_patience));
    END IF;
END $$;

-- Which of these claims (an object of tokens by id) should stop.
CREATE FUNCTION df._unwanted(p_claims json) RETURNS json LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(json_agg(c.value), '[]') FROM json_each_text(p_claims) c
    WHERE NOT EXISTS (SELECT FROM df._due d WHERE id = c.key::uuid AND token = c.value::uuid AND df._is_wanted(d));
$$;
