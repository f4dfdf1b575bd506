-- What a run has abandoned, and is still going on: a task that holds a limit, or a child that is being undone.
--
-- Its due row is put back with the run's id in abandoned_by and no instance_id, which hides it from the run. Until that row is
-- gone, the structures around it keep their permits in limits. If it is a child's, the run's own undo steps wait too.

-- Whether a run has been cancelled and has yet to end, or has left something going on.
CREATE OR REPLACE FUNCTION df._is_winding_down(p_id text) RETURNS boolean LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    RETURN EXISTS (SELECT FROM df._runs WHERE id = p_id AND cancel_reason IS NOT NULL AND ended_at IS NULL)
        OR EXISTS (SELECT FROM df._due WHERE abandoned_by = p_id);
END $$;

-- A child that a run has abandoned, and that is winding down.
CREATE OR REPLACE FUNCTION df._abandoned_child(p_id text) RETURNS text LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    RETURN (SELECT child_id FROM df._due WHERE abandoned_by = p_id AND kind = 'errand' LIMIT 1);
END $$;

-- Put a deleted due row back if what it stands for is still going on. Otherwise free its permits.
CREATE OR REPLACE FUNCTION df._on_due_deleted() RETURNS trigger LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_is_abandoned boolean := OLD.abandoned_by IS NOT NULL;
BEGIN
    IF OLD.child_id IS NOT NULL THEN
        -- Unless the child has ended, it is too early to tell: it is cancelled, or its own rows are put back, after this.
        IF NOT v_is_abandoned AND (
            df._is_winding_down(OLD.child_id)
                OR NOT EXISTS (SELECT FROM df._runs WHERE id = OLD.child_id AND ended_at IS NOT NULL)
        ) THEN
            INSERT INTO df._due (abandoned_by, namespace, kind, state, due_at, anchor, item, child_id)
            VALUES (OLD.instance_id, OLD.namespace, 'errand', 'scheduled', clock_timestamp() + '50 ms', OLD.anchor, OLD.item,
                OLD.child_id);
        END IF;
    ELSIF (OLD.token IS NOT NULL OR OLD.is_opaque) AND NOT v_is_abandoned THEN
        OLD.abandoned_by := OLD.instance_id;
        OLD.instance_id := NULL;
        OLD.last_node := NULL;
        OLD.race := NULL;
        OLD.written_by := pg_current_xact_id();
        INSERT INTO df._due SELECT OLD.*;
    ELSIF OLD.holds IS NOT NULL THEN
        PERFORM df._add_errand(OLD.namespace, json_build_object(
            'buckets', OLD.holds, 'frees', true, 'run', OLD.instance_id, 'first', OLD.node, 'last', OLD.limits -> 'last',
            'item', OLD.item, 'limits', OLD.limits));
    ELSIF OLD.blocked_on IS NOT NULL AND (OLD.state = 'ready' OR OLD.cost > 1) THEN  -- Room may have been kept for it.
        PERFORM df._add_errand(OLD.namespace, json_build_object('buckets', ARRAY[OLD.blocked_on]));
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER deleted AFTER DELETE ON df._due FOR EACH ROW WHEN (OLD.limits IS NOT NULL OR OLD.child_id IS NOT NULL)
EXECUTE FUNCTION df._on_due_deleted();

-- Whether a structure has abandoned something that is still going on.
CREATE OR REPLACE FUNCTION df._has_abandoned_work(p_id text, p_first integer, p_last integer, p_item integer[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM df._due
    WHERE abandoned_by = p_id AND item BETWEEN p_item AND p_item || 2147483647 AND (anchor BETWEEN p_first AND p_last
        -- An erased run no longer says which structure a returned graph was in.
        OR anchor > 10000
        AND (EXISTS (SELECT FROM df._returned_in(p_id, p_first, p_last, p_item) WHERE anchor BETWEEN first AND last)
                               OR NOT EXISTS (SELECT FROM df._runs WHERE id = p_id)));
    RETURN FOUND;
END $$;
