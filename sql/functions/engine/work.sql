-- Handing out work: one order in which slots take it, and one gate that every attempt passes.

-- Whether a run still wants some work.
CREATE OR REPLACE FUNCTION df._is_wanted(p_due df._due, p_run df._runs) RETURNS boolean LANGUAGE sql
RETURN (p_run.cancel_reason IS NULL OR p_due.is_undo AND p_run.has_undo) AND coalesce(p_due.deadline > clock_timestamp(), true);

-- Whether some work may start now. If a claim is being passed on, its slot must have had the run's present graph and input.
CREATE OR REPLACE FUNCTION df._may_start(p_due df._due, p_run df._runs, p_level integer, p_passes boolean) RETURNS boolean
LANGUAGE sql
RETURN df._is_wanted(p_due, p_run) AND p_run.level <= p_level AND NOT p_run.is_paused AND p_run.upgrade IS NULL
   AND (p_run.edition IS NULL OR NOT p_passes OR p_due.payload ->> 'edition' = p_run.edition::text);

-- Keep a run from being cancelled until this transaction ends. Returns false if a cancel already has the lock.
CREATE OR REPLACE FUNCTION df._pin_run(p_id text) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM df.instances WHERE id = p_id FOR KEY SHARE SKIP LOCKED;
    RETURN FOUND;
END $$;

-- The gate. If the work may start, this claims it for the slot. p_due is its locked row, with any changes still to be written.
-- The answer is 'unwanted', or one of df._admit's. When a structure gets its permits, this writes the event that has it entered.
CREATE OR REPLACE FUNCTION df._gate(p_due df._due, p_slot df._slot, p_waits boolean DEFAULT false) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_admitted record;
BEGIN
    IF NOT df._pin_run(p_due.instance_id) THEN
        RETURN 'unwanted';
    END IF;
    IF p_due.limits -> 'needs' IS NOT NULL THEN
        IF (SELECT df._may_start(p_due, r, p_slot.level, NOT p_waits) FROM df._runs r
            WHERE r.id = p_due.instance_id) IS NOT TRUE THEN
            RETURN 'unwanted';
        END IF;
        v_admitted := df._admit(p_due, p_waits);
        IF v_admitted.answer <> 'claimed' THEN
            RETURN v_admitted.answer;
        END IF;
        p_due.holds := v_admitted.held;
        p_due.limited_at := v_admitted.at;
        IF p_due.limits ->> 'is_first' = 'true' THEN
            DELETE FROM df._debounces WHERE instance_id = p_due.instance_id;
        END IF;
    END IF;
    IF p_due.kind = 'limit' THEN
        UPDATE df._due
        SET state = 'holding', due_at = NULL, holds = p_due.holds, limited_at = p_due.limited_at,
            anchor = CASE WHEN limits ->> 'lasts' = 'true' THEN 0 ELSE anchor END
        WHERE id = p_due.id;
        INSERT INTO df._due (instance_id, namespace, kind, state, due_at, anchor, node, item, generation)
        VALUES (p_due.instance_id, p_due.namespace, 'timer', 'dispatched', clock_timestamp() + '0.5 s', p_due.anchor, p_due.node,
            p_due.item, p_due.generation);
        RETURN 'claimed';
    END IF;
    UPDATE df._due
    SET state = 'claimed', token = p_slot.token, worker = p_slot.worker, pid = p_slot.pid, claimed_at = clock_timestamp(),
        due_at = NULL, lost_at = NULL, is_opaque = false, progress = NULL, kind = 'work', queue = p_due.queue, line = p_due.line,
        priority = p_due.priority, anchor = p_due.anchor, item = p_due.item, task_id = p_due.task_id, node = p_due.node,
        generation = p_due.generation, stamp = p_due.stamp, payload = p_due.payload, attempt = p_due.attempt,
        retries = p_due.retries, deaths = p_due.deaths, sends = p_due.sends, last_node = p_due.last_node,
        last_at = p_due.last_at, size = p_due.size, limits = p_due.limits, holds = p_due.holds, limited_at = p_due.limited_at,
        was_turned_away = false
    WHERE id = p_due.id AND (p_due.holds IS NOT NULL
      OR (SELECT df._may_start(p_due, r, p_slot.level, NOT p_waits) FROM df._runs r WHERE r.id = p_due.instance_id));
    RETURN CASE WHEN FOUND THEN 'claimed' ELSE 'unwanted' END;
END $$;

CREATE OR REPLACE FUNCTION df._work_json(p_due df._due) RETURNS json LANGUAGE sql STABLE
RETURN json_build_object(
    'id', p_due.id, 'task_id', p_due.task_id, 'call', p_due.payload, 'generation', p_due.generation,
    'attempt', p_due.attempt, 'retries', p_due.retries, 'sends', p_due.sends, 'is_opaque', p_due.is_opaque, 'deaths', p_due.deaths
);

-- This is volatile so that it takes a new snapshot, and sees a pause that committed just before the caller pinned the run.
CREATE OR REPLACE FUNCTION df._is_paused(p_id text) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT is_paused FROM df._runs WHERE id = p_id);
END $$;

-- Take a locked row to the gate. If it is unwanted, make it wait: an advance will remove it, or else it is tried again later.
CREATE OR REPLACE FUNCTION df._grant(p_due df._due, p_slot df._slot) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_answer text := df._gate(p_due, p_slot, p_waits => true);
BEGIN
    IF v_answer = 'unwanted' AND p_due.abandoned_by IS NOT NULL THEN  -- It has not reported in time.
        DELETE FROM df._due WHERE id = p_due.id;
    ELSIF v_answer = 'unwanted' AND df._pin_run(p_due.instance_id) AND df._is_paused(p_due.instance_id) THEN
        -- It waits for df._unpark.
        UPDATE df._due
        SET state = 'parked', due_at = NULL, blocked_on = NULL, holds = NULL, lost_at = NULL, token = NULL, worker = NULL,
            is_opaque = false
        WHERE id = p_due.id;
        PERFORM df._add_errand(p_due.namespace, df._freeing(p_due.holds, p_due.limits))
        WHERE p_due.holds IS NOT NULL;
    ELSIF v_answer = 'unwanted' THEN
        UPDATE df._due
        SET state = 'scheduled', due_at = clock_timestamp() + interval '0.5 s', written_by = pg_current_xact_id(),
            blocked_on = NULL,
            lost_at = NULL, token = NULL, worker = NULL, is_opaque = false,
            level = coalesce((SELECT level FROM df._runs WHERE id = instance_id), level)
        WHERE id = p_due.id;
    END IF;
    IF v_answer = 'unwanted' THEN
        PERFORM df._stop_waiting(p_due);
        PERFORM df._end_emitting(p_due, 'retry') WHERE p_due.emitted IS NOT NULL AND p_due.instance_id IS NOT NULL;
    END IF;
    RETURN v_answer;
END $$;

-- Whether a ready row is for a slot, whatever its queue.
CREATE OR REPLACE FUNCTION df._is_for(p_slot df._slot, p_level smallint, p_written_by xid8) RETURNS boolean LANGUAGE sql STABLE
RETURN p_level <= p_slot.level AND (p_slot.is_in_test IS NOT TRUE OR p_written_by = pg_current_xact_id_if_assigned());

-- Among ready rows of equal priority, find the fair_by value whose turn is next, and lock and return its oldest row.
-- p_slot has at most one queue.
CREATE OR REPLACE FUNCTION df._next_in_turn(p_slot df._slot, p_line df._line, p_rank integer, p_priority integer) RETURNS df._due
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_head record;
    v_due df._due;
BEGIN
    FOR v_head IN
        SELECT q.name, head.turn
        FROM unnest(p_slot.queues || ''::text) q(name),
             (VALUES (0, (p_slot.turns ->> concat(p_line, ' ', p_slot.queues[1]))::bigint), (1, 9223372036854775807)) lap(
                 number, below),
             LATERAL (
                 SELECT turn, ready_at FROM df._due
                 WHERE state = 'ready' AND namespace = p_slot.namespace AND queue = q.name AND line = p_line AND rank = p_rank
                   AND priority = p_priority AND turn < lap.below AND df._is_for(p_slot, level, written_by)
                 ORDER BY turn DESC, ready_at LIMIT 1
             ) head
        ORDER BY lap.number, turn DESC, ready_at
    LOOP
        SELECT * INTO v_due FROM df._due
        WHERE state = 'ready' AND namespace = p_slot.namespace AND queue = v_head.name AND line = p_line AND rank = p_rank
          AND priority = p_priority AND turn <= v_head.turn AND df._is_for(p_slot, level, written_by)
        ORDER BY turn DESC, ready_at LIMIT 1 FOR UPDATE SKIP LOCKED;
        EXIT WHEN FOUND;
    END LOOP;
    RETURN v_due;
END $$;

-- The order. Lock and return the first ready row that a slot may take:
--
--   1. an advance of a run under way, which is cheap, and then an undo step;
--   2. the best priority: the run's, and then Celery's;
--   3. the slot's queues, in the order that it gives. A row for any slot counts as one of the first queue that has work;
--   4. runs under way before new ones, except when it is the new ones' turn;
--   5. turns between the values of fair_by;
--   6. the oldest.
--
-- An unsorted start may lead to work of any priority, so it goes ahead of all other new runs.
CREATE OR REPLACE FUNCTION df._first_in_order(p_slot df._slot) RETURNS df._due LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_head record;
    v_due df._due;
    v_narrowed df._slot := p_slot;
BEGIN
    FOR v_head IN
        SELECT part.queue, part.last, head.line, head.rank, head.priority, max(turn) OVER () > 0 AS takes_turns,
               coalesce(part.number, min(part.number) OVER ()) AS queue_number
        FROM (
            SELECT name, first, last, array_position(p_slot.queues, name) FROM unnest(p_slot.queues || ''::text) name,
                (VALUES ('advance'::df._line, 'under way'::df._line), ('new', 'new')) lines(first, last)
            UNION ALL VALUES ('', 'unsorted'::df._line, 'unsorted'::df._line, NULL::integer)
        ) part(queue, first, last, number), LATERAL (
            SELECT line, rank, priority, turn, ready_at FROM df._due
            WHERE state = 'ready' AND namespace = p_slot.namespace AND queue = part.queue
              AND line BETWEEN part.first AND part.last AND df._is_for(p_slot, level, written_by)
            ORDER BY line, rank, priority, turn DESC, ready_at LIMIT 1
        ) head
        ORDER BY least(line, 'under way'), rank,
                 CASE WHEN line <> 'unsorted' THEN priority
                      WHEN p_slot.favours_new IS NOT TRUE THEN min(priority) FILTER (WHERE line = 'under way')
                          OVER () END NULLS FIRST,
                 queue_number, (line = 'under way') = (p_slot.favours_new IS TRUE), line, ready_at
    LOOP
        IF v_head.takes_turns THEN
            v_narrowed.queues := p_slot.queues[v_head.queue_number:v_head.queue_number];
            v_due := df._next_in_turn(v_narrowed, v_head.line, v_head.rank, v_head.priority);
            EXIT WHEN v_due.id IS NOT NULL;
        END IF;
        SELECT * INTO v_due FROM df._due
        WHERE state = 'ready' AND namespace = p_slot.namespace AND queue = v_head.queue
          AND line BETWEEN v_head.line AND v_head.last AND df._is_for(p_slot, level, written_by)
        ORDER BY line, rank, priority, turn DESC, ready_at LIMIT 1 FOR UPDATE SKIP LOCKED;
        EXIT WHEN FOUND;
    END LOOP;
    RETURN v_due;
END $$;

-- Act on a locked row. The answer is that of df._take, or NULL if the row gives the slot nothing to do.
CREATE OR REPLACE FUNCTION df._serve(p_due df._due, p_slot df._slot) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_answer text := 'claimed';
BEGIN
    IF p_due.kind IN ('work', 'limit') THEN
        v_answer := df._grant(p_due, p_slot);
    ELSIF p_due.kind = 'errand' THEN
        v_answer := CASE WHEN NOT df._run_errand(p_due) THEN 'busy' END;
    ELSE
        -- The slot will lock the run in its next transaction, because doing so now would break the lock order. Meanwhile
        -- the event waits, and becomes ready again if the slot dies.
        UPDATE df._due
        SET state = 'dispatched', due_at = clock_timestamp() + interval '0.5 s' * 2 ^ least(sends, 4), sends = sends + 1,
            written_by = pg_current_xact_id()
        WHERE id = p_due.id;
    END IF;
    RETURN CASE WHEN v_answer = 'busy' THEN '{}'
                WHEN v_answer IS DISTINCT FROM 'claimed' THEN NULL
                WHEN p_due.kind = 'work' THEN json_build_object(
                    'work', df._work_json(p_due), 'line', p_due.line, 'turns', p_slot.turns)
                ELSE json_build_object('run', p_due.instance_id, 'line', p_due.line, 'turns', p_slot.turns,
                    'is_admitted', p_due.kind = 'limit') END;
END $$;

-- Give a slot the next thing to do: {"work": ...} that it has claimed, {"run": ...} to advance, or NULL if there is nothing.
-- An object with neither key means that it should commit and ask again.
-- With p_only, nothing is taken unless it is work of that run.
CREATE OR REPLACE FUNCTION df._take(p_slot json, p_only text DEFAULT NULL) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_slot df._slot := json_populate_record(NULL::df._slot, p_slot);
    v_due df._due;
    v_taken json;
BEGIN
    FOR turned_away IN 1..25 LOOP
        v_due := df._first_in_order(v_slot);
        IF v_due.id IS NULL OR p_only IS NOT NULL AND (v_due.instance_id IS DISTINCT FROM p_only OR v_due.kind <> 'work') THEN
            RETURN NULL;
        END IF;
        IF v_due.turn <> 0 OR v_slot.turns IS NOT NULL THEN
            v_slot.turns := coalesce(v_slot.turns, '{}') || (
                SELECT jsonb_object_agg(concat(v_due.line, ' ', name), v_due.turn) FROM unnest(v_slot.queues || ''::text) name
                WHERE v_due.queue IN ('', name) OR name = '');
        END IF;
        v_taken := df._serve(v_due, v_slot);
        IF v_taken IS NOT NULL THEN
            RETURN v_taken;
        END IF;
    END LOOP;
    RETURN json_build_object('turns', v_slot.turns);
END $$;

-- For a worker with no free slot: take an event that may decide a race, a timeout or a cancel, and return its run's id.
-- An event is left to the slots at first, and for good once it has been handed out, since it may be one that kills its process.
CREATE OR REPLACE FUNCTION df._take_decision(p_slot json) RETURNS text LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_slot df._slot := json_populate_record(NULL::df._slot, p_slot);
    v_due df._due;
BEGIN
    SELECT * INTO v_due FROM df._due WHERE state = 'ready' AND id = (
        SELECT event FROM (
            SELECT DISTINCT ON (instance_id) instance_id, id, ready_at FROM (
                SELECT * FROM df._due WHERE state = 'ready' AND namespace = v_slot.namespace AND queue = '' AND line = 'advance'
                ORDER BY rank DESC, priority DESC, turn, ready_at DESC LIMIT 500
            ) newest
            WHERE kind NOT IN ('errand', 'work', 'limit') AND sends = 0 AND level <= v_slot.level
              AND ready_at < now() - interval '20 ms'
        ) e(run, event, at)
        WHERE (SELECT cancel_reason IS NOT NULL FROM df._runs WHERE id = run)
           OR EXISTS (SELECT FROM df._due WHERE instance_id = run AND (race IS NOT NULL OR deadline IS NOT NULL) OFFSET 0)
        ORDER BY at LIMIT 1
    ) FOR UPDATE SKIP LOCKED;
    RETURN CASE WHEN FOUND THEN df._serve(v_due, v_slot) ->> 'run' END;
END $$;

-- Claim the work that a message is for. NULL if the message is late, or a duplicate.
CREATE OR REPLACE FUNCTION df._claim_sent(p_id uuid, p_attempt integer, p_retries integer, p_slot json) RETURNS json
LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_slot df._slot := json_populate_record(NULL::df._slot, p_slot);
    v_due df._due;
BEGIN
    SELECT * INTO v_due FROM df._due
    WHERE id = p_id AND kind = 'work' AND state <> 'claimed' AND attempt = p_attempt AND retries = p_retries
      AND namespace = v_slot.namespace FOR UPDATE;
    v_due.sends := 0;
    v_due.is_opaque := false;
    RETURN CASE WHEN NOT FOUND THEN NULL WHEN df._grant(v_due, v_slot) = 'claimed' THEN df._work_json(v_due) END;
END $$;

-- Begin a locked run without saving an advance: its start row p_id becomes its first work, claimed by the slot.
-- Whoever locks the run next enters it again as of p_at.
CREATE OR REPLACE FUNCTION df._begin(p_id uuid, p_work json, p_at double precision, p_slot json) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_due df._due;
    v_is_debounced boolean;
BEGIN
    SELECT * INTO v_due FROM df._due WHERE id = p_id;
    v_is_debounced := v_due.payload IS NOT NULL;
    v_due := json_populate_record(v_due, p_work);
    v_due.anchor := v_due.node;
    v_due.item := '{}';
    v_due.line := 'under way';
    v_due.sends := 0;
    v_due.last_node := 0;
    v_due.last_at := to_timestamp(p_at);
    IF df._gate(v_due, json_populate_record(NULL::df._slot, p_slot)) <> 'claimed' THEN
        RETURN false;
    END IF;
    UPDATE df.instances SET status = 'running', updated_at = clock_timestamp() WHERE id = v_due.instance_id;
    IF v_is_debounced THEN
        DELETE FROM df._debounces WHERE instance_id = v_due.instance_id;
    END IF;
    RETURN true;
END $$;

-- Claim an attempt that has already ended, in order to record its verdict. That is needed when no guard could do so: on a worker
-- without this package, at a hard time limit, or after a revoke.
--
-- With p_attempt, the work must be unclaimed, since what ended may be a duplicate of a message that is still running.
-- Without it, this takes over the claim that the slot's own worker has on the task.
CREATE OR REPLACE FUNCTION df._seize(p_task uuid, p_attempt integer, p_slot json) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_slot df._slot := json_populate_record(NULL::df._slot, p_slot);
    v_id uuid := p_task;
    v_work json;
BEGIN
    IF p_attempt IS NULL THEN
        SELECT id INTO v_id FROM df._due WHERE worker = v_slot.worker AND task_id = p_task;
    END IF;
    UPDATE df._due d
    SET state = 'claimed', token = v_slot.token, worker = v_slot.worker, pid = v_slot.pid, due_at = NULL, lost_at = NULL,
        blocked_on = NULL
    WHERE id = v_id AND task_id = p_task AND kind = 'work'
      AND CASE WHEN p_attempt IS NULL THEN state = 'claimed' AND worker = v_slot.worker
               ELSE state <> 'claimed' AND attempt = p_attempt END
    RETURNING df._work_json(d) INTO v_work;
    RETURN v_work;
END $$;

-- Whether some claimed work is in a race that may be over. That is so if an outcome is waiting in that race, since only an
-- advance can tell what follows from it. With p_locks, no other outcome is recorded in the race until this transaction ends.
CREATE OR REPLACE FUNCTION df._is_undecided(p_id uuid, p_token uuid, p_locks boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_due record;
BEGIN
    SELECT instance_id, race INTO v_due FROM df._due WHERE id = p_id AND token IS NOT DISTINCT FROM p_token AND race IS NOT NULL;
    IF NOT FOUND OR p_token IS NULL THEN
        RETURN false;
    END IF;
    PERFORM pg_advisory_xact_lock(hash_array_extended(v_due.race, uuid_hash_extended(handle, 0)))
    FROM df._runs WHERE p_locks AND id = v_due.instance_id;
    -- Only one index has this order.
    RETURN v_due.race IS NOT DISTINCT FROM (
        SELECT race FROM df._due WHERE instance_id = v_due.instance_id AND race >= v_due.race AND kind = 'outcome'
        ORDER BY race LIMIT 1
    );
END $$;

-- Which of these claims (an object of tokens by id) should stop.
CREATE OR REPLACE FUNCTION df._unwanted(p_claims json) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_agg(c.value), '[]') FROM json_each_text(p_claims) c
        WHERE (
            SELECT d.token = c.value::uuid AND (SELECT df._is_wanted(d, r) FROM df._runs r WHERE r.id = d.instance_id)
            FROM df._due d WHERE d.id = c.key::uuid
        ) IS NOT TRUE
    );
END $$;

CREATE OR REPLACE FUNCTION df._report_progress(p_reports json) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
    SET LOCAL synchronous_commit = off;
    UPDATE df._due d SET progress = r.progress FROM json_to_recordset(p_reports) r(id uuid, token uuid, progress json)
    WHERE d.id = (SELECT id FROM df._due WHERE id = r.id AND token = r.token FOR UPDATE SKIP LOCKED);
$$;
