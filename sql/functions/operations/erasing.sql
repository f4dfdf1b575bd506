-- Deleting runs, with all that the engine kept for them.

-- Delete these graphs, except for those that some run still has. What cannot be told in this transaction is left to an errand.
CREATE OR REPLACE FUNCTION df._forget_graphs(p_namespace text, p_graphs bigint[]) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_locked bigint[] := '{}';
    v_unused bigint[] := '{}';
    v_left bigint[];
BEGIN
    IF current_setting('transaction_isolation') = 'read committed' THEN
        -- At any other level, it would miss runs that have just started.
        -- Deletes take turns, or two could each keep the graph for the other's run.
        v_locked := ARRAY(SELECT id FROM df._graphs WHERE id = ANY (p_graphs) FOR NO KEY UPDATE SKIP LOCKED);
        v_unused := ARRAY(SELECT g FROM unnest(v_locked) g WHERE (SELECT min(graph_id) FROM df._runs WHERE graph_id = g) IS NULL);
        -- A start that has not committed holds a lock on its graph, so that is skipped. The second statement sees those that have
        -- committed.
        v_left := ARRAY(SELECT id FROM df._graphs WHERE id = ANY (v_unused) FOR UPDATE SKIP LOCKED);
        DELETE FROM df._graphs g WHERE id = ANY (v_left) AND (SELECT min(graph_id) FROM df._runs WHERE graph_id = g.id) IS NULL;
    END IF;
    v_left := ARRAY(SELECT id FROM df._graphs WHERE id = ANY (p_graphs) AND (id <> ALL (v_locked) OR id = ANY (v_unused)));
    PERFORM df._add_errand(p_namespace, json_build_object('graphs', v_left), clock_timestamp() + '1 s') WHERE v_left <> '{}';
END $$;

-- Delete what is kept beside df._runs for runs that are gone. A signal locks nothing, so it can commit after its run's delete.
-- Its wake then brings a slot here, which is why the due rows are deleted before the signals.
CREATE OR REPLACE FUNCTION df._sweep(p_ids text[]) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM df._debounces WHERE instance_id = ANY (p_ids);
    DELETE FROM df._values WHERE instance_id = ANY (p_ids);
    DELETE FROM df._due WHERE instance_id = ANY (p_ids);
    DELETE FROM df._executions WHERE instance_id = ANY (p_ids);
    DELETE FROM df._bindings WHERE instance_id = ANY (p_ids);
    DELETE FROM df._attempts WHERE instance_id = ANY (p_ids);
    DELETE FROM df._tasks WHERE instance_id = ANY (p_ids);
    DELETE FROM df._returned WHERE instance_id = ANY (p_ids);
    DELETE FROM df._shared_steps WHERE instance_id = ANY (p_ids);
    DELETE FROM df._signal_keys WHERE instance_id = ANY (p_ids);
    DELETE FROM df._signals WHERE instance_id = ANY (p_ids);
    DELETE FROM df._streams WHERE instance_id = ANY (p_ids);
    IF FOUND THEN
        DELETE FROM df._stream_events WHERE instance_id = ANY (p_ids);
    END IF;
    -- An abandoned task's row stays while it holds a limit, and needs none of its arguments for that.
    UPDATE df._due SET payload = NULL, progress = NULL WHERE abandoned_by = ANY (p_ids);
    WHILE FOUND LOOP
        DELETE FROM df._due WHERE abandoned_by = ANY (p_ids) AND child_id IS NOT NULL AND NOT df._is_winding_down(child_id);
    END LOOP;
END $$;

-- Deleting an instance, by retention or by hand, deletes all that the engine kept for it.
CREATE OR REPLACE FUNCTION df._on_instances_deleted() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_ids text[] := ARRAY(SELECT id FROM deleted);
    v_gone record;
BEGIN
    UPDATE df._runs SET ended_at = now(), error = '{"type": "Deleted", "message": "it was deleted"}'
    WHERE id = ANY (v_ids) AND ended_at IS NULL;
    IF FOUND THEN
        PERFORM df._report_to_parents(id) FROM unnest(v_ids) id;
    END IF;
    FOR v_gone IN
        WITH gone AS (DELETE FROM df._runs WHERE id = ANY (v_ids) RETURNING id, namespace, graph_id, tags, created_at, parent_id),
        untagged AS (
            DELETE FROM df._tags t USING gone, jsonb_each_text(tags)
            WHERE (t.tag, t.created_at, t.instance_id) = (df._tag(key, value), gone.created_at, gone.id)
        )
        SELECT namespace, array_agg(DISTINCT graph_id) AS graphs, array_agg(DISTINCT parent_id) AS parents FROM gone GROUP BY 1
    LOOP
        -- It may have been kept for one of these.
        UPDATE df._runs SET is_spared = false WHERE id = ANY (v_gone.parents) AND is_spared;
        PERFORM df._forget_graphs(v_gone.namespace, v_gone.graphs);
    END LOOP;
    -- A step may be deleting its own run. With `limits`, its row lives on as an abandoned one, by which df._settle lets it
    -- commit.
    IF df._in_workflow() OR EXISTS (SELECT FROM pg_cursors WHERE name = 'pgdurable_atomic') THEN
        UPDATE df._due SET limits = '{}'
        WHERE instance_id = ANY (v_ids) AND state = 'claimed' AND limits IS NULL AND NOT df._has_effect(payload);
    END IF;
    PERFORM df._sweep(v_ids);
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER deleted AFTER DELETE ON df.instances REFERENCING OLD TABLE AS deleted
FOR EACH STATEMENT EXECUTE FUNCTION df._on_instances_deleted();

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
        PERFORM df._cancel(id, 'it is being deleted', true) FROM df._runs
        WHERE id = ANY (v_ids) AND p_cancels AND cancel_reason IS NULL;
        v_family := v_family || v_ids;
        v_ids := ARRAY(SELECT id FROM df._runs WHERE parent_id = ANY (v_ids));
    END LOOP;
    SELECT id INTO v_live FROM df.instances
    WHERE id = ANY (v_family) AND status IN ('pending', 'running') ORDER BY id <> p_id LIMIT 1;
    IF FOUND OR v_namespace IS NULL THEN
        PERFORM df._require(p_cancels OR NOT p_raises OR v_live IS NULL, format(
            'run %s has not ended%s: wait for it, or delete with cancel',
            v_live, CASE WHEN v_live <> p_id THEN ', and is a descendant of ' || p_id END));
        INSERT INTO df._erasures (namespace, instance_id) SELECT v_namespace, p_id WHERE p_cancels AND v_live IS NOT NULL;
        RETURN false;
    END IF;
    INSERT INTO df._erasures (namespace, task_ids)
    SELECT v_namespace, array_agg(task_id) FROM (
        SELECT task_id, row_number() OVER () / 1000 AS batch FROM (
            SELECT task_id::text FROM df._attempts WHERE instance_id = ANY (v_family) AND attempt > 0
            UNION SELECT task_id FROM df._tasks WHERE instance_id = ANY (v_family) AND task_id IS NOT NULL
            UNION SELECT task_id::text FROM df._due WHERE instance_id = ANY (v_family) AND task_id IS NOT NULL) tasks
    ) numbered GROUP BY batch;
    DELETE FROM df.instances WHERE id = ANY (v_family);
    UPDATE df._runs SET forked_from = NULL WHERE forked_from = ANY (v_family);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION df.delete(instance_id text, cancel boolean DEFAULT false) RETURNS boolean LANGUAGE sql STRICT
RETURN df._delete(instance_id, df._handle(instance_id), cancel);

-- For a worker: finish the deletes whose runs have ended, and take some task ids for the result backend to forget.
CREATE OR REPLACE FUNCTION df._erase(p_namespace text) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off SET lock_timeout = 10 AS $$
DECLARE
    v_left record;
    v_ids json;
BEGIN
    FOR v_left IN
        SELECT e.id, instance_id, (SELECT handle FROM df._runs WHERE id = instance_id) FROM df._erasures e
        WHERE namespace = p_namespace AND instance_id IS NOT NULL
          AND (SELECT ended_at IS NULL FROM df._runs WHERE id = instance_id) IS NOT TRUE
        LIMIT 200 FOR UPDATE SKIP LOCKED
    LOOP
        BEGIN
            IF v_left.handle IS NULL OR df._delete(v_left.instance_id, v_left.handle, false, false) THEN
                DELETE FROM df._erasures WHERE id = v_left.id;
            END IF;
        EXCEPTION WHEN lock_not_available THEN  -- It must not hold up the others.
        END;
    END LOOP;
    WITH taken AS (
        DELETE FROM df._erasures WHERE id = ANY (ARRAY(
            SELECT id FROM df._erasures WHERE namespace = p_namespace AND task_ids IS NOT NULL LIMIT 20 FOR UPDATE SKIP LOCKED))
            RETURNING task_ids
    )
    SELECT coalesce(json_agg(task_id), '[]') INTO v_ids FROM taken, unnest(task_ids) task_id;
    RETURN v_ids;
END $$;
