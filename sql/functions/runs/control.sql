-- Acting on a run: signal, cancel, resume, wait, and the caller's variables. All of it commits
-- with the caller.

CREATE OR REPLACE FUNCTION df._handle(p_id text) RETURNS uuid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_handle uuid := (SELECT handle FROM df._runs WHERE id = p_id);
BEGIN
    IF NOT EXISTS (SELECT FROM df.instances WHERE id = p_id) THEN
        RAISE EXCEPTION 'Instance not found or access denied: %', p_id USING ERRCODE = 'DF002', HINT = CASE
            WHEN p_id IS NULL THEN 'df.find() returns NULL if no run has the key.'
            WHEN df.find(p_id) IS NOT NULL THEN 'That is a key: df.find() gives the id.' ELSE '' END;
    END IF;
    RETURN v_handle;
END $$;

-- A signal's address: its name and its match. `Signal` in pgdurable_celery/engine/leaves.py must build the same text.
CREATE OR REPLACE FUNCTION df._address(p_name text, p_match text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_name <> '' THEN concat_ws(E'\x1f', p_name, p_match) END;

-- Send a signal, and return whether it was sent. It is not sent if the run has ended, if the key has been used at this address,
-- or if p_keep is false and no node is waiting. This locks no row, so a sender that is slow to commit does not hold up the run.
CREATE OR REPLACE FUNCTION df._send(p_id text, p_handle uuid, p_address text, p_value json, p_key text, p_keep boolean)
RETURNS boolean LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_namespace text;
    v_sent record;
    v_is_wanted boolean := true;
BEGIN
    PERFORM df._require(p_address <> '', 'signal_name cannot be empty');
    PERFORM df._require(octet_length(split_part(p_address, E'\x1f', 1)) <= 1000, 'signal_name is over the limit of 1000 bytes');
    PERFORM df._require(length(substring(p_address FROM E'\x1f(.*)')) <= 250 IS NOT FALSE,
        'match is over the limit of 250 characters');
    PERFORM df._require(octet_length(p_value::text) <= 16 * 1024 * 1024,
        'the signal is over the limit of 16 MiB; store the data in a table and pass its id');
    PERFORM df._check_value(p_value, 'the signal''s data');
    SELECT namespace INTO v_namespace FROM df._runs r JOIN df.instances i ON i.id = r.id
    WHERE r.id = p_id AND r.handle = p_handle AND i.status IN ('pending', 'running');
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    -- Senders that do not keep their signals take turns on the unique index, so that only one reaches the waiter.
    INSERT INTO df._signals (instance_id, name, data, is_fleeting) VALUES (p_id, p_address, p_value, p_keep IS FALSE)
    ON CONFLICT DO NOTHING RETURNING id, wake INTO v_sent;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF NOT p_keep THEN
        v_is_wanted := EXISTS (SELECT FROM df._due WHERE instance_id = p_id AND signal = p_address)
               AND NOT EXISTS (SELECT FROM df._signals WHERE instance_id = p_id AND name = p_address AND id <> v_sent.id);
    END IF;
    IF v_is_wanted AND p_key IS NOT NULL THEN
        INSERT INTO df._signal_keys
        VALUES (p_id, sha256(convert_to(json_build_array(p_address, p_key)::text, 'UTF8')), v_namespace, clock_timestamp())
        ON CONFLICT DO NOTHING;
        v_is_wanted := FOUND;
    END IF;
    IF NOT v_is_wanted THEN
        DELETE FROM df._signals WHERE (instance_id, name, id) = (p_id, p_address, v_sent.id);
        RETURN false;
    END IF;
    PERFORM df._wake(p_id, 'wake', json_build_object('signal', p_address, 'serial', v_sent.id, 'is_fleeting', p_keep IS FALSE),
        v_sent.wake);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION df.signal(instance_id text, signal_name text, signal_data text DEFAULT '{}') RETURNS text
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM df._require(instance_id <> '', 'instance_id cannot be empty');
    PERFORM df._require(signal_name <> '', 'signal_name cannot be empty');
    PERFORM df._send(instance_id, df._handle(instance_id), signal_name,
        json_build_object('data', coalesce(df._parse_json(signal_data), to_json(signal_data))), NULL, true);
    RETURN 'OK';
END $$;

CREATE OR REPLACE FUNCTION df.signal_with(
    instance_id text, name text, data jsonb DEFAULT NULL, match text DEFAULT NULL, key text DEFAULT NULL,
    keep boolean DEFAULT true
) RETURNS boolean LANGUAGE sql
RETURN df._send(instance_id, df._handle(instance_id), df._address(name, match), json_build_object('data', data), key, keep);

CREATE OR REPLACE FUNCTION df._unpark(p_id text) RETURNS void LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due SET state = 'ready', sends = 0, waiting_since = coalesce(waiting_since, now()),
        written_by = pg_current_xact_id()
    WHERE instance_id = p_id AND state = 'parked';
    SELECT df._note_news();
$$;

-- Pause a run and its descendants, or end their pause. Says whether the run is live.
CREATE OR REPLACE FUNCTION df._pause(p_id text, p_handle uuid, p_is_paused boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_ids text[] := ARRAY(SELECT id FROM df._runs WHERE id = p_id AND handle = p_handle);
    v_is_live boolean := false;
    v_id text;
BEGIN
    WHILE cardinality(v_ids) > 0 LOOP
        -- FOR UPDATE waits for any claim that is being granted, and makes the gate refuse later ones until this commits.
        v_ids := ARRAY(SELECT id FROM df.instances
            WHERE id = ANY (v_ids) AND status IN ('pending', 'running') ORDER BY id FOR UPDATE);
        v_is_live := v_is_live OR cardinality(v_ids) > 0;
        FOR v_id IN UPDATE df._runs SET is_paused = p_is_paused
        WHERE id = ANY (v_ids) AND is_paused <> p_is_paused RETURNING id LOOP
            PERFORM df._unpark(v_id) WHERE NOT p_is_paused;
            -- At REPEATABLE READ this misses the rows that were parked after the snapshot, so have a slot unpark the run again.
            PERFORM df._add_errand(namespace, json_build_object('unparks', id)) FROM df._runs
            WHERE id = v_id AND NOT p_is_paused AND current_setting('transaction_isolation') <> 'read committed';
        END LOOP;
        v_ids := ARRAY(SELECT id FROM df._runs WHERE parent_id = ANY (v_ids) AND ended_at IS NULL);
    END LOOP;
    RETURN v_is_live;
END $$;

CREATE OR REPLACE FUNCTION df.pause(instance_id text) RETURNS boolean LANGUAGE sql
RETURN df._pause(instance_id, df._handle(instance_id), true);

-- Record a cancel. Returns true if the run ends at once, false if it may first have steps to undo,
-- and NULL if there is no such live run.
CREATE OR REPLACE FUNCTION df._request_cancel(p_id text, p_handle uuid, p_reason text, p_undo boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_has_undo boolean;
    v_parents text[] := ARRAY[p_id];
    v_cancelled text[] := '{}';
    v_child record;
BEGIN
    -- FOR UPDATE waits for any outcome that is being committed, and makes df._may_commit refuse later ones.
    PERFORM FROM df.instances
    WHERE id = p_id AND EXISTS (SELECT FROM df._runs WHERE id = p_id AND handle = p_handle) FOR UPDATE;
    PERFORM df._pause(id, handle, false) FROM df._runs WHERE id = p_id AND handle = p_handle AND is_paused;
    UPDATE df._runs
    SET cancel_reason = coalesce(cancel_reason, p_reason, ''), has_undo = has_undo AND p_undo,
        cancelled_by = coalesce(cancelled_by, pg_current_xact_id())
    WHERE id = p_id AND handle = p_handle AND ended_at IS NULL RETURNING has_undo INTO v_has_undo;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM df._wake(p_id);
    -- Only the outermost cancel goes through the descendants, in a loop. With recursion, a deep family would overflow the stack.
    WHILE cardinality(v_parents) > 0 AND pg_trigger_depth() <= 1 LOOP
        FOR v_child IN
            SELECT c.id, c.parent_id FROM unnest(v_parents) parent JOIN df._runs r ON r.id = parent
            JOIN df._due d ON d.instance_id = parent JOIN df._runs c ON c.id = d.child_id
            WHERE c.parent_id = parent AND NOT (d.is_undo AND r.has_undo)
              -- A fork may be about to wait for a child with a key of its own. The parent's advance, which comes later, decides.
              AND (starts_with(c.key, 'child:') OR NOT df._has_pending_fork(parent))
        LOOP
            IF df._give_up_child(v_child.id, v_child.parent_id, format('its parent %s was cancelled', v_child.parent_id),
                p_undo) THEN
                v_cancelled := v_cancelled || v_child.id;
            END IF;
        END LOOP;
        v_parents := v_cancelled;
        v_cancelled := '{}';
    END LOOP;
    RETURN NOT v_has_undo;
END $$;

-- Roles keep pg_durable's right to update status, and the one change they can make is a real cancel.
CREATE OR REPLACE FUNCTION df._before_status_change() RETURNS trigger
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_how json := nullif(current_setting('df.cancel', true), '');
BEGIN
    IF NEW.status = 'cancelled' AND OLD.status IN ('pending', 'running') THEN
        IF NOT df._request_cancel(OLD.id, df._handle(OLD.id), coalesce(v_how ->> 'reason', 'Cancelled by user'),
                                  coalesce((v_how ->> 'undo')::boolean, true)) THEN
            NEW.status := OLD.status;
        END IF;
    ELSIF row_security_active(TG_RELID) THEN
        RAISE EXCEPTION 'the status of instance % is set by the engine; only a live run can be changed, to ''cancelled''', OLD.id
            USING ERRCODE = 'insufficient_privilege';
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER status_change BEFORE UPDATE OF status ON df.instances
FOR EACH ROW WHEN (OLD.status IS DISTINCT FROM NEW.status) EXECUTE FUNCTION df._before_status_change();

-- Cancel a run. Returns false if it had already ended.
CREATE OR REPLACE FUNCTION df._cancel(p_id text, p_reason text, p_undo boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM df._handle(p_id);
    PERFORM FROM df.instances WHERE id = p_id AND status IN ('pending', 'running') FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM set_config('df.cancel', json_build_object('reason', p_reason, 'undo', p_undo)::text, true);
    UPDATE df.instances SET status = 'cancelled', updated_at = now() WHERE id = p_id;
    PERFORM set_config('df.cancel', '', true);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION df.cancel(instance_id text, reason text DEFAULT 'Cancelled by user') RETURNS text
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._cancel(instance_id, reason, true);
    SELECT format('Instance %s cancelled: %s', instance_id, reason);
$$;

-- Make a failed run live again. Its next advance carries what it had done into a new generation.
CREATE OR REPLACE FUNCTION df._resume(p_id text, p_handle uuid, p_value json) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_status text;
    v_run df._runs;
BEGIN
    PERFORM df._require(EXISTS (SELECT FROM df._runs WHERE id = p_id AND handle = p_handle),
        'Instance not found or access denied: ' || p_id);
    SELECT status INTO v_status FROM df.instances WHERE id = p_id FOR UPDATE;
    SELECT * INTO v_run FROM df._runs WHERE id = p_id;
    PERFORM df._require(v_status = 'failed', format('run %s is %s, and only a failed run can be resumed', p_id, v_status));
    PERFORM df._require(v_run.progress ->> 'undo_begun' IS NULL,
        format('run %s cannot be resumed, because its steps have been undone; '
               'fork it from the first of those, or start a new run', p_id));
    PERFORM df._check_value(p_value, 'the result');
    PERFORM df._require(p_value IS NULL OR NOT EXISTS (SELECT FROM df._tasks WHERE instance_id = p_id AND key >= 0),
        format('run %s is an adopted Celery call, so only its task can give it a result; resume it without one', p_id));

    UPDATE df.instances SET status = 'running', updated_at = now() WHERE id = p_id;
    UPDATE df._runs SET version = version + 1, resumes = resumes + 1, error = NULL, ended_at = NULL WHERE id = p_id;
    DELETE FROM df._due WHERE instance_id = p_id;
    PERFORM df._wake(p_id, 'resume', json_build_object('value', p_value, 'error', v_run.error, 'carries', true));
END $$;

-- End a pause, or else resume a failed run. Returns a warning if the run has a parent that will not take its result, and
-- otherwise ''.
CREATE OR REPLACE FUNCTION df._go_on(p_id text, p_handle uuid, p_value json) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (SELECT is_paused FROM df._runs WHERE id = p_id) THEN
        PERFORM df._require(p_value IS NULL, format('run %s is paused, and has no failed step to give a result to', p_id));
        PERFORM df._pause(p_id, p_handle, false);
        RETURN '';
    END IF;
    PERFORM df._resume(p_id, p_handle, p_value);
    RETURN coalesce((
        SELECT format('run %s is resumed, but its parent %s ', p_id, i.id) || CASE i.status
            WHEN 'failed' THEN 'has failed, and takes its result only when it is resumed too'
            WHEN 'running' THEN 'has already been told of its failure, and will not take its result'
            ELSE format('is %s, and will not take its result', i.status) END
        FROM df._runs r JOIN df.instances i ON i.id = r.parent_id
        WHERE r.id = p_id AND starts_with(r.key, 'on_end:') IS NOT TRUE AND NOT r.is_detached), '');
END $$;

CREATE OR REPLACE FUNCTION df.resume(instance_id text, result jsonb DEFAULT NULL) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_note text := df._go_on(instance_id,
        df._handle(instance_id), CASE WHEN result IS NOT NULL THEN json_build_object('data', result) END);
BEGIN
    IF v_note <> '' THEN
        RAISE WARNING '%', v_note;
    END IF;
    RETURN 'OK';
END $$;

CREATE OR REPLACE FUNCTION df._refuse_in_workflow(p_function text) RETURNS void LANGUAGE sql
RETURN df._require(NOT df._in_workflow(), format('df.%s() cannot be called inside a workflow', p_function));

CREATE OR REPLACE FUNCTION df.await_instance(instance_id text, timeout_seconds integer DEFAULT 30) RETURNS text
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    v_deadline timestamptz := clock_timestamp() + make_interval(secs => timeout_seconds);
    v_transaction xid8 := pg_current_xact_id_if_assigned();
    v_status text;
BEGIN
    PERFORM df._refuse_in_workflow('await_instance');
    PERFORM df._require(timeout_seconds > 0, 'Timeout must be positive');
    LOOP
        v_status := df.status(instance_id);
        IF v_status IS NULL THEN
            RAISE EXCEPTION 'Instance not found: %', instance_id USING ERRCODE = 'DF002';
        ELSIF v_status NOT IN ('pending', 'running') THEN
            RETURN df._helper_result('await_instance', v_status);
        ELSIF EXISTS (SELECT FROM df._runs r WHERE r.id = instance_id AND v_transaction IN (r.started_by, r.cancelled_by))
           OR EXISTS (SELECT FROM df._signals s WHERE s.instance_id = instance_id AND s.sent_by = v_transaction) THEN
            RAISE EXCEPTION 'Instance % was started, signalled or cancelled in this same transaction, '
                'which takes effect only at commit', instance_id
                USING HINT = 'COMMIT first, then wait.';
        ELSIF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
            RAISE EXCEPTION 'a % transaction would never see instance % end', current_setting('transaction_isolation'),
                instance_id
                USING HINT = 'Wait at READ COMMITTED.';
        ELSIF clock_timestamp() >= v_deadline THEN
            RAISE EXCEPTION 'Timeout after %s waiting for instance % (status: %)', timeout_seconds, instance_id, v_status
                USING HINT = 'df.explain() shows where it is. A run that stays pending has no worker.';
        END IF;
        PERFORM pg_sleep(0.1);
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION df.wait_for_completion(instance_id text, timeout_seconds integer DEFAULT 30) RETURNS text
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RAISE WARNING 'df.wait_for_completion() is deprecated; use df.await_instance()';
    RETURN df.await_instance(instance_id, timeout_seconds);
END $$;

-- These filter by owner themselves, since superusers and the schema's owner bypass row security.

CREATE OR REPLACE FUNCTION df.setvar(name text, value text) RETURNS text
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._refuse_in_workflow('setvar');
    INSERT INTO df.vars (name, value) VALUES ($1, $2) ON CONFLICT (owner, name) DO UPDATE SET value = $2;
    SELECT df._helper_result('setvar', 'OK');
$$;

CREATE OR REPLACE FUNCTION df.getvar(name text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN (SELECT v.value FROM df.vars v WHERE v.owner = df._current_role() AND v.name = getvar.name);

CREATE OR REPLACE FUNCTION df.unsetvar(name text) RETURNS text
LANGUAGE sql STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._refuse_in_workflow('unsetvar');
    DELETE FROM df.vars WHERE owner = df._current_role() AND name = $1;
    SELECT df._helper_result('unsetvar', 'OK');
$$;

CREATE OR REPLACE FUNCTION df.clearvars() RETURNS text LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._refuse_in_workflow('clearvars');
    DELETE FROM df.vars WHERE owner = df._current_role();
    SELECT df._helper_result('clearvars', 'OK');
$$;
