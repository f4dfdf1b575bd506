-- Ending a claim. That needs the claim's token, so a late message or a worker that lost its lease changes nothing.

-- The start of a call's input, for people to read. It leaves out headers and a URL's credentials and query, which may be secret.
CREATE OR REPLACE FUNCTION df._input_of(p_call json) RETURNS text LANGUAGE sql IMMUTABLE
RETURN df._shorten(coalesce(
    p_call ->> 'sql', CASE WHEN p_call -> 'message' IS NULL THEN p_call #>> '{arguments,data}' END,
    (p_call ->> 'method') || ' ' || regexp_replace(p_call ->> 'url', '(?<=//)[^/?#]*@|[?#].*', '', 'g')
) || CASE WHEN p_call ->> 'is_abridged' = 'true' THEN '...' ELSE '' END, 16000);

-- Whether an attempt at a call that has not succeeded may have taken effect all the same.
CREATE OR REPLACE FUNCTION df._has_effect(p_call json) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN p_call ->> 'type' <> 'SqlCall' AND p_call -> 'is_atomic' IS NULL;

-- Append an attempt to the step log.
CREATE OR REPLACE FUNCTION df._log(
    p_due df._due, p_at timestamptz, p_value json, p_error json, p_at_least_once boolean, p_passed_at double precision
) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF p_error ->> 'type' = 'Abandoned' THEN  -- It is left to finish, and tells the result backend itself.
        UPDATE df._tasks SET state = 'ended'
        WHERE instance_id = p_due.instance_id
          AND (key = (p_due.payload #>> '{message,key}')::bigint OR task_id = p_due.payload ->> 'task_id');
    END IF;
    INSERT INTO df._attempts VALUES (
        p_due.instance_id, p_due.node, p_due.item, p_due.generation, p_due.stamp, p_due.attempt, p_due.task_id,
        (SELECT name FROM df._workers WHERE id = p_due.worker), p_due.claimed_at, p_at, p_error, p_at_least_once,
        df._input_of(p_due.payload), df._keep(p_due.instance_id, p_value), p_passed_at, p_due.last_node, p_due.last_at
    );
    RETURN true;
END $$;

-- Refuse a verdict. Inside a SQL node's own transaction this raises, so that the node's statement is rolled back.
CREATE OR REPLACE FUNCTION df._refuse(p_raises boolean) RETURNS json LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF p_raises THEN
        RAISE SQLSTATE 'DF003' USING MESSAGE = 'the outcome is dropped: its attempt is over, or no longer wanted';
    END IF;
    RETURN NULL;
END $$;

-- Whether a SQL node's transaction may commit. One that has cancelled its own run may, since refusing it would roll the cancel
-- back too.
CREATE OR REPLACE FUNCTION df._may_commit(p_due df._due) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT df._pin_run(p_due.instance_id) THEN
        RETURN false;
    END IF;
    PERFORM FROM df._runs r
    WHERE id = p_due.instance_id AND (df._is_wanted(p_due, r) OR cancelled_by = pg_current_xact_id_if_assigned());
    RETURN FOUND;
END $$;

-- Put work back to be done again, now that its claim has ended. p_next is its row with the verdict's changes.
CREATE OR REPLACE FUNCTION df._requeue(p_next df._due, v df._verdict, p_now timestamptz) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_until timestamptz := p_now + make_interval(secs => coalesce(v.delay, 0));
    v_is_sent boolean := v.kind IN ('send', 'hand_over') OR v.kind = 'retry' AND v.is_followed IS TRUE;
    v_is_opaque boolean := v.kind = 'hand_over' OR v.kind = 'send' AND p_next.is_opaque;
BEGIN
    IF p_next.last_node IS NOT NULL THEN
        PERFORM df._cut(p_next);
    END IF;
    UPDATE df._due
    SET id = task_id, written_by = pg_current_xact_id(),
        state = CASE WHEN v.kind = 'hand_over' THEN 'handed over' WHEN v_is_opaque THEN 'sending' WHEN v_is_sent THEN 'sent'
                     ELSE 'scheduled' END,
        ready_at = CASE WHEN v.kind = 'retry' THEN v_until ELSE ready_at END, waiting_since = p_now,
        due_at = CASE WHEN v.kind = 'hand_over' OR NOT v_is_sent THEN v_until END,
        -- A marker can overtake a message that is only slow, so each resend waits twice as long before it counts as lost.
        lost_at = CASE WHEN v_is_sent AND NOT v_is_opaque THEN v_until + interval '1 s' * 2 ^ least(sends, 8) END,
        -- No slot with this package serves an opaque task's queue, so let any slot take the row and send it again.
        queue = CASE WHEN p_next.is_opaque AND NOT v_is_sent THEN '' ELSE p_next.queue END, is_opaque = v_is_opaque,
        token = CASE WHEN v.kind = 'send' AND v_is_opaque THEN token END,
        worker = CASE WHEN v.kind = 'send' AND v_is_opaque THEN worker END,
        claimed_at = CASE WHEN v.kind = 'hand_over' AND state = 'claimed' THEN claimed_at END,
        sends = CASE v.kind WHEN 'retry' THEN 0 WHEN 'release' THEN sends + 1 ELSE sends END,
        deaths = p_next.deaths + (v.max_deaths IS NOT NULL)::integer,
        unknown_since = CASE WHEN v.kind <> 'retry' THEN p_next.unknown_since END,
        attempt = p_next.attempt, retries = p_next.retries, payload = p_next.payload, last_node = NULL, size = 0,
        holds = p_next.holds
    WHERE id = p_next.id;
    RETURN true;
END $$;

-- Record the verdict on a claim. Returns NULL if it is refused, and else what the slot has to do next.
--
-- p_changes are columns of the work's row: those of its next attempt or, with passed_at, those of the next node.
-- A slot that wants more work passes p_slot. It is given the next node, if the claim passes on. Otherwise, while other slots
-- still have claims in the run, it is given whatever is first in order. The slot that ends the run's last claim is given only
-- more work of that run, and if there is none, it advances the run.
CREATE OR REPLACE FUNCTION df._settle(p_id uuid, p_token uuid, p_verdict json, p_value json, p_changes json, p_slot json)
RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v df._verdict := json_populate_record(NULL::df._verdict, p_verdict);
    v_value jsonb := p_value::jsonb;  -- If it cannot be read, fail the node now, rather than its advance later.
    v_due df._due;
    v_next df._due;
    v_now timestamptz;
    v_has_passed boolean := false;
    v_is_done boolean;
BEGIN
    IF v.is_racing AND v.kind IN ('succeed', 'fail') THEN
        -- A statement must not commit in a race that it has lost. Its worker has the run advanced first.
        IF df._is_undecided(p_id, p_token, true) AND v.is_atomic THEN
            RETURN df._refuse(true);
        END IF;
    END IF;
    SELECT * INTO v_due FROM df._due WHERE id = p_id FOR UPDATE;
    IF NOT FOUND THEN  -- If it was deleted during the wait, it may live on: see df._on_due_deleted.
        SELECT * INTO v_due FROM df._due WHERE id = p_id FOR UPDATE;
    END IF;
    -- If the message of abandoned work has gone out, it keeps its permits.
    IF v_due.abandoned_by IS NOT NULL AND NOT (v.kind = 'hand_over' AND v_due.is_opaque) THEN
        DELETE FROM df._due WHERE id = p_id AND token = p_token;
        -- A step that has erased its own run may commit, since refusing it would bring the run back.
        RETURN CASE WHEN FOUND AND v.is_atomic AND v_due.written_by = pg_current_xact_id() THEN '{}'
                    ELSE df._refuse(v.is_atomic) END;
    END IF;
    v_now := greatest(clock_timestamp(), v_due.last_at + interval '1 microsecond');  -- Steps are replayed in this order.
    IF (v_due.token = p_token) IS NOT TRUE OR v.kind IN ('succeed', 'fail') AND v_due.deadline <= v_now THEN
        RETURN df._refuse(v.is_atomic);
    END IF;
    IF v_due.race IS NOT NULL AND v.is_atomic AND v.is_racing IS NOT TRUE THEN  -- Its call is from before schema version 3.
        PERFORM df._refuse(df._is_undecided(p_id, p_token, true));
    END IF;
    v_next := json_populate_record(v_due, coalesce(p_changes, '{}'));
    IF v_due.holds IS NOT NULL AND v.kind NOT IN ('send', 'hand_over') THEN
        v_is_done := df._free(v_due.namespace, v_due.holds, v_due.limits, df._epoch(v_now) + v.holds_back);
        v_next.holds := NULL;
    END IF;

    IF v_due.deaths + 1 >= v.max_deaths THEN
        v.kind := 'fail';
        v.error := json_build_object('type', 'WorkerLost', 'attempts', v_due.attempt, 'message',
            format('worker lost: the process or connection running this node died %s times', v_due.deaths + 1));
    ELSIF v.max_deaths IS NOT NULL THEN
        v.error := '{"type": "WorkerLost", "message": "the process or connection running this attempt died"}';
        PERFORM nextval('df._lost_claims');
    ELSIF v.kind = 'retry' AND v.error IS NOT NULL THEN
        PERFORM nextval('df._retries');
    END IF;

    IF v_due.emitted IS NOT NULL AND v.kind NOT IN ('send', 'hand_over') THEN
        PERFORM df._end_emitting(v_due, v.kind);
    END IF;
    IF v.sent IS NOT NULL THEN
        v_due.payload := json_build_object(
            'type', 'TaskCall', 'arguments', json_build_object('data', df._record_sent(v_due.instance_id, v.sent)));
    END IF;
    IF v.kind IN ('succeed', 'fail') THEN
        v_next.last_node := v_due.node;
        v_next.last_at := v_now;
        v_next.size := least(v_due.size + coalesce(octet_length(p_value::text), 0), 1e9);
        IF v.passed_at IS NOT NULL THEN
            v_has_passed := df._gate(v_next, json_populate_record(NULL::df._slot, p_slot)) = 'claimed';
        END IF;
        IF NOT v_has_passed THEN
            IF v.is_atomic AND NOT df._may_commit(v_due) THEN
                RETURN df._refuse(true);
            END IF;
            UPDATE df._due
            SET kind = 'outcome', state = CASE WHEN v.is_followed THEN 'dispatched' ELSE 'ready' END, ready_at = v_now,
                due_at = CASE WHEN v.is_followed THEN v_now + interval '0.5 s' END, written_by = pg_current_xact_id(),
                queue = '', line = 'advance', rank = 0, priority = 0, turn = 0, limits = NULL, holds = NULL,
                sends = 0, is_opaque = false, token = NULL, worker = NULL, payload = NULL,
                last_node = v_next.last_node, last_at = v_now, size = v_next.size
            WHERE id = p_id;
        END IF;
    ELSE
        v_is_done := df._requeue(v_next, v, v_now);
    END IF;

    IF v.kind = 'succeed' OR v.error IS NOT NULL THEN
        v_is_done := df._log(
            v_due, v_now, p_value, v.error, v.is_atomic IS NOT TRUE AND (v.error IS NULL OR df._has_effect(v_due.payload)),
            CASE WHEN v_has_passed THEN v.passed_at END);
    END IF;
    IF v_has_passed THEN
        RETURN '{"has_passed": true}';
    ELSIF p_slot IS NULL OR v.passed_at IS NOT NULL THEN
        RETURN '{}';
    END IF;
    PERFORM FROM df._due WHERE instance_id = v_due.instance_id AND state = 'claimed' ORDER BY pid LIMIT 1;
    RETURN coalesce(df._take(p_slot, CASE WHEN NOT FOUND THEN v_due.instance_id END), '{}');
END $$;

-- Record an outcome, and no more. This is all that another role's connection may call.
-- Any p_queue means that an advance will follow; p_show is unused.
CREATE OR REPLACE FUNCTION df._record(
    p_id uuid, p_token uuid, p_outcome json, p_error json, p_atomic boolean, p_queue text, p_show boolean
) RETURNS boolean LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT coalesce(df._settle(p_id, p_token, json_build_object(
        'kind', CASE WHEN p_error IS NULL THEN 'succeed' ELSE 'fail' END, 'error', p_error, 'is_atomic', p_atomic,
        'is_racing', true, 'is_followed', p_queue IS NOT NULL
    ), p_outcome -> 'value', NULL, NULL), df._refuse(true)) IS NOT NULL;
$$;

CREATE OR REPLACE FUNCTION df._refuse_commit() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE SQLSTATE 'DF005' USING MESSAGE = 'an atomic task cannot commit by itself';
END $$;

-- Keep an atomic task from committing by itself. A commit runs the query of every held cursor, so it fails until this one is
-- closed.
CREATE OR REPLACE FUNCTION df._forbid_commit() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    EXECUTE 'DECLARE pgdurable_atomic NO SCROLL CURSOR WITH HOLD FOR SELECT df._refuse_commit()';
END $$;

-- The app's own connection calls these two, before and after an atomic task. The first says what is wrong, if anything.
CREATE OR REPLACE FUNCTION df._begin_atomic(p_id uuid, p_token uuid) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM df._due WHERE id = p_id AND token = p_token) THEN
        RETURN 'elsewhere';
    ELSIF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
        RETURN 'isolation';
    ELSIF current_setting('transaction_read_only')::boolean THEN
        RETURN 'read only';
    END IF;
    PERFORM df._forbid_commit();
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION df._end_atomic(p_id uuid, p_token uuid, p_value json, p_is_followed boolean, p_idle double precision)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE 'CLOSE pgdurable_atomic';  -- It is gone if the task has ended the transaction.
    -- Deferred triggers are the app's code, and must run before the engine's rows are locked. So this keeps the app's
    -- search_path.
    SET CONSTRAINTS ALL IMMEDIATE;
    PERFORM pg_catalog.set_config('idle_in_transaction_session_timeout', (p_idle * 1000)::pg_catalog.int4::pg_catalog.text, true);
    RETURN df._record(p_id, p_token, pg_catalog.json_build_object('value', p_value), NULL,
        true, CASE WHEN p_is_followed THEN '' END, false);
END $$;

-- Give back a claim that is known only by its token, spending no attempt. With p_max_deaths, what ran it has died.
-- It is safe to call after a commit whose answer was lost: if the outcome did commit, the token is gone and nothing happens.
CREATE OR REPLACE FUNCTION df._release(p_token uuid, p_max_deaths integer) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT count(df._settle(id, token, json_build_object('kind', 'release', 'delay', 0.1, 'max_deaths', p_max_deaths), NULL,
        NULL, NULL)) > 0
    FROM df._due WHERE worker IS NOT NULL AND token = p_token;
$$;

-- A worker has thrown a message away because it does not know the task. During a rolling deploy
-- another one will, so the work is sent again until p_patience runs out.
CREATE OR REPLACE FUNCTION df._record_unknown(p_id uuid, p_attempt integer, p_patience double precision) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_due df._due;
BEGIN
    UPDATE df._due
    SET state = 'claimed', token = gen_random_uuid(), worker = NULL, sends = 0,
        unknown_since = coalesce(unknown_since, clock_timestamp()),
        due_at = NULL, lost_at = NULL
    WHERE id = p_id AND kind = 'work' AND attempt = p_attempt AND state <> 'claimed' RETURNING * INTO v_due;
    PERFORM df._settle(p_id, v_due.token, CASE
        WHEN v_due.unknown_since + make_interval(secs => p_patience) <= clock_timestamp()
            AND (v_due.deadline <= clock_timestamp() + '1 s') IS NOT TRUE
        THEN json_build_object('kind', 'fail', 'error', json_build_object(
            'type', 'NotRegistered', 'attempts', v_due.attempt, 'message', format(
                'no worker on its queue has known the task %s for %s s; check its name, and that a worker imports it',
                v_due.payload -> 'name', p_patience)))
        ELSE '{"kind": "release", "delay": 0.5}' END, NULL, NULL, NULL) WHERE v_due.id IS NOT NULL;
END $$;
