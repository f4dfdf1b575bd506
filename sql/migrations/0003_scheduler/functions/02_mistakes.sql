-- Mistakes that can be seen in a graph before it starts. It is the twin of pgdurable_celery/graph/checks.py, and
-- tests/database/test_mistakes.py holds the two to one table of cases.

-- The names that a statement has outside its strings and comments.
CREATE OR REPLACE FUNCTION df._names_in_sql(p_sql text) RETURNS SETOF text LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $body$
DECLARE
    v_token text;
    v_depth integer;
    v_edge integer;
BEGIN
    WHILE p_sql ~ '\$[A-Za-z_]' LOOP
        -- Everything up to the next $ or comment that is outside a string, a word and an identifier.
        v_token := substring(p_sql FROM $$^(?:[^'"$/A-Za-z_\x80-\x7ffffffe-]|-(?!-)|/(?!\*)|--[^\n\r]*(?![^\n\r])|"[^"]*"|[eE]'(?:[^'\\]|\\.|'')*'(?!')|'[^']*'|(?![eE]')[A-Za-z_\x80-\x7ffffffe][\w$\x80-\x7ffffffe]*(?![\w$\x80-\x7ffffffe]))*$$);
        p_sql := substr(p_sql, length(v_token) + 1);
        v_token := substring(p_sql FROM '^\$(?:[A-Za-z_]\w*)?\$');
        IF v_token IS NOT NULL THEN
            v_edge := strpos(substr(p_sql, length(v_token) + 1), v_token);
            EXIT WHEN v_edge = 0;
            p_sql := substr(p_sql, v_edge + 2 * length(v_token));
        ELSIF starts_with(p_sql, '$') THEN
            RETURN QUERY SELECT name FROM substring(p_sql FROM '^\$([A-Za-z_]\w*)') name WHERE name IS NOT NULL;
            p_sql := substr(p_sql, 2);
        ELSE
            EXIT WHEN NOT starts_with(p_sql, '/*');
            v_depth := 0;
            LOOP
                v_edge := regexp_instr(p_sql, '/\*|\*/');
                v_depth := v_depth + CASE substr(p_sql, v_edge, 1) WHEN '/' THEN 1 ELSE -1 END;
                p_sql := CASE WHEN v_edge > 0 THEN substr(p_sql, v_edge + 2) END;
                EXIT WHEN v_depth = 0 OR p_sql IS NULL;
            END LOOP;
        END IF;
    END LOOP;
END $body$;

-- The names that a node cannot run without. Elsewhere a $word may be plain text.
CREATE OR REPLACE FUNCTION df._names_read(p_type text, p_query text) RETURNS SETOF text LANGUAGE sql IMMUTABLE BEGIN ATOMIC
    SELECT df._names_in_sql(p_query) WHERE p_type = 'SQL'
    UNION
    SELECT split_part(path, '.', 1)
    FROM (SELECT df._parse_object(p_query)::jsonb WHERE p_type <> 'SQL' OFFSET 0) c(config), LATERAL (
        SELECT config ->> 'result_name' WHERE p_type = 'IF'
        UNION ALL SELECT substring(config #>> '{items,value}' FROM '^\$([A-Za-z_][\w.]*)$') WHERE config #> '{items,is_text}' = 'true'
        UNION ALL SELECT (regexp_matches(config ->> 'url', '(?:^|[/=])\$([A-Za-z_]\w*)\.\w', 'g'))[1]
        UNION ALL SELECT jsonb_path_query(config, '$.limits[*].per.path') #>> '{}'
    ) p(path) WHERE path IS NOT NULL;
END;

-- A graph's nodes, each with its path from the root. `slots` says which child the path takes at each level: 1 for the condition,
-- 2 for left, 3 for right and more for extras. `above` has the type of the node at each of those levels.
CREATE OR REPLACE FUNCTION df._walk(p_graph jsonb)
RETURNS TABLE (slots integer[], above text[], path text, node_type text, query text, name text, after jsonb)
LANGUAGE sql IMMUTABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE walk(slots, above, path, node) AS (
        SELECT '{}'::integer[], '{}'::text[], 'root', p_graph
        UNION ALL
        SELECT w.slots || c.slot, w.above || (w.node ->> 'node_type'), w.path || c.step, c.node FROM walk w, LATERAL (
            VALUES (1, '.condition_node', w.node -> 'condition_node'), (2, '.left', w.node -> 'left_node'), (3, '.right', w.node -> 'right_node')
            UNION ALL
            SELECT 3 + n::integer, format('.extra_nodes[%s]', n - 1), extra
            FROM jsonb_array_elements(CASE WHEN jsonb_typeof(w.node -> 'extra_nodes') = 'array' THEN w.node -> 'extra_nodes' END)
                WITH ORDINALITY e(extra, n)
        ) c(slot, step, node)
        WHERE jsonb_typeof(c.node) = 'object' AND cardinality(w.slots) <= 256
    )
    SELECT slots, above, path, node ->> 'node_type', node ->> 'query', node ->> 'result_name', node #> '{options,after}' FROM walk;
$$;

CREATE OR REPLACE FUNCTION df._is_under(p_slots integer[], p_above text[], p_type text, p_slot integer) RETURNS boolean
LANGUAGE sql IMMUTABLE
RETURN EXISTS (SELECT FROM unnest(p_slots, p_above) a(slot, type) WHERE (type, slot) = (p_type, p_slot));

-- Whether a node can see what another binds, unless that is by after(). p_type is the reader's.
CREATE OR REPLACE FUNCTION df._can_see(p_slots integer[], p_above text[], p_type text, p_binder integer[], p_binder_above text[])
RETURNS boolean LANGUAGE plpgsql IMMUTABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_fork integer := 1;  -- the first level at which their paths differ
    v_line text[] := p_above || p_type;
BEGIN
    WHILE p_slots[v_fork] = p_binder[v_fork] LOOP
        v_fork := v_fork + 1;
    END LOOP;
    RETURN 'MAP' <> ALL (p_binder_above[v_fork:]) AND (
        df._is_under(p_slots, p_above, 'COMPENSATE', 3) OR 'LOOP' = ANY (v_line[:v_fork])
        OR v_line[v_fork] = 'IF' AND p_binder[v_fork] = 1 AND p_slots[v_fork] > 1
        OR v_line[v_fork] IN ('THEN', 'CATCH') AND p_binder[v_fork] < p_slots[v_fork]) IS TRUE;
END $$;

CREATE OR REPLACE FUNCTION df._check_graph(p_graph jsonb) RETURNS void LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_problem text;
BEGIN
    WITH RECURSIVE nodes AS MATERIALIZED (SELECT * FROM df._walk(p_graph)),
    binders AS MATERIALIZED (SELECT * FROM nodes WHERE name IS NOT NULL),
    -- A branch begins where the way to the node stops going left through sequences and wrappers.
    afters AS MATERIALIZED (
        SELECT n.path, wanted, n.slots[:depth] AS branch, depth, n.above[depth] IS NOT DISTINCT FROM 'JOIN' AS is_branch
        FROM nodes n, jsonb_array_elements_text(after) wanted, LATERAL (
            SELECT coalesce(max(i), 0) FROM generate_subscripts(n.slots, 1) i
            WHERE n.slots[i] <> 2 OR n.above[i] NOT IN ('THEN', 'COMPENSATE', 'LIMIT', 'TIMEOUT', 'CATCH')) d(depth)
        WHERE jsonb_typeof(after) = 'array'
    ),
    edges AS MATERIALIZED (
        SELECT a.*, b.slots[:depth] AS earlier FROM afters a
        LEFT JOIN binders b ON b.name = a.wanted AND b.slots[:depth - 1] = a.branch[:depth - 1] AND cardinality(b.slots) >= depth
    ),
    upstream(branch, earlier) AS (
        SELECT branch, earlier FROM edges UNION SELECT u.branch, e.earlier FROM upstream u JOIN edges e ON e.branch = u.earlier
    ),
    unseen AS (
        SELECT n.slots, n.path, r.name, min(b.path) AS bound_at
        FROM nodes n CROSS JOIN df._names_read(n.node_type, n.query) r(name) LEFT JOIN binders b ON b.name = r.name
        WHERE NOT (r.name = 'input' OR r.name = 'loop' AND 'LOOP' = ANY (n.above || n.node_type) OR r.name = 'map' AND 'MAP' = ANY (n.above)
                   OR r.name = 'error' AND (df._is_under(n.slots, n.above, 'CATCH', 3) OR df._is_under(n.slots, n.above, 'COMPENSATE', 3)))
        GROUP BY 1, 2, 3
        HAVING NOT bool_or(b.slots IS NOT NULL AND CASE WHEN df._can_see(n.slots, n.above, n.node_type, b.slots, b.above) THEN true ELSE EXISTS (
            SELECT FROM upstream WHERE branch = n.slots[:cardinality(branch)] AND earlier = b.slots[:cardinality(earlier)]
                                   AND 'MAP' <> ALL (b.above[cardinality(earlier):])) END)
    ),
    problems(path, problem) AS (
        SELECT path, 'compensate cannot be used inside a loop or an undo; put it on the loop, or use a map' FROM nodes
        WHERE node_type = 'COMPENSATE' AND ('LOOP' = ANY (above) OR df._is_under(slots, above, 'COMPENSATE', 3))
        UNION ALL SELECT path, 'after() is for a branch of a join, and this is not one' FROM afters WHERE NOT is_branch
        UNION ALL SELECT path, format('after() waits for %L, but no branch of its join has that name', wanted) FROM edges WHERE earlier IS NULL
        UNION ALL SELECT (SELECT path FROM nodes WHERE slots = branch[:cardinality(branch) - 1]),
                         'its branches wait for each other in a cycle, so none could begin' FROM upstream WHERE branch = earlier
        UNION ALL
        SELECT path, CASE WHEN bound_at IS NULL THEN format('nothing binds the name %L; add |=> %1$L to an earlier node', name)
                          ELSE format('the name %L is bound at %s, which cannot be seen from here: it comes later, in a parallel '
                                      'branch, or inside a map', name, bound_at) END
        FROM unseen u WHERE NOT EXISTS (
            SELECT FROM nodes m WHERE CASE WHEN m.node_type = 'MAP' THEN m.slots || 2 = u.slots[:cardinality(m.slots) + 1]
                AND coalesce(df._parse_object(m.query) ->> 'item_name', 'item') = u.name END)
    )
    SELECT path || ': ' || problem INTO v_problem FROM problems LIMIT 1;
    IF v_problem IS NOT NULL THEN
        RAISE EXCEPTION 'Invalid durable function graph: %', v_problem USING ERRCODE = 'DF001';
    END IF;
    IF strpos(p_graph::text, '"LIMIT"') > 0 THEN
        PERFORM df._check_nesting(p_graph);
    END IF;
END $$;

-- Refuse a graph whose limits could deadlock: one that takes a limit inside itself, or two limits in both orders.
CREATE OR REPLACE FUNCTION df._check_nesting(p_graph jsonb) RETURNS void LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_name text;
BEGIN
    WITH RECURSIVE walk(node, depth, held, by_run, is_top) AS (
        SELECT p_graph, 0, '[]'::jsonb, '[]'::jsonb, true
        UNION ALL
        SELECT c.node, w.depth + c.is_child::integer, CASE WHEN c.is_undo THEN w.by_run ELSE w.held || own END,
               CASE WHEN c.is_child THEN w.held WHEN w.is_top THEN w.by_run || own ELSE w.by_run END,
               c.is_child OR w.is_top AND w.node ->> 'node_type' = 'TIMEOUT'
        FROM walk w, LATERAL (SELECT CASE WHEN df._limits_work(w.node) THEN '[]' ELSE df._places(w.node, w.depth) END) p(own), LATERAL (
            VALUES (w.node -> 'condition_node', false, false), (w.node -> 'left_node', false, false),
                   (w.node -> 'right_node', w.node ->> 'node_type' = 'COMPENSATE', false), (w.node #> '{options,graph}', false, true)
            UNION ALL SELECT jsonb_path_query(w.node, '$.extra_nodes[*]'), false, false
        ) c(node, is_undo, is_child)
        WHERE jsonb_typeof(c.node) = 'object'
    ), reach(outer_place, inner_place) AS (
        SELECT o, i FROM walk, jsonb_array_elements(held) o, jsonb_array_elements(df._places(node, depth)) i
        UNION
        SELECT r.outer_place, i FROM reach r, walk w, jsonb_array_elements(df._places(w.node, w.depth)) i
        WHERE w.held @> jsonb_build_array(r.inner_place)
    )
    SELECT min(outer_place ->> 'name') INTO v_name FROM reach WHERE outer_place = inner_place;
    IF v_name IS NOT NULL THEN
        RAISE EXCEPTION 'Invalid durable function graph: root: the limit ''%'' is taken inside itself, or in two orders with '
            'another, which could deadlock; nest limits in one order, or take them together', v_name USING ERRCODE = 'DF001';
    END IF;
END $$;

-- The limits on concurrency that a node takes. A key means something else in each child run, which p_depth counts.
CREATE OR REPLACE FUNCTION df._places(p_node jsonb, p_depth integer) RETURNS jsonb LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_node ->> 'node_type' = 'LIMIT' THEN (
    SELECT coalesce(jsonb_agg(jsonb_build_object('name', l -> 'name', 'per', coalesce(p_depth || (l ->> 'per'), ''))), '[]')
    FROM jsonb_path_query(df._parse_object(p_node ->> 'query')::jsonb, '$.limits[*] ? (@.concurrency != null)') l
) ELSE '[]' END;

-- Whether a LIMIT node is around one piece of work, so that it holds nothing while any other node runs.
CREATE OR REPLACE FUNCTION df._limits_work(p_node jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN coalesce(nullif(p_node #>> '{left_node,node_type}', 'COMPENSATE'), p_node #>> '{left_node,left_node,node_type}')
    IN ('SQL', 'HTTP', 'HTTP_MULTIPART', 'TASK');
