-- Child runs: starting one, hearing how it ended, and giving it up.
--
-- Here an advance locks runs other than its own, and a user's open transaction may have those. So it hardly waits for them, and
-- leaves its slot to other runs: see df._hold_up.

-- Tell the nodes that wait for a run how it ended. This only inserts: a parent locks its children,
-- so a child must not lock its parent's rows.
CREATE OR REPLACE FUNCTION df._report_to_parents(p_id text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO df._due (instance_id, namespace, kind, state, anchor, node, item, generation, race, payload, size)
    SELECT d.instance_id, d.namespace, 'outcome', 'ready', d.node, d.node, d.item, d.generation, d.race,
           json_build_object('value', r.result, 'error', r.error, 'child', p_id, 'link', d.id),
           coalesce(octet_length(r.result::text), 0)
    FROM df._due d, (SELECT df._whole(id, result) AS result, error, ended_at FROM df._runs WHERE id = p_id OFFSET 0) r
    WHERE d.child_id = p_id AND d.kind = 'child' AND r.ended_at IS NOT NULL;
    IF FOUND THEN
        PERFORM df._note_news();
    END IF;
END $$;

-- Whether one run is another, or waits for it through any chain of children.
CREATE OR REPLACE FUNCTION df._waits_for(p_waiter text, p_id text) RETURNS boolean
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE waiting(id) AS (
        SELECT p_id UNION SELECT d.instance_id FROM waiting w JOIN df._due d ON d.child_id = w.id
    )
    SELECT p_waiter IN (TABLE waiting);
$$;

CREATE OR REPLACE FUNCTION df._start_child(p_parent text, p_due uuid, p_child json) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = 10 AS $$
DECLARE
    v_parent df._runs;
    v_child record;
    v_graph jsonb;
    v_settings jsonb := p_child ->> 'settings';
    v_start json := p_child;
    v_holder df._runs;
BEGIN
    v_graph := p_child ->> 'graph';
    SELECT * INTO v_parent FROM df._runs WHERE id = p_parent;
    IF v_parent.resumes > 0 OR v_parent.forked_from IS NOT NULL OR p_child ->> 'is_retry' = 'true' THEN
        -- A parent that tries again resumes its failed child, or replaces one that cannot go on. A fork replaces its original's
        -- too.
        SELECT * INTO v_holder FROM df._runs
        WHERE id = (SELECT df._holder(p_child ->> 'key', df._acting_role(v_parent.submitted_by), v_parent.namespace,
            coalesce(v_parent.tenant, '')))
          AND parent_id IN (p_parent, v_parent.forked_from);
        IF v_holder.cancel_reason IS NOT NULL OR v_holder.progress ->> 'undo_begun' IS NOT NULL THEN
            PERFORM df._free_key(v_holder.id, v_holder.handle);
        ELSIF v_holder.parent_id = p_parent THEN
            PERFORM df._resume(id, v_holder.handle, NULL) FROM df.instances WHERE id = v_holder.id AND status = 'failed';
        END IF;
    END IF;
    IF v_graph IS NULL THEN
        SELECT graph, settings INTO v_graph, v_settings FROM df._workflow(v_parent.namespace, p_child ->> 'workflow');
    ELSIF v_settings IS NULL AND p_child ->> 'workflow' IS NOT NULL THEN  -- Its graph was stored before schema version 4.
        v_settings := df._settings_of(v_parent.namespace, p_child ->> 'workflow');
    END IF;
    IF v_settings IS NOT NULL THEN
        v_start := df._with_settings(p_child, df._undebounced(v_settings));
    END IF;
    SELECT * INTO v_child FROM df._start_in(
        v_graph, v_parent.label, v_parent.database, v_start -> 'input', p_child ->> 'key', false, v_parent.attempts,
        p_child ->> 'workflow', v_parent.trace, v_parent.submitted_by, v_parent.namespace,
        df._inherit((v_start ->> 'flow')::jsonb, v_parent)::json
    );
    IF v_child.created THEN
        UPDATE df._runs SET parent_id = p_parent, vars = v_parent.vars,
            (parent_node, parent_item) = (SELECT node, item FROM df._due WHERE id = p_due)
        WHERE id = v_child.id;
        -- A child is part of a run under way, so it does not wait behind new runs.
        UPDATE df._due SET line = 'under way' WHERE instance_id = v_child.id;
    ELSE
        -- The key belongs to an existing run. With this lock, either that run ends after this commit and finds the waiting row,
        -- or it has ended already and is reported below.
        PERFORM FROM df.instances WHERE id = v_child.id FOR SHARE;
        PERFORM df._require(NOT df._waits_for(v_child.id, p_parent), format(
            'the run with the key %L is this one, or waits for it, so neither could end; give the child another key',
            p_child ->> 'key'));
    END IF;
    UPDATE df._due SET child_id = v_child.id WHERE id = p_due;
    PERFORM df._report_to_parents(v_child.id);
EXCEPTION WHEN raise_exception OR data_exception OR insufficient_privilege OR SQLSTATE 'DF001' THEN
    UPDATE df._due SET kind = 'outcome', state = 'ready', payload = json_build_object(
        'error', json_build_object('type', 'GraphError', 'message', SQLERRM, 'sqlstate', SQLSTATE)
    ) WHERE id = p_due;
END $$;

-- A run no longer waits for another. If that is its child, hand it to any other run that waits for it, and otherwise cancel it.
-- Returns whether it was cancelled.
CREATE OR REPLACE FUNCTION df._give_up_child(p_id text, p_parent text, p_reason text, p_undo boolean) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    -- With this lock, a run that is about to wait for the child is either seen below, or finds it cancelled.
    PERFORM FROM df.instances WHERE id = p_id FOR UPDATE;
    IF NOT EXISTS (SELECT FROM df._runs WHERE id = p_id AND parent_id = p_parent) THEN
        RETURN false;
    END IF;
    UPDATE df._runs c SET parent_id = other.instance_id, parent_node = other.node, parent_item = other.item FROM (
        SELECT d.instance_id, d.node, d.item FROM df._due d JOIN df._runs r ON r.id = d.instance_id
        WHERE d.child_id = p_id AND r.id <> p_parent AND r.cancel_reason IS NULL LIMIT 1
    ) other WHERE c.id = p_id;
    RETURN CASE WHEN FOUND THEN false ELSE df._cancel(p_id, p_reason, p_undo) END;
END $$;

CREATE OR REPLACE FUNCTION df._give_up_children(p_parent text, p_ids text[]) RETURNS void LANGUAGE plpgsql STRICT
SET search_path = pg_catalog, pg_temp SET lock_timeout = 10 AS $$
BEGIN
    PERFORM df._give_up_child(id, p_parent, format('its parent %s no longer waits for it', p_parent), true) FROM unnest(p_ids) id;
END $$;

-- A paused run is ending. No resume will come for the hooks and the undo steps that were paused with it.
CREATE OR REPLACE FUNCTION df._unpause_children(p_parent text) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET lock_timeout = 10 AS $$
BEGIN
    PERFORM df._pause(id, handle, false) FROM df._runs WHERE parent_id = p_parent AND is_paused AND ended_at IS NULL;
END $$;
