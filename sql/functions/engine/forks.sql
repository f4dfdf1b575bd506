-- Forks: a new run with a copy of its original's state, and a request to move.

-- Make a run that has just been started into a fork, by copying all that its original has done.
CREATE OR REPLACE FUNCTION df._copy_run(p_id text, p_handle uuid, p_original text, p_original_handle uuid, p_move jsonb)
RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_original df._runs;
BEGIN
    PERFORM FROM df.instances WHERE id = (SELECT id FROM df._runs WHERE id = p_original AND handle = p_original_handle) FOR SHARE;
    SELECT * INTO STRICT v_original FROM df._runs WHERE id = p_original AND handle = p_original_handle;
    PERFORM df._require(v_original.upgrade -> 'forked_at' IS NULL,
        format('run %s is a fork that has not begun; fork its original', p_original));
    -- Steps that are not folded in would be missing from the copy. If a step to go on from is named, the move checks for that
    -- itself.
    PERFORM df._require(p_move ->> 'cut' IS NOT NULL AND v_original.cancel_reason IS NULL OR NOT df._has_unfolded(p_original),
        format('run %s has steps that a worker has yet to take in; fork it once it waits, is paused or has ended', p_original));
    UPDATE df._runs
    SET forked_from = p_original, vars = v_original.vars, progress = v_original.progress::jsonb - 'undo_begun',
        upgrade = p_move || jsonb_build_object(
            'original', p_original, 'forked_at', v_original.resumes, 'has_undone', df._is_undone(v_original),
            'edition', gen_random_uuid())
    WHERE id = p_id AND handle = p_handle AND started_by = pg_current_xact_id() AND upgrade IS NULL;
    PERFORM df._require(FOUND, 'only a run that has just been started can be made a fork');
    INSERT INTO df._executions
    SELECT p_id, node, item, generation, stamp, status, df._keep(p_id, df._whole(p_original, value)), error, progress
    FROM df._all_executions(p_original);
    INSERT INTO df._bindings
    SELECT p_id, node, item, name, generation, df._keep(p_id, df._whole(p_original, value)), bound_at FROM df._bindings
    WHERE instance_id = p_original;
    INSERT INTO df._returned
    SELECT p_id, first, last, task, item, generation, has_undo, graph, mount FROM df._returned WHERE instance_id = p_original;
    INSERT INTO df._signal_keys SELECT p_id, digest, namespace, sent_at FROM df._signal_keys WHERE instance_id = p_original;
    -- An ask that is repeated with one of those keys gets its answer.
    PERFORM df._append(p_id, name, json_build_array(value), node, item, NULL, NULL) FROM df._stream_events
    WHERE instance_id = p_original AND starts_with(name, df._answer_stream('')) AND superseded IS NULL;
    -- The kept signals come along, since their keys would refuse them if they were sent again.
    INSERT INTO df._signals (instance_id, name, data)
    SELECT p_id, name, data FROM df._signals s
    WHERE instance_id = p_original AND (SELECT payload ->> 'is_fleeting' FROM df._due WHERE id = s.wake) IS DISTINCT FROM 'true'
    ORDER BY id;
    PERFORM df._wake(p_id, 'upgrade');  -- The original waits for the move, so that must not wait its turn.
END $$;

-- p_settings are those of the fork's workflow, if the caller has it. Otherwise they are the published ones.
CREATE OR REPLACE FUNCTION df._fork(
    p_id text, p_from text, p_input json, p_graph jsonb, p_workflow text, p_key text, p_settings jsonb, OUT id text,
    OUT created boolean
) LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_handle uuid := df._handle(p_id);
    v_run df._runs := (SELECT r FROM df._runs r WHERE r.id = p_id);
    v_graph jsonb := df._graph_of(p_id, v_handle);
    v_workflow text := coalesce(p_workflow, v_run.workflow);
    v_settings jsonb := df._undebounced(coalesce(p_settings, df._settings_of(v_run.namespace, v_workflow), '{}'));
    v_start json;
BEGIN
    PERFORM df._ask_upgrade('{}', p_graph, NULL) WHERE p_graph IS NOT NULL;
    IF v_workflow IS NOT DISTINCT FROM v_run.workflow THEN
        -- The original has those, or what its start gave in their place.
        v_settings := v_settings #- '{flow,priority}' #- '{flow,tags}';
        IF p_input IS NULL THEN  -- It has been validated, and lacks at most the defaults that a newer graph reads.
            v_settings := CASE WHEN p_graph IS NULL THEN '{}' ELSE v_settings - '{check,required,keys,tags}'::text[] END;
        END IF;
    END IF;
    -- The original's input may be valid for its own workflow alone.
    p_input := coalesce(p_input, df._with_members(coalesce(v_run.input, '{"data": null}'), '{"is_valid": false}'));
    v_start := df._with_settings(json_build_object('input', p_input), v_settings);
    SELECT s.id, s.created INTO id, created FROM df._start_in(
        v_graph, v_run.label, v_run.database, v_start -> 'input', p_key, false, v_run.attempts, v_workflow,
        NULL, v_run.submitted_by, v_run.namespace, df._inherit((v_start ->> 'flow')::jsonb, v_run)::json) s;
    IF created THEN
        PERFORM df._copy_run(id, df._handle(id), p_id, v_handle,
                             jsonb_build_object('graph', coalesce(p_graph, v_run.upgrade -> 'graph', v_graph), 'cut', p_from));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION df.fork(
    instance_id text, from_step text DEFAULT NULL, input jsonb DEFAULT NULL, fut text DEFAULT NULL, key text DEFAULT NULL)
RETURNS text LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._check_value(json_build_object('data', input), 'the input');
    SELECT id FROM df._fork(instance_id, from_step, CASE WHEN input IS NOT NULL THEN json_build_object('data', input) END,
                            CASE WHEN fut IS NOT NULL THEN df._root(fut) END, NULL, key, NULL);
$$;

-- Whether a run has a fork that is about to make its move.
CREATE OR REPLACE FUNCTION df._has_pending_fork(p_id text) RETURNS boolean LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN EXISTS (SELECT FROM df._runs WHERE forked_from = p_id AND ended_at IS NULL AND upgrade ? 'original');
END $$;

-- A fork keeps some of its original's finished steps. Of the runs that have such a step, the last to fail undoes it, and none
-- does once one of them has completed. An original that had ended before the fork does not count.
CREATE OR REPLACE FUNCTION df._share_steps(p_id text, p_original text, p_steps json) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO df._shared_steps
    SELECT DISTINCT step, r.id, EXISTS (SELECT FROM df._shared_steps s WHERE s.step = given.step AND is_final)
    FROM json_array_elements_text(p_steps) given(step), df._runs r WHERE r.id IN (p_id, p_original) AND r.ended_at IS NULL
    ON CONFLICT DO NOTHING;
$$;

-- A run has completed, or else is ending without its shared steps. Returns those that it must not undo.
CREATE OR REPLACE FUNCTION df._leave_shared_steps(p_id text, p_has_completed boolean) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_steps text[] := ARRAY(SELECT step FROM df._shared_steps WHERE instance_id = p_id);
    v_kept json;
BEGIN
    -- Runs that fail together take turns, or each would leave the undo to the other.
    PERFORM FROM df._shared_steps WHERE step = ANY (v_steps) ORDER BY step, instance_id FOR UPDATE;
    SELECT coalesce(json_agg(DISTINCT step), '[]') INTO v_kept FROM df._shared_steps s
    WHERE step = ANY (v_steps)
      AND (is_final OR instance_id <> p_id AND (SELECT cancel_reason IS NULL OR has_undo FROM df._runs WHERE id = s.instance_id));
    DELETE FROM df._shared_steps WHERE instance_id = p_id;
    UPDATE df._shared_steps SET is_final = true WHERE p_has_completed AND step = ANY (v_steps);
    RETURN v_kept;
END $$;
