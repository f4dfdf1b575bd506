-- Limits. A due row takes a permit in each of its buckets at the gate, or else waits for one of them with no due_at.
-- A permit is held by a due row, and is freed when that row's claim ends or the row is deleted, so none can leak.
--
-- A due row's `limits` is an object with these keys:
--   needs     the limits that it must have a permit in
--   costs     how many permits it takes in each of those, unless that is one in all
--   is_first  true if they are those of the run's root
--   last      for a structure, the number of its last node
--   lasts     true if the permits are kept until the run ends
--
-- To avoid deadlocks, a transaction waits for buckets' locks only once. After that it takes a lock only if it is free.

CREATE OR REPLACE FUNCTION df._lock_buckets(p_ids bigint[]) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_may_wait boolean := current_setting('df.has_bucket', true) IS DISTINCT FROM 'true';
    v_id bigint;
    v_done text := set_config('df.has_bucket', 'true', true);
BEGIN
    FOREACH v_id IN ARRAY p_ids LOOP  -- They are sorted.
        IF v_may_wait THEN
            v_done := pg_advisory_xact_lock(v_id);
        ELSIF NOT pg_try_advisory_xact_lock(v_id) THEN
            RETURN false;
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- For how long a start counts towards a rate. There is a margin of 20 ms, because a task really begins a moment after the gate.
-- If it takes longer than that, its worker renews the permit.
CREATE OR REPLACE FUNCTION df._window(b df._buckets) RETURNS double precision LANGUAGE sql IMMUTABLE RETURN b.rate_period + 0.02;

-- A bucket as it applies now: with any numbers from df.set_limit, and without the starts and the reservation that no longer
-- count.
CREATE OR REPLACE FUNCTION df._in_force(b df._buckets, p_now double precision) RETURNS df._buckets LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_set df._limit_settings;
    v_first integer := 1;
BEGIN
    FOR v_set IN
        SELECT * FROM df._limit_settings
        WHERE (submitted_by, namespace, name) = (b.submitted_by, b.namespace, b.name) AND key = ANY (ARRAY['', '=' || b.key])
        ORDER BY key
    LOOP
        b.concurrency := coalesce(v_set.concurrency, b.concurrency);
        b.rate_count := coalesce(v_set.rate_count, b.rate_count);
        b.rate_period := coalesce(v_set.rate_period, b.rate_period);
    END LOOP;
    WHILE b.permit_times[v_first] + coalesce(df._window(b), 0) <= p_now LOOP
        b.permits := b.permits - b.permit_counts[v_first];
        v_first := v_first + 1;
    END LOOP;
    b.permit_times := b.permit_times[v_first:];
    b.permit_counts := b.permit_counts[v_first:];
    IF b.reserved_for IS NOT NULL AND p_now > 0 THEN
        b.reserved_for := (
            SELECT id FROM df._due d WHERE id = b.reserved_for AND blocked_on <> b.id AND b.reserved_until > p_now
              AND NOT (SELECT is_paused FROM df._runs WHERE id = d.instance_id));
    END IF;
    RETURN b;
END $$;

-- How many more permits a bucket in force has.
CREATE OR REPLACE FUNCTION df._room(b df._buckets, p_now double precision) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN greatest(least(coalesce(b.concurrency, 2147483647) - b.in_use, b.rate_count - b.permits,
                      CASE WHEN b.paused_until > p_now THEN 0 END), 0)
     - CASE WHEN b.reserved_for IS NULL THEN 0 ELSE b.reserved_cost END;

CREATE OR REPLACE FUNCTION df._listed_cost(p_limits json, b df._buckets) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN (
    SELECT max((p_limits -> 'costs' ->> (n::integer - 1))::integer)
    FROM json_array_elements(p_limits -> 'needs') WITH ORDINALITY needs(need, n)
    WHERE need ->> 'name' = b.name AND need ->> 'key' IS NOT DISTINCT FROM b.key
);

-- How many permits a due row with these limits takes in a bucket.
CREATE OR REPLACE FUNCTION df._cost(p_limits json, b df._buckets) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_limits ->> 'costs' IS NULL THEN 1 ELSE df._listed_cost(p_limits, b) END;

-- The errand that frees a due row's permits.
CREATE OR REPLACE FUNCTION df._freeing(p_ids bigint[], p_limits json, p_until double precision DEFAULT NULL) RETURNS json
LANGUAGE sql STABLE
RETURN json_build_object('buckets', p_ids, 'frees', true, 'limits', p_limits, 'until', p_until);

-- Call as many of a locked bucket's waiters as it has room for, in the scheduler's order. A waiter that is called becomes ready,
-- and its permits are kept for it. So is what room there is for the next, or cheap work would starve costly work.
-- Returns how many permits are now kept, including those from before.
--
-- p_turned_away is given when a waiter was called, but found another of its buckets full. It is that waiter's needs. Others with
-- the same needs are not called for now, or a whole backlog would go back and forth between the two buckets.
CREATE OR REPLACE FUNCTION df._call_waiters(p_id bigint, p_turned_away text DEFAULT NULL) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_now double precision := df._epoch(clock_timestamp());
    b df._buckets := (SELECT df._in_force(stored, v_now) FROM df._buckets stored WHERE id = p_id);
    v_kept bigint;
    v_called integer;
    v_head df._due;
    v_next record;
    v_look_at double precision;
BEGIN
    b.passed_over := CASE WHEN p_turned_away IS NOT NULL THEN (p_turned_away || b.passed_over)[:8] ELSE '{}' END;
    b.unmet_cost := 0;
    SELECT coalesce(sum(cost), 0), count(*) INTO v_kept, v_called FROM df._due WHERE blocked_on = p_id AND state = 'ready';
    WHILE v_kept < df._room(b, v_now) AND v_called < 1000 LOOP
        SELECT * INTO v_head FROM df._due
        WHERE blocked_on = p_id AND state = 'blocked' AND limits ->> 'needs' <> ALL (b.passed_over)
        ORDER BY is_undo DESC, rank, priority, turn DESC, line, ready_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        FOR lap IN 0..1 LOOP
            SELECT id, turn, cost INTO v_next FROM df._due
            WHERE blocked_on = p_id AND state = 'blocked' AND is_undo = v_head.is_undo AND rank = v_head.rank
              AND priority = v_head.priority
              AND turn < CASE WHEN lap = 0 AND b.last_turn > 0 THEN b.last_turn ELSE 9223372036854775807 END
              AND limits ->> 'needs' <> ALL (b.passed_over)
            ORDER BY turn DESC, line, ready_at LIMIT 1 FOR UPDATE SKIP LOCKED;
            EXIT WHEN FOUND;
        END LOOP;
        EXIT WHEN v_next.id IS NULL;
        -- One that can never fit is called, and fails at the gate.
        IF v_kept + v_next.cost > df._room(b, v_now) AND v_next.cost > least(b.concurrency, b.rate_count) IS NOT TRUE THEN
            b.unmet_cost := v_next.cost;
            -- It has come first, and must stay so, though it is a new run's and those that queue up behind it are not.
            UPDATE df._due SET line = 'under way' WHERE id = v_next.id AND line = 'new';
            EXIT;
        END IF;
        UPDATE df._due SET state = 'ready', limited_at = clock_timestamp(), written_by = pg_current_xact_id()
        WHERE id = v_next.id;
        PERFORM df._note_news();
        b.last_turn := v_next.turn;
        v_called := v_called + 1;
        v_kept := v_kept + v_next.cost;
    END LOOP;
    PERFORM FROM df._due WHERE blocked_on = p_id AND state = 'blocked' ORDER BY is_undo DESC LIMIT 1;
    b.has_waiters := FOUND OR v_called > 0;
    v_look_at := CASE WHEN NOT FOUND THEN NULL
                      WHEN df._room(b, v_now) > 0 AND (b.unmet_cost = 0 OR v_called > 0) OR b.reserved_for IS NOT NULL
                          THEN v_now + 1  -- in case those do not come
                      WHEN b.paused_until > v_now THEN b.paused_until
                      WHEN b.rate_count > 0 AND b.rate_count - b.permits < greatest(b.unmet_cost, 1)
                          THEN b.permit_times[1] + df._window(b) END;
    IF v_look_at IS NOT NULL AND (b.look_at BETWEEN v_now AND v_look_at) IS NOT TRUE THEN
        PERFORM df._add_errand(b.namespace, json_build_object('buckets', ARRAY[p_id]), to_timestamp(v_look_at) + '1 ms');
        b.look_at := v_look_at;
    END IF;
    UPDATE df._buckets
    SET has_waiters = b.has_waiters, last_turn = b.last_turn, passed_over = b.passed_over, look_at = b.look_at,
        unmet_cost = b.unmet_cost
    WHERE id = p_id;
    RETURN least(v_kept + b.unmet_cost, 2147483647);
END $$;

-- A row that was waiting for a bucket no longer does, and has not taken a permit. If it had been called, call the next.
CREATE OR REPLACE FUNCTION df._stop_waiting(p_due df._due) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF p_due.blocked_on IS NULL OR p_due.state <> 'ready' THEN
        RETURN;
    ELSIF df._lock_buckets(ARRAY[p_due.blocked_on]) THEN
        PERFORM df._call_waiters(p_due.blocked_on);
    ELSE
        PERFORM df._add_errand(p_due.namespace, json_build_object('buckets', ARRAY[p_due.blocked_on]));
    END IF;
END $$;

-- Give up the permits of a due row with these limits. With p_until, their rates admit nothing before then.
CREATE OR REPLACE FUNCTION df._free(p_namespace text, p_ids bigint[], p_limits json, p_until double precision DEFAULT NULL)
RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_id bigint;
    v_has_waiters boolean;
BEGIN
    IF NOT df._lock_buckets(p_ids) THEN
        PERFORM df._add_errand(p_namespace, df._freeing(p_ids, p_limits, p_until));
        RETURN false;
    END IF;
    FOREACH v_id IN ARRAY p_ids LOOP
        UPDATE df._buckets b
        SET in_use = in_use - df._cost(p_limits, b), check_at = coalesce(check_at, now()),
            paused_until = greatest(paused_until,
                CASE WHEN p_until IS NOT NULL AND (df._in_force(b, 0)).rate_count IS NOT NULL THEN p_until END)
        WHERE id = v_id RETURNING has_waiters INTO v_has_waiters;
        IF v_has_waiters THEN
            PERFORM df._call_waiters(v_id);
        END IF;
    END LOOP;
    RETURN true;
END $$;

-- The buckets that a row needs, sorted by id, with the numbers that its code gives.
CREATE OR REPLACE FUNCTION df._buckets_of(p_due df._due) RETURNS df._buckets[] LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT ON (hash) (
            hash, r.namespace, r.submitted_by, n.name, n.key, NULL, n.concurrency, n.rate_count, n.rate_period, 0, 0, '{}',
            '{}', NULL,
            false, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 0
        )::df._buckets
        FROM (SELECT namespace, df._acting_role(submitted_by) AS submitted_by FROM df._runs
            WHERE id = p_due.instance_id OFFSET 0) r,
             json_to_recordset(p_due.limits -> 'needs') n(
                 name text, key text, concurrency integer, rate_count integer, rate_period float8),
             LATERAL (SELECT ('x' || left(encode(sha256(convert_to(
                 json_build_array(r.submitted_by, r.namespace, n.name, n.key)::text, 'UTF8')), 'hex'), 16))
                 ::bit(64)::bigint) h(hash)
        ORDER BY hash
    );
END $$;

-- Fail a locked row whose cost is more than a bucket could ever admit.
CREATE OR REPLACE FUNCTION df._refuse_cost(p_due df._due, b df._buckets) RETURNS void LANGUAGE sql
SET search_path = pg_catalog, pg_temp AS $$
    UPDATE df._due
    SET kind = 'outcome', state = 'ready', ready_at = clock_timestamp(), due_at = NULL, written_by = pg_current_xact_id(),
        queue = '', line = 'advance', rank = 0, priority = 0, turn = 0, sends = 0, limits = NULL, holds = NULL, blocked_on = NULL,
        lost_at = NULL, is_opaque = false, token = NULL, worker = NULL,
        payload = json_build_object('error', json_build_object('type', 'CostOverLimit', 'message', format(
            'its cost of %s can never fit the limit %L%s, which is %s; split the work, or raise the limit',
            df._cost(p_due.limits, b), b.name, ' (' || b.key || ')', least(nullif(b.concurrency, 0), nullif(b.rate_count, 0)))))
    WHERE id = p_due.id;
    SELECT df._free(p_due.namespace, p_due.holds, p_due.limits) WHERE p_due.holds IS NOT NULL;
    SELECT df._stop_waiting(p_due);
$$;

-- Take permits in all of a locked row's buckets, or in none. A row that has them has its permits renewed.
-- The answer is 'claimed', with the permits; 'busy' if a bucket cannot be locked now; or 'blocked', and with p_waits the
-- row then waits for the first bucket that has no room.
--
-- Work that needs two busy buckets might never find room in both. So from the second time that it is turned away, it reserves the
-- permit that it was called for, for as long again as it has waited. It reserves nothing while it waits behind a reservation,
-- which could deadlock.
CREATE OR REPLACE FUNCTION df._admit(p_due df._due, p_waits boolean, OUT answer text, OUT held bigint[], OUT at timestamptz)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_needs df._buckets[] := df._buckets_of(p_due);
    v_buckets df._buckets[];
    v_ids bigint[];
    v_waited_for bigint[] := '{}';
    v_called_by bigint := CASE WHEN p_due.state = 'ready' THEN p_due.blocked_on END;
    v_full bigint;
    v_may_reserve boolean;
    v_id bigint;
    v_now double precision;
    v_had double precision := CASE WHEN p_due.holds IS NOT NULL THEN df._epoch(p_due.limited_at) END;
    v_kept bigint;
    v_cost integer;
    v_full_cost integer;
    v_last integer;
    b df._buckets;
BEGIN
    FOREACH b IN ARRAY v_needs LOOP
        v_ids := v_ids || b.id;
    END LOOP;
    IF NOT df._lock_buckets(v_ids) THEN
        answer := 'busy';
        RETURN;
    END IF;
    at := clock_timestamp();
    v_now := df._epoch(at);
    FOR i IN 1..cardinality(v_needs) LOOP
        SELECT * INTO b FROM df._buckets WHERE id = v_ids[i];
        IF (b.id, b.concurrency, b.rate_count, b.rate_period)
           IS DISTINCT FROM (v_ids[i], v_needs[i].concurrency, v_needs[i].rate_count, v_needs[i].rate_period) THEN
            b := v_needs[i];
            INSERT INTO df._buckets (id, namespace, submitted_by, name, key, concurrency, rate_count, rate_period)
            VALUES (b.id, b.namespace, b.submitted_by, b.name, b.key, b.concurrency, b.rate_count, b.rate_period)
            ON CONFLICT (id) DO UPDATE SET concurrency = b.concurrency, rate_count = b.rate_count, rate_period = b.rate_period
            RETURNING * INTO b;
        END IF;
        b := df._in_force(b, v_now);
        b.reserved_for := nullif(b.reserved_for, p_due.id);
        v_kept := 0;
        v_cost := df._cost(p_due.limits, b);
        IF v_cost > least(nullif(b.concurrency, 0), nullif(b.rate_count, 0)) THEN
            answer := 'blocked';
            PERFORM df._refuse_cost(p_due, b) WHERE p_waits;
            RETURN;
        END IF;
        IF b.id = ANY (p_due.holds) THEN
            b.in_use := b.in_use - v_cost;
            v_last := (SELECT min(n) FROM generate_subscripts(b.permit_times, 1) n WHERE b.permit_times[n] >= v_had);
            IF v_had + df._window(b) > v_now AND b.permit_counts[v_last] >= v_cost THEN
                b.permit_counts[v_last] := b.permit_counts[v_last] - v_cost;
                b.permits := b.permits - v_cost;
            END IF;
        -- A newcomer gives way to waiters. One that has been called does not, or two could each give way to the other.
        ELSIF b.has_waiters AND v_called_by IS NULL THEN
            v_kept := df._call_waiters(b.id);
        -- It does give way once to costly work, which a stream of waiters from another bucket would starve.
        ELSIF v_called_by <> b.id AND NOT p_due.was_turned_away THEN
            v_kept := b.unmet_cost;
        END IF;
        IF v_full IS NULL AND df._room(b, v_now) < v_kept + greatest(v_cost, 1) THEN
            v_full_cost := v_cost;
            v_full := b.id;
            v_may_reserve := b.reserved_for IS NULL;
        END IF;
        v_waited_for := v_waited_for || CASE WHEN b.has_waiters OR b.id = v_full THEN ARRAY[b.id] END;
        v_buckets := v_buckets || b;
    END LOOP;

    IF v_full IS NULL THEN
        FOREACH b IN ARRAY v_buckets LOOP
            v_cost := df._cost(p_due.limits, b);
            IF b.rate_count IS NOT NULL THEN
                v_last := cardinality(b.permit_times);
                IF (floor(b.permit_times[v_last] * 128 / b.rate_period) = floor(v_now * 128 / b.rate_period)) IS NOT TRUE THEN
                    v_last := v_last + 1;
                END IF;
                b.permit_times[v_last] := v_now;
                b.permit_counts[v_last] := coalesce(b.permit_counts[v_last], 0) + v_cost;
                b.permits := b.permits + v_cost;
            END IF;
            UPDATE df._buckets SET in_use = b.in_use + v_cost, permits = b.permits, permit_times = b.permit_times,
                permit_counts = b.permit_counts, reserved_for = b.reserved_for
            WHERE id = b.id;
        END LOOP;
        answer := 'claimed';
        held := v_ids;
        IF p_due.blocked_on IS NOT NULL THEN
            UPDATE df._due SET blocked_on = NULL WHERE id = p_due.id;
        END IF;
    ELSE
        answer := 'blocked';
        IF NOT p_waits THEN
            RETURN;
        END IF;
        UPDATE df._due
        SET state = 'blocked', blocked_on = v_full, cost = v_full_cost, holds = NULL, due_at = NULL, lost_at = NULL,
            token = NULL, worker = NULL,
            sends = sends + (holds IS NOT NULL)::integer, was_turned_away = was_turned_away OR (v_called_by <> v_full) IS TRUE
        WHERE id = p_due.id;
        FOREACH b IN ARRAY CASE WHEN p_due.was_turned_away THEN v_buckets ELSE '{}' END LOOP
            IF NOT v_may_reserve THEN
                UPDATE df._buckets SET reserved_for = NULL WHERE id = b.id AND reserved_for = p_due.id;
            ELSIF b.id = v_called_by AND b.id <> v_full AND b.reserved_for IS NULL THEN
                UPDATE df._buckets SET reserved_for = p_due.id, reserved_cost = df._cost(p_due.limits, b),
                    reserved_until = v_now + least(greatest(v_now - df._epoch(p_due.ready_at), 1), (
                    -- A structure that holds the full bucket may need this one before it can end.
                    SELECT 5 FROM df._due
                    WHERE blocked_on IS NULL AND holds IS NOT NULL AND kind = 'limit' AND v_full = ANY (holds) LIMIT 1))
                WHERE id = b.id;
            END IF;
        END LOOP;
        PERFORM df._free(p_due.namespace, p_due.holds, p_due.limits) WHERE p_due.holds IS NOT NULL;
    END IF;
    FOREACH v_id IN ARRAY v_waited_for LOOP
        v_kept := df._call_waiters(v_id, CASE WHEN v_id = v_called_by AND v_id <> v_full THEN p_due.limits ->> 'needs' END);
    END LOOP;
END $$;

-- Renew the permits of claimed work that has been slow to begin. False if it may not begin now.
CREATE OR REPLACE FUNCTION df._renew(p_id uuid, p_token uuid) RETURNS boolean LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    v_due df._due;
    v_admitted record;
BEGIN
    SELECT * INTO v_due FROM df._due d
    WHERE id = p_id AND token = p_token AND (SELECT df._is_wanted(d, r) FROM df._runs r WHERE r.id = d.instance_id) FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    v_admitted := df._admit(v_due, false);
    UPDATE df._due SET limited_at = v_admitted.at WHERE id = p_id AND v_admitted.answer = 'claimed';
    RETURN FOUND;
END $$;

-- When a limit is changed, have a slot call its waiters. Do so again a second later, for work that read the old setting and had
-- not yet committed as a waiter.
CREATE OR REPLACE FUNCTION df._on_limit_set() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_set df._limit_settings := coalesce(NEW, OLD);
    v_errand json := json_build_object('role', v_set.submitted_by::oid::text, 'name', v_set.name, 'key', v_set.key);
BEGIN
    PERFORM df._add_errand(v_set.namespace, v_errand), df._add_errand(v_set.namespace, v_errand, clock_timestamp() + '1 s');
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON df._limit_settings
FOR EACH ROW EXECUTE FUNCTION df._on_limit_set();

-- Look at some buckets that may have gone out of use, forget those that have, and say how many were looked at.
CREATE OR REPLACE FUNCTION df._forget_buckets(p_namespace text, p_limit integer) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    v_now double precision := df._epoch(clock_timestamp());
    v_ids bigint[] := ARRAY(
        SELECT id FROM (
            SELECT id FROM df._buckets WHERE namespace = p_namespace AND key IS NOT NULL AND check_at <= now()
            ORDER BY check_at LIMIT p_limit
        ) due WHERE pg_try_advisory_xact_lock(id));
BEGIN
    DELETE FROM df._buckets b WHERE id = ANY (v_ids) AND df._is_idle(b, v_now);
    -- One with a permit in use needs no look until df._free asks for one.
    UPDATE df._buckets b SET check_at = CASE WHEN in_use = 0 THEN to_timestamp(greatest(
        v_now + CASE WHEN has_waiters THEN 600 ELSE 1 END, paused_until,
            permit_times[cardinality(permit_times)] + df._window(df._in_force(b, 0)))) END
    WHERE id = ANY (v_ids);
    RETURN cardinality(v_ids);
END $$;

CREATE OR REPLACE FUNCTION df._is_idle(b df._buckets, p_now double precision) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN b.in_use > 0 OR b.paused_until > p_now OR EXISTS (SELECT FROM df._due WHERE blocked_on = b.id) THEN false
            ELSE (df._in_force(b, p_now)).permits = 0 END;
