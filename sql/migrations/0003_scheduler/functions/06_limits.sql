-- Limits. A due row takes a place in each of its buckets at the gate, or else waits for one of them with no due_at.
-- A place is held by a due row, and is freed when that row's claim ends or the row is deleted, so none can leak.
--
-- A due row's `limits` is an object with these keys:
--   needs     the limits that it must have a place in
--   is_first  true if they are those of the run's root
--   last      for a structure, the number of its last node
--   lasts     true if the places are kept until the run ends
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

-- A bucket as it applies now: with any numbers from df.set_limit, and without the starts that are too old to count.
CREATE OR REPLACE FUNCTION df._in_force(b df._buckets, p_now double precision) RETURNS df._buckets LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_set df._limit_settings;
    v_first integer := 1;
BEGIN
    FOR v_set IN
        SELECT * FROM df._limit_settings
        WHERE (submitted_by, namespace, name) = (b.submitted_by, b.namespace, b.name) AND key = ANY (ARRAY['', '=' || b.key]) ORDER BY key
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
    RETURN b;
END $$;

-- How many more a bucket in force can admit, counting up to 1,000.
CREATE OR REPLACE FUNCTION df._room(b df._buckets, p_now double precision) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN least(b.concurrency - b.in_use, b.rate_count - b.permits, CASE WHEN b.paused_until > p_now THEN 0 ELSE 1000 END);

-- Leave a small job for some slot to do later, with df._run_errand. This is for a caller that cannot take the locks which the job needs.
CREATE OR REPLACE FUNCTION df._add_errand(p_namespace text, p_errand json, p_at timestamptz DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO df._due (instance_id, namespace, kind, state, ready_at, due_at, payload)
    VALUES ('~', p_namespace, 'errand', CASE WHEN p_at IS NULL THEN 'ready' ELSE 'waiting' END, coalesce(p_at, clock_timestamp()), p_at, p_errand);
    NOTIFY pgdurable;
END $$;

-- Call as many of a locked bucket's waiters as it has room for, in the scheduler's order. A waiter that is called becomes ready, and
-- its place is kept for it. Returns how many are now called, including those from before.
--
-- p_turned_away is given when a waiter was called, but found another of its buckets full. It is that waiter's needs. Others with the
-- same needs are not called for now, or a whole backlog would go back and forth between the two buckets.
CREATE OR REPLACE FUNCTION df._call_waiters(p_id bigint, p_turned_away text DEFAULT NULL) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_now double precision := df._epoch(clock_timestamp());
    b df._buckets := (SELECT df._in_force(stored, v_now) FROM df._buckets stored WHERE id = p_id);
    v_called integer := (SELECT count(*) FROM df._due WHERE blocked_on = p_id AND state = 'ready');
    v_head df._due;
    v_next record;
    v_look_at double precision;
BEGIN
    b.passed_over := CASE WHEN p_turned_away IS NOT NULL THEN (p_turned_away || b.passed_over)[:8] ELSE '{}' END;
    WHILE v_called < df._room(b, v_now) LOOP
        SELECT * INTO v_head FROM df._due WHERE blocked_on = p_id AND state = 'waiting' AND limits ->> 'needs' <> ALL (b.passed_over)
        ORDER BY is_undo DESC, rank, priority, turn DESC, line, ready_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        FOR lap IN 0..1 LOOP
            SELECT id, turn INTO v_next FROM df._due
            WHERE blocked_on = p_id AND state = 'waiting' AND is_undo = v_head.is_undo AND rank = v_head.rank AND priority = v_head.priority
              AND turn < CASE WHEN lap = 0 AND b.last_turn > 0 THEN b.last_turn ELSE 9223372036854775807 END
              AND limits ->> 'needs' <> ALL (b.passed_over)
            ORDER BY turn DESC, line, ready_at LIMIT 1 FOR UPDATE SKIP LOCKED;
            EXIT WHEN FOUND;
        END LOOP;
        EXIT WHEN v_next.id IS NULL;
        UPDATE df._due SET state = 'ready', limited_at = clock_timestamp(), written_by = pg_current_xact_id() WHERE id = v_next.id;
        NOTIFY pgdurable;
        b.last_turn := v_next.turn;
        v_called := v_called + 1;
    END LOOP;
    PERFORM FROM df._due WHERE blocked_on = p_id AND state = 'waiting' ORDER BY is_undo DESC LIMIT 1;
    b.has_waiters := FOUND OR v_called > 0;
    v_look_at := CASE WHEN NOT FOUND THEN NULL
                      WHEN df._room(b, v_now) > 0 THEN v_now + 1  -- in case those that were called do not come
                      WHEN b.paused_until > v_now THEN b.paused_until
                      WHEN b.rate_count BETWEEN 1 AND b.permits THEN b.permit_times[1] + df._window(b) END;
    IF v_look_at IS NOT NULL AND (b.look_at BETWEEN v_now AND v_look_at) IS NOT TRUE THEN
        PERFORM df._add_errand(b.namespace, json_build_object('buckets', ARRAY[p_id]), to_timestamp(v_look_at) + '1 ms');
        b.look_at := v_look_at;
    END IF;
    UPDATE df._buckets SET has_waiters = b.has_waiters, last_turn = b.last_turn, passed_over = b.passed_over, look_at = b.look_at
    WHERE id = p_id;
    RETURN v_called;
END $$;

-- Give up a place in each of some buckets. With p_until, their rates admit nothing before then.
CREATE OR REPLACE FUNCTION df._free(p_namespace text, p_ids bigint[], p_until double precision DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_id bigint;
    v_has_waiters boolean;
BEGIN
    IF NOT df._lock_buckets(p_ids) THEN
        PERFORM df._add_errand(p_namespace, json_build_object('buckets', p_ids, 'frees', true, 'until', p_until));
        RETURN false;
    END IF;
    FOREACH v_id IN ARRAY p_ids LOOP
        UPDATE df._buckets b
        SET in_use = in_use - 1,
            paused_until = greatest(paused_until, CASE WHEN p_until IS NOT NULL AND (df._in_force(b, 0)).rate_count IS NOT NULL THEN p_until END)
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
            hash, r.namespace, r.submitted_by, n.name, n.key, NULL, n.concurrency, n.rate_count, n.rate_period, 0, 0, '{}', '{}', NULL,
            false, NULL, NULL, NULL
        )::df._buckets
        FROM df._runs r, json_to_recordset(p_due.limits -> 'needs') n(name text, key text, concurrency integer, rate_count integer, rate_period float8),
             LATERAL (SELECT ('x' || left(encode(sha256(convert_to(
                 json_build_array(r.submitted_by, r.namespace, n.name, n.key)::text, 'UTF8')), 'hex'), 16))::bit(64)::bigint) h(hash)
        WHERE r.id = p_due.instance_id ORDER BY hash
    );
END $$;

-- Take a place and a permit in all of a locked row's buckets, or in none. A row that has them has its permits renewed.
-- The answer is 'claimed', with the places; 'busy' if a bucket cannot be locked now; or 'blocked', and with p_waits the
-- row then waits for the first bucket that has no room.
CREATE OR REPLACE FUNCTION df._admit(p_due df._due, p_waits boolean, OUT answer text, OUT places bigint[], OUT at timestamptz)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_needs df._buckets[] := df._buckets_of(p_due);
    v_buckets df._buckets[];
    v_ids bigint[];
    v_waited_for bigint[] := '{}';
    v_called_by bigint := CASE WHEN p_due.state = 'ready' THEN p_due.blocked_on END;
    v_full bigint;
    v_id bigint;
    v_now double precision;
    v_had double precision := CASE WHEN p_due.holds IS NOT NULL THEN df._epoch(p_due.limited_at) END;
    v_kept integer;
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
        v_kept := 0;
        IF b.id = ANY (p_due.holds) THEN
            b.in_use := b.in_use - 1;
            v_last := (SELECT min(n) FROM generate_subscripts(b.permit_times, 1) n WHERE b.permit_times[n] >= v_had);
            IF v_had + df._window(b) > v_now AND b.permit_counts[v_last] > 0 THEN
                b.permit_counts[v_last] := b.permit_counts[v_last] - 1;
                b.permits := b.permits - 1;
            END IF;
        -- A newcomer gives way to waiters. One that has been called does not, or two could each give way to the other.
        ELSIF b.has_waiters AND v_called_by IS NULL THEN
            v_kept := df._call_waiters(b.id);
        END IF;
        v_full := coalesce(v_full, CASE WHEN df._room(b, v_now) <= v_kept THEN b.id END);
        v_waited_for := v_waited_for || CASE WHEN b.has_waiters OR b.id = v_full THEN ARRAY[b.id] END;
        v_buckets := v_buckets || b;
    END LOOP;

    IF v_full IS NULL THEN
        FOREACH b IN ARRAY v_buckets LOOP
            IF b.rate_count IS NOT NULL THEN
                v_last := cardinality(b.permit_times);
                IF (floor(b.permit_times[v_last] * 128 / b.rate_period) = floor(v_now * 128 / b.rate_period)) IS NOT TRUE THEN
                    v_last := v_last + 1;
                END IF;
                b.permit_times[v_last] := v_now;
                b.permit_counts[v_last] := coalesce(b.permit_counts[v_last], 0) + 1;
                b.permits := b.permits + 1;
            END IF;
            UPDATE df._buckets SET in_use = b.in_use + 1, permits = b.permits, permit_times = b.permit_times, permit_counts = b.permit_counts
            WHERE id = b.id;
        END LOOP;
        answer := 'claimed';
        places := v_ids;
        IF p_due.blocked_on IS NOT NULL THEN
            UPDATE df._due SET blocked_on = NULL WHERE id = p_due.id;
        END IF;
    ELSE
        answer := 'blocked';
        IF NOT p_waits THEN
            RETURN;
        END IF;
        UPDATE df._due
        SET state = 'waiting', blocked_on = v_full, holds = NULL, due_at = NULL, lost_at = NULL, token = NULL, worker = NULL,
            sends = sends + (holds IS NOT NULL)::integer
        WHERE id = p_due.id;
        PERFORM df._free(p_due.namespace, p_due.holds) WHERE p_due.holds IS NOT NULL;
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

-- Free the places of a due row that has been deleted. But work that is still running must keep them. So its row is put back until
-- its claim ends, with a '~' in front of its run's id, which hides it from the run.
CREATE OR REPLACE FUNCTION df._on_limited_deleted() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF (OLD.token IS NOT NULL OR OLD.is_opaque) AND NOT starts_with(OLD.instance_id, '~') THEN
        OLD.instance_id := '~' || OLD.instance_id;
        OLD.last_node := NULL;
        OLD.race := NULL;
        OLD.written_by := pg_current_xact_id();
        INSERT INTO df._due SELECT OLD.*;
    ELSIF OLD.holds IS NOT NULL THEN
        PERFORM df._add_errand(OLD.namespace, json_build_object(
            'buckets', OLD.holds, 'frees', true, 'run', OLD.instance_id, 'first', OLD.node, 'last', OLD.limits -> 'last', 'item', OLD.item));
    ELSIF OLD.blocked_on IS NOT NULL AND OLD.state = 'ready' THEN
        PERFORM df._add_errand(OLD.namespace, json_build_object('buckets', ARRAY[OLD.blocked_on]));
    END IF;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER deleted AFTER DELETE ON df._due FOR EACH ROW WHEN (OLD.limits IS NOT NULL)
EXECUTE FUNCTION df._on_limited_deleted();

-- Whether a task that a structure has abandoned is still running, in its run or in a descendant. The structure then keeps its place.
CREATE OR REPLACE FUNCTION df._has_abandoned_work(p_id text, p_first integer, p_last integer, p_item integer[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM FROM df._due
    WHERE instance_id = '~' || p_id AND item BETWEEN p_item AND p_item || 2147483647 AND (anchor BETWEEN p_first AND p_last
        OR anchor > 10000 AND EXISTS (SELECT FROM df._returned_in(p_id, p_first, p_last, p_item) WHERE anchor BETWEEN first AND last));
    IF FOUND OR NOT EXISTS (SELECT FROM df._runs WHERE parent_id = p_id) THEN
        RETURN FOUND;
    END IF;
    RETURN EXISTS (
        WITH RECURSIVE above(id, is_cancelled) AS (
            SELECT ltrim(instance_id, '~'), starts_with(instance_id, '~') FROM df._due
            WHERE state = 'claimed' AND limits IS NOT NULL AND ltrim(instance_id, '~') <> p_id
            UNION
            SELECT r.parent_id, is_cancelled OR r.cancel_reason IS NOT NULL FROM above a, LATERAL (
                SELECT parent_id, cancel_reason FROM df._runs WHERE id = a.id AND id <> p_id OFFSET 0) r
        )
        SELECT FROM above WHERE id = p_id AND is_cancelled
    );
END $$;

-- Do the job that df._add_errand has left in a locked row. Returns false if a bucket cannot be locked now.
CREATE OR REPLACE FUNCTION df._run_errand(p_due df._due) RETURNS boolean LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    w record;
BEGIN
    SELECT * INTO w FROM json_to_record(p_due.payload) errand(
        buckets bigint[], frees boolean, until float8, run text, first integer, last integer, item integer[], role regrole, name text, key text,
        unparks text);
    IF w.unparks IS NOT NULL THEN
        PERFORM df._unpark(w.unparks);
    ELSIF w.name IS NOT NULL THEN
        PERFORM df._add_errand(namespace, json_build_object('buckets', ARRAY[id])) FROM df._buckets
        WHERE (submitted_by, namespace, name) = (w.role, p_due.namespace, w.name) AND has_waiters AND w.key IN ('', '=' || key);
    ELSIF w.last IS NOT NULL AND df._has_abandoned_work(w.run, w.first, w.last, w.item) THEN
        PERFORM df._add_errand(p_due.namespace, p_due.payload, clock_timestamp() + '0.2 s');
    ELSIF NOT df._lock_buckets(w.buckets) THEN
        RETURN false;
    ELSIF w.frees THEN
        PERFORM df._free(p_due.namespace, w.buckets, w.until);
    ELSE
        -- Pass over a called waiter that no slot has taken, as when its queue has no worker, or it would hold up the rest.
        UPDATE df._due SET blocked_on = NULL WHERE id = ANY (ARRAY(
            SELECT id FROM df._due WHERE blocked_on = w.buckets[1] AND state = 'ready' AND limited_at < now() - interval '0.9 s'
            FOR UPDATE SKIP LOCKED));
        PERFORM df._call_waiters(w.buckets[1]);
    END IF;
    DELETE FROM df._due WHERE id = p_due.id;
    RETURN true;
END $$;

-- When a limit is changed, have a slot call its waiters. Do so again a second later, for work that read the old setting and had not
-- yet committed as a waiter.
CREATE OR REPLACE FUNCTION df._on_limit_set() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_set df._limit_settings := coalesce(NEW, OLD);
    v_errand json := json_build_object('role', v_set.submitted_by::oid::text, 'name', v_set.name, 'key', v_set.key);
BEGIN
    PERFORM df._add_errand(v_set.namespace, v_errand), df._add_errand(v_set.namespace, v_errand, clock_timestamp() + '1 s');
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER changed AFTER INSERT OR UPDATE OR DELETE ON df._limit_settings
FOR EACH ROW EXECUTE FUNCTION df._on_limit_set();

-- Forget some buckets that nothing uses, and say how many.
CREATE OR REPLACE FUNCTION df._forget_buckets(p_namespace text, p_limit integer) RETURNS integer LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_now double precision := df._epoch(clock_timestamp());
    v_ids bigint[] := ARRAY(
        SELECT id FROM (
            SELECT id FROM df._buckets b WHERE namespace = p_namespace AND key IS NOT NULL AND df._is_idle(b, v_now) LIMIT p_limit
        ) idle WHERE pg_try_advisory_xact_lock(id));
BEGIN
    DELETE FROM df._buckets b WHERE id = ANY (v_ids) AND df._is_idle(b, v_now);
    RETURN cardinality(v_ids);
END $$;

CREATE OR REPLACE FUNCTION df._is_idle(b df._buckets, p_now double precision) RETURNS boolean LANGUAGE sql STABLE
RETURN CASE WHEN b.in_use > 0 OR b.paused_until > p_now OR EXISTS (SELECT FROM df._due WHERE blocked_on = b.id) THEN false
            ELSE (df._in_force(b, p_now)).permits = 0 END;
