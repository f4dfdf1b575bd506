-- Deleting runs on request, with their descendants.

-- Delete a run, and return whether it is gone. It is an error if the run or a descendant is still live, unless p_cancels.
-- If the cancel leaves undo steps to run, a worker deletes the run after them.
CREATE OR REPLACE FUNCTION df._delete(p_id text, p_handle uuid, p_cancels boolean, p_raises boolean DEFAULT true) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    v_namespace text := (SELECT namespace FROM df._runs WHERE id = p_id AND handle = p_handle);
    v_ids text[] := ARRAY[p_id];
    v_family text[] := '{}';
    v_live text;
BEGIN
    WHILE cardinality(v_ids) > 0 AND v_namespace IS NOT NULL LOOP
        PERFORM FROM df.instances WHERE id = ANY (v_ids) ORDER BY id FOR UPDATE;
        PERFORM df._cancel(id, 'it is being deleted', true) FROM df._runs WHERE id = ANY (v_ids) AND p_cancels AND cancel_reason IS NULL;
        v_family := v_family || v_ids;
        v_ids := ARRAY(SELECT id FROM df._runs WHERE parent_id = ANY (v_ids));
    END LOOP;
    SELECT id INTO v_live FROM df.instances WHERE id = ANY (v_family) AND status IN ('pending', 'running') ORDER BY id <> p_id LIMIT 1;
    IF FOUND OR v_namespace IS NULL THEN
        PERFORM df._require(p_cancels OR NOT p_raises OR v_live IS NULL, format(
            'run %s has not ended%s: wait for it, or delete with cancel', v_live, CASE WHEN v_live <> p_id THEN ', and is a descendant of ' || p_id END));
        INSERT INTO df._erasures (namespace, instance_id) SELECT v_namespace, p_id WHERE p_cancels AND v_live IS NOT NULL;
        RETURN false;
    END IF;
    INSERT INTO df._erasures (namespace, task_ids)
    SELECT v_namespace, array_agg(task_id) FROM (
        SELECT task_id, row_number() OVER () / 1000 AS batch FROM (
            SELECT task_id FROM df._attempts WHERE instance_id = ANY (v_family)
            UNION SELECT task_id FROM df._due WHERE instance_id = ANY (v_family) AND task_id IS NOT NULL) tasks
    ) numbered GROUP BY batch;
    DELETE FROM df.instances WHERE id = ANY (v_family);
    -- An abandoned task's row stays while it holds a limit, and needs none of its arguments for that.
    UPDATE df._due SET payload = NULL, progress = NULL WHERE instance_id = ANY (ARRAY(SELECT '~' || unnest(v_family)));
    UPDATE df._runs SET forked_from = NULL WHERE forked_from = ANY (v_family);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION df.delete(instance_id text, cancel boolean DEFAULT false) RETURNS boolean LANGUAGE sql STRICT
RETURN df._delete(instance_id, df._handle(instance_id), cancel);

-- For a worker: finish the deletes whose runs have ended, and take some task ids for the result backend to forget.
CREATE OR REPLACE FUNCTION df._erase(p_namespace text) RETURNS json LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_left record;
    v_ids json;
BEGIN
    FOR v_left IN
        SELECT e.id, instance_id, (SELECT handle FROM df._runs WHERE id = instance_id) FROM df._erasures e
        WHERE namespace = p_namespace AND instance_id IS NOT NULL AND (SELECT ended_at IS NULL FROM df._runs WHERE id = instance_id) IS NOT TRUE
        LIMIT 200 FOR UPDATE SKIP LOCKED
    LOOP
        IF v_left.handle IS NULL OR df._delete(v_left.instance_id, v_left.handle, false, false) THEN
            DELETE FROM df._erasures WHERE id = v_left.id;
        END IF;
    END LOOP;
    WITH taken AS (
        DELETE FROM df._erasures WHERE id = ANY (ARRAY(
            SELECT id FROM df._erasures WHERE namespace = p_namespace AND task_ids IS NOT NULL LIMIT 20 FOR UPDATE SKIP LOCKED)) RETURNING task_ids
    )
    SELECT coalesce(json_agg(task_id), '[]') INTO v_ids FROM taken, unnest(task_ids) task_id;
    RETURN v_ids;
END $$;
