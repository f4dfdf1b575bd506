-- Drawing a run or a graph as text: the twin of pgdurable_celery/reporting/explain.py.
-- OFFSET 0 and FULL JOIN are here for the same reasons as in reading/inference.sql.

CREATE OR REPLACE FUNCTION df._one_line(p_text text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN btrim(CASE WHEN strpos(p_text, E'\n') + strpos(p_text, E'\r') = 0 THEN p_text
                  ELSE regexp_replace(p_text, '[ \t]*[\r\n][ \t\r\n]*', ' ', 'g') END, ' ');

-- Symbols by their code points, or plain ones where the database's encoding has none. That is also why
-- no file here holds anything but ASCII.
CREATE OR REPLACE FUNCTION df._symbols(p_escaped text, p_plain text) RETURNS text LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF getdatabaseencoding() = 'UTF8' THEN
        RETURN unistr(p_escaped);
    END IF;
    RETURN p_plain;
END $$;

CREATE OR REPLACE FUNCTION df._symbol(p_status text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN p_status = 'completed' THEN df._symbols('\2713', '+')
    WHEN p_status = 'failed' THEN df._symbols('\2717', 'x')
    WHEN p_status = 'running' THEN df._symbols('\23F3', '*')
    WHEN p_status = 'pending' THEN df._symbols('\25CB', 'o')
    WHEN p_status IN ('skipped', 'cancelled') THEN df._symbols('\2298', '-')
END;

CREATE OR REPLACE FUNCTION df._describe(p_type text, p_query text, p_config json, p_children text[])
RETURNS text LANGUAGE sql STABLE
RETURN coalesce(CASE
    WHEN p_config ->> 'source' IS NOT NULL THEN df._shorten(p_config ->> 'source', 100)
    WHEN p_type = 'SQL' THEN 'SQL: ' || df._shorten(p_query, 50)
    WHEN p_type = 'SLEEP' AND p_config IS NULL THEN format('SLEEP %ss', p_query)
    WHEN p_type = 'WAIT_SCHEDULE' THEN format('WAIT ''%s''', p_config ->> 'cron_expr')
    WHEN p_type = 'SIGNAL' THEN format('SIGNAL ''%s''%s', p_config ->> 'signal_name',
        ' (' || substring(p_config ->> 'timeout_seconds' FROM '^[0-9.]+$') || 's)')
    WHEN p_type IN ('HTTP', 'HTTP_MULTIPART') THEN format('%s %s %s', p_type, p_config ->> 'method',
        df._shorten(regexp_replace(p_config ->> 'url', '//[^/?#]*@', '//***@'), 40))
    WHEN p_type = 'BREAK' THEN 'BREAK ''' || df._shorten(p_config ->> 'break_value', 20) || ''''
    WHEN p_type = 'LOOP' AND coalesce(p_config ->> 'condition_node', p_config ->> 'condition') IS NULL THEN 'LOOP (infinite)'
    WHEN p_type = 'LOOP' THEN 'LOOP (while)'
    WHEN p_type = 'JOIN' THEN format('JOIN (%s)', cardinality(array_remove(p_children, NULL)))
    WHEN p_type = 'TASK' THEN 'TASK ' || (p_config ->> 'task')
    WHEN p_type = 'FAIL' THEN 'FAIL ''' || df._shorten(p_config ->> 'reason', 40) || ''''
    WHEN p_type = 'CHILD' THEN 'CHILD ' || (p_config ->> 'workflow')
    WHEN p_type = 'LIMIT' THEN 'LIMIT ' || (
        SELECT string_agg(l ->> 'name', ', ') FROM json_array_elements(p_config -> 'limits') l)
    WHEN p_type = 'TIMEOUT' THEN 'TIMEOUT ' || substring(p_config ->> 'seconds' FROM '^[0-9.]+$') || 's'
END, p_type);

CREATE OR REPLACE FUNCTION df._heading(p_type text, p_slot bigint) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN p_type IN ('JOIN', 'RACE') THEN df._symbols('\2551 branch ', '| branch ') || (p_slot - 1)::text || ':'
    WHEN p_type = 'IF'
        THEN (ARRAY['? condition:', df._symbols('\2713 then:', '+ then:'), df._symbols('\2717 else:', 'x else:')])[p_slot]
    WHEN p_type = 'LOOP' THEN (ARRAY['? while:', df._symbols('\21BB body:', '@ body:')])[p_slot]
    WHEN p_type = 'TASK' THEN df._symbols('\21B3 returned:', '> returned:')
    WHEN p_type = 'MAP' THEN df._symbols('\21BB each:', '@ each:')
    WHEN p_slot = 2 THEN df._symbols('\25B8 do:', '> do:')
    WHEN p_type = 'CATCH' THEN df._symbols('\2717 on error:', 'x on error:')
    ELSE df._symbols('\21A9 undo:', '< undo:')
END;

-- Draw some nodes. Each one's status chooses its symbol, and with NULL it has none.
CREATE OR REPLACE FUNCTION df._draw(p_nodes df.nodes[], p_root text) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH RECURSIVE nodes AS MATERIALIZED (
        SELECT id, node_type, result_name, status, CASE WHEN node_type = 'SQL' THEN df._one_line(query) ELSE query END AS query,
               CASE WHEN node_type <> 'SQL' THEN df._parse_object(query) END AS config,
               CASE WHEN left_node IS NOT NULL THEN df._children(node_type, query, left_node, right_node) END AS children
        FROM unnest(p_nodes)
    ),
    -- Each parent's type and then its children, by id. A join would read them all again at each depth.
    parents(by_id) AS MATERIALIZED (
        SELECT jsonb_object(array_agg(id), array_agg((replace(node_type, 'BLOCK', 'THEN') || children)::text))
        FROM nodes WHERE children IS NOT NULL AND config ->> 'source' IS DISTINCT FROM ''
    ),
    -- A line is indent + connector + text, and lines are sorted by ordinal. A sequence draws nothing, so
    -- its first step takes its ordinal, heading and connector, and its second follows all that is deeper.
    walk(id, depth, ordinal, heading, indent, connector, below) AS (
        SELECT p_root, 0, ''::bytea, NULL::text, '', '', '    '
        UNION ALL
        SELECT c.id, CASE WHEN type = 'TASK' THEN 0 ELSE w.depth + 1 END,
               w.ordinal
                   || CASE WHEN type <> 'THEN' THEN int2send(CASE WHEN type = 'LOOP' THEN 2 - c.slot ELSE c.slot END::smallint)
                               WHEN c.slot = 2 THEN '' ELSE int2send((32767 - w.depth)::smallint) END,
               CASE WHEN is_flat THEN NULL WHEN type <> 'THEN' THEN w.indent || w.below || df._heading(type, c.slot)
                    WHEN c.slot = 2 THEN w.heading END,
               CASE WHEN type = 'THEN' OR is_flat THEN w.indent ELSE w.indent || w.below || '  ' END,
               CASE WHEN is_flat THEN df._symbols('\21B3 ', '> ')
                    WHEN type = 'THEN' THEN CASE WHEN c.slot = 2 THEN w.connector ELSE df._symbols('\2192 ', '> ') END
                    WHEN is_last THEN df._symbols('\2514\2500', '`-') ELSE df._symbols('\251C\2500', '|-') END,
               CASE WHEN is_last THEN '    ' ELSE df._symbols('\2502   ', '|   ') END
        FROM walk w,
             LATERAL (SELECT ((SELECT by_id FROM parents) ->> w.id)::text[] OFFSET 0) found(entry),
             LATERAL (
                 SELECT entry[1], entry[2:], (array_remove(entry, NULL))[cardinality(array_remove(entry, NULL))]
                 WHERE entry IS NOT NULL OFFSET 0
             ) parent(type, children, last),
             unnest(children) WITH ORDINALITY c(id, slot),
             LATERAL (SELECT type NOT IN ('JOIN', 'RACE') OR c.id = last, type = 'TASK' AND w.id > df._node_id(10000)) l(
                 is_last, is_flat)
        WHERE (w.depth < 256 OR type = 'TASK') AND c.id IS NOT NULL
    ),
    described AS (
        SELECT w.*, n.node_type, n.result_name, n.status, n.config ->> 'source' AS source,
               df._describe(n.node_type, n.query, n.config, n.children) AS text
        FROM walk w FULL JOIN (SELECT * FROM nodes WHERE node_type NOT IN ('THEN', 'BLOCK')) n ON n.id = w.id OFFSET 0
    ),
    lines AS (
        SELECT ordinal, heading, CASE WHEN source IS DISTINCT FROM '' THEN concat(
            indent, connector, df._one_line(text),
            CASE WHEN node_type <> 'RACE' AND source IS NULL AND NOT starts_with(result_name, '_fn_')
                THEN ' |=> ''' || result_name || '''' END,
            ' ' || df._symbol(status)
        ) END AS line
        FROM described WHERE ordinal IS NOT NULL AND node_type IS NOT NULL
    )
    SELECT string_agg(nullif(concat_ws(E'\n', rpad(heading, width), rpad(line, width)), ''), E'\n' ORDER BY ordinal)
    FROM lines, (SELECT max(greatest(length(heading), length(line))) + 4 FROM lines) widest(width);
$$;

CREATE OR REPLACE FUNCTION df._explain_run(p_id text) RETURNS text LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format(E'Instance: %s%s\nStatus:   %s %s\n%s\n%s',
        r.id, ' (' || df._one_line(r.label) || ')', df._symbol(r.status), initcap(r.status),
        'Output:   ' || df._shorten(df._one_line(r.output), 60) || E'\n',
        df._draw(ARRAY(
            SELECT ROW(n.id, p_id, n.node_type, n.query, n.result_name, n.left_node, n.right_node, n.inferred_status,
                       NULL, NULL, NULL, NULL, NULL, NULL, NULL)::df.nodes
            FROM df._infer(p_id) n
        ), i.root_node))
    FROM df.runs r JOIN df.instances i ON i.id = r.id WHERE r.id = p_id;
$$;

-- The value of an expression, worked out read-only in a subtransaction that is then rolled back.
-- It keeps the caller's search_path, which is where the operators are found.
CREATE OR REPLACE FUNCTION df._evaluate(p_expression text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    v_value text;
BEGIN
    SET LOCAL transaction_read_only = on;
    EXECUTE pg_catalog.format(E'SELECT (%s\n)::pg_catalog.text', p_expression) INTO v_value;
    RAISE SQLSTATE 'DF000';
EXCEPTION WHEN SQLSTATE 'DF000' THEN
    RETURN v_value;
END $$;

CREATE OR REPLACE FUNCTION df.explain(input text) RETURNS text LANGUAGE plpgsql STRICT AS $$
DECLARE
    v_input text := btrim(input, E' \t\r\n');
BEGIN
    IF v_input ~ '^[0-9a-fA-F]{8}$' THEN
        RETURN coalesce(df._explain_run(lower(v_input)), format('Instance ''%s'' not found', v_input));
    ELSIF df._parse_object(v_input) ->> 'node_type' IS NULL
      AND v_input !~* ('^(select|insert|update|delete|merge|with|create|alter|drop|call|do|truncate|grant|revoke|explain'
                       || '|vacuum|analyze)\s') THEN
        IF v_input !~ '~>|\|=>|\?>|!>|@>|df\.' THEN
            RETURN 'Cannot explain input: it is not an instance id, a graph, a graph expression or a SQL statement';
        END IF;
        v_input := df._evaluate(rtrim(v_input, ';'));
        IF v_input IS NULL THEN
            RETURN 'Cannot explain input: the expression is NULL, as is any graph built from a NULL';
        END IF;
    END IF;
    IF df._parse_object(v_input) ->> 'node_type' IS NULL THEN
        v_input := df.sql(v_input);
    END IF;
    BEGIN
        RETURN df._draw(ARRAY(SELECT n FROM df._flatten(v_input::jsonb) n), df._node_id(1));
    EXCEPTION WHEN SQLSTATE 'DF001' THEN
        RETURN SQLERRM;
    END;
END $$;
