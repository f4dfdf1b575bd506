-- A graph travels as one JSON object, the envelope. This file reads and checks envelopes.

CREATE OR REPLACE FUNCTION df._parse_json(p_text text) RETURNS json
LANGUAGE plpgsql IMMUTABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN p_text::json;
EXCEPTION WHEN invalid_text_representation THEN
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION df._parse_object(p_text text) RETURNS json LANGUAGE sql IMMUTABLE
RETURN CASE WHEN p_text ~ '^\s*\{' THEN df._parse_json(p_text) END;

CREATE OR REPLACE FUNCTION df._require(p_holds boolean, p_message text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF p_holds IS NOT TRUE THEN
        RAISE EXCEPTION '%', p_message;
    END IF;
END $$;

-- Refuse now what could not be stored as a node's result, or read by a worker. p_value is {"data": ...}.
CREATE OR REPLACE FUNCTION df._check_value(p_value json, p_what text) RETURNS void
LANGUAGE plpgsql STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_data jsonb := p_value::jsonb -> 'data';
BEGIN
    IF v_data @? 'strict $.**{800} ? (@.type() == "array" || @.type() == "object")' THEN
        RAISE data_exception USING MESSAGE = format('%s is nested over 800 deep; send it as text', p_what);
    ELSIF v_data @? 'strict $.** ? (@.type() == "number" && @.abs() >= 1e4300)' THEN
        RAISE data_exception USING MESSAGE = format('%s has a number of over 4300 digits; send it as text', p_what);
    END IF;
END $$;

-- What is wrong with the JSON types of one node's fields, or NULL.
CREATE OR REPLACE FUNCTION df._shape_problem(p_node jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN jsonb_typeof(p_node -> 'left_node') NOT IN ('object', 'null')
      OR jsonb_typeof(p_node -> 'right_node') NOT IN ('object', 'null')
        THEN 'Durofut children must be JSON objects'
    WHEN jsonb_typeof(p_node -> 'condition_node') NOT IN ('object', 'null')
        THEN 'condition_node must be a Durofut JSON object'
    WHEN jsonb_typeof(p_node -> 'extra_nodes') NOT IN ('array', 'null')
      OR p_node @? 'strict $.extra_nodes[*] ? (@.type() != "object")'
        THEN 'extra_nodes entries must be Durofut JSON objects'
    WHEN jsonb_typeof(p_node -> 'query') NOT IN ('string', 'null')
      OR jsonb_typeof(p_node -> 'result_name') NOT IN ('string', 'null')
        THEN 'query and result_name must be strings'
    WHEN jsonb_typeof(p_node -> 'options') NOT IN ('object', 'null')
        THEN 'options must be a JSON object'
END;

-- What is wrong with one node, its children aside, or NULL.
CREATE OR REPLACE FUNCTION df._node_problem(p_node jsonb) RETURNS text LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_type text := p_node ->> 'node_type';
    v_query text := p_node ->> 'query';
    v_condition boolean := jsonb_typeof(p_node -> 'condition_node') = 'object';
    v_extras boolean := jsonb_typeof(p_node -> 'extra_nodes' -> 0) = 'object';
    v_shape text := df._shape_problem(p_node);
    v_config json;
BEGIN
    IF jsonb_typeof(p_node -> 'node_type') IS DISTINCT FROM 'string' THEN
        RETURN 'failed to deserialize Durofut child: it has no node_type';
    ELSIF v_type <> ALL (df._node_types()) THEN
        RETURN format('Unknown node_type ''%s''. Valid types: %s', v_type, array_to_string(df._node_types(), ', '));
    ELSIF v_shape IS NOT NULL THEN
        RETURN format('Malformed Durofut JSON with node_type ''%s'': %s', v_type, v_shape);
    ELSIF v_condition AND v_type NOT IN ('IF', 'LOOP') THEN
        RETURN format('condition_node is not valid for %s nodes', v_type);
    ELSIF v_extras AND v_type <> 'JOIN' THEN
        RETURN format('extra_nodes is not valid for %s nodes', v_type);
    END IF;
    IF v_query IS NOT NULL AND v_type IN ('IF', 'LOOP', 'JOIN') THEN
        v_config := df._parse_json(v_query);
        IF v_config IS NULL THEN
            RETURN format('query in %s must be valid JSON config', v_type);
        ELSIF json_typeof(v_config) <> 'object' THEN
            RETURN format('query in %s must be a JSON config object', v_type);
        ELSIF coalesce(v_config -> 'condition_node', v_config -> 'extra_nodes') IS NOT NULL THEN
            RETURN format('%s in %s must be a first-class Durofut field, not embedded in query',
                CASE WHEN v_config -> 'condition_node' IS NULL THEN 'extra_nodes' ELSE 'condition_node' END, v_type);
        END IF;
    END IF;
    IF NOT df._is_well_formed(
        v_type,
        coalesce(jsonb_typeof(p_node -> 'left_node') = 'object', false),
        coalesce(jsonb_typeof(p_node -> 'right_node') = 'object', false),
        v_query IS NOT NULL OR coalesce(v_condition, false)
    ) THEN
        RETURN format('this %s node lacks, or must not have, a left_node, right_node or query', v_type);
    ELSIF p_node ->> 'result_name' !~ '^[A-Za-z_][A-Za-z0-9_]*$' THEN
        RETURN format('result name ''%s'' is not a valid identifier', p_node ->> 'result_name');
    END IF;
    RETURN NULL;
END $$;

-- An envelope's nodes as df.nodes holds them, or an error that names the path of the bad one.
-- Nodes are numbered parent first, then condition, left, right and extras, as the workers do.
CREATE OR REPLACE FUNCTION df._flatten(p_graph jsonb, p_first integer DEFAULT 1) RETURNS SETOF df.nodes
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    v_problem text;
    v_nodes df.nodes[];
BEGIN
    WITH RECURSIVE walk(place, path, node) AS (
        SELECT '{}'::integer[], 'root', p_graph
        UNION ALL
        SELECT w.place || c.slot, w.path || c.step, c.node
        FROM walk w, LATERAL (
            VALUES (1, '.condition_node', w.node -> 'condition_node'),
                   (2, '.left', w.node -> 'left_node'),
                   (3, '.right', w.node -> 'right_node')
            UNION ALL
            SELECT 3 + n::integer, format('.extra_nodes[%s]', n - 1), extra
            FROM jsonb_array_elements(
                CASE WHEN jsonb_typeof(w.node -> 'extra_nodes') = 'array' THEN w.node -> 'extra_nodes' END
            ) WITH ORDINALITY AS e(extra, n)
        ) c(slot, step, node)
        WHERE jsonb_typeof(c.node) = 'object' AND cardinality(w.place) <= 256
    ), numbered AS (
        SELECT df._node_id(p_first - 1 + row_number() OVER (ORDER BY place)) AS id, *
        FROM (
            SELECT place, node ->> 'node_type' AS node_type, node ->> 'query' AS query,
                   node ->> 'result_name' AS result_name,
                   path || ': ' || CASE WHEN cardinality(place) > 256
                       THEN 'the graph exceeds the maximum nesting depth of 256'
                       ELSE df._node_problem(node) END AS problem
            FROM walk LIMIT 10001
        ) limited
    ), children AS (
        SELECT place[:cardinality(place) - 1] AS place,
               min(id) FILTER (WHERE place[cardinality(place)] = 2) AS left_node,
               min(id) FILTER (WHERE place[cardinality(place)] = 3) AS right_node,
               coalesce(
                   '"condition_node":"' || min(id) FILTER (WHERE place[cardinality(place)] = 1) || '"',
                   '"extra_nodes":' || to_json(array_agg(id ORDER BY id) FILTER (WHERE place[cardinality(place)] > 3))
               ) AS links
        FROM numbered WHERE place <> '{}' GROUP BY 1
    )
    SELECT CASE WHEN count(*) > 10000 THEN 'root: the graph exceeds the maximum node count of 10000'
                ELSE (array_agg(problem ORDER BY id) FILTER (WHERE problem IS NOT NULL))[1] END,
           array_agg(jsonb_populate_record(NULL::df.nodes, jsonb_build_object(
               'id', id, 'node_type', node_type, 'result_name', result_name,
               'left_node', left_node, 'right_node', right_node,
               'query', CASE WHEN links IS NULL THEN query
                             WHEN query ~ '"' THEN '{' || links || ',' || substr(ltrim(query, E' \t\r\n'), 2)
                             ELSE '{' || links || '}' END
           )) ORDER BY id)
    INTO v_problem, v_nodes
    FROM numbered LEFT JOIN children USING (place);

    IF v_problem IS NOT NULL THEN
        RAISE EXCEPTION 'Invalid durable function graph: %', v_problem USING ERRCODE = 'DF001';
    END IF;
    RETURN QUERY SELECT * FROM unnest(v_nodes);
END $$;

-- Remember what a function such as df.setvar has returned. It acted when it was called, so using its 'OK' as a step is a mistake.
CREATE OR REPLACE FUNCTION df._helper_result(p_helper text, p_result text) RETURNS text
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    SELECT set_config('df.last_helper', concat_ws('|', p_helper, p_result), true);
    SELECT p_result;
$$;

-- The envelope that an operand stands for: itself if it is one, else a SQL node.
CREATE OR REPLACE FUNCTION df._operand(p_text text) RETURNS json
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_node json := df._parse_object(p_text);
    v_helper text := current_setting('df.last_helper', true);
    v_problem text;
BEGIN
    IF v_node ->> 'node_type' = ANY (df._node_types()) THEN
        v_problem := df._shape_problem(v_node::jsonb);
        IF v_problem IS NOT NULL THEN
            RAISE EXCEPTION 'Invalid Durofut JSON with node_type ''%'': %', v_node ->> 'node_type', v_problem;
        END IF;
        RETURN v_node;
    ELSIF v_helper <> '' AND p_text = split_part(v_helper, '|', 2) THEN
        RAISE EXCEPTION 'df.% cannot be used as a workflow step', split_part(v_helper, '|', 1)
            USING HINT = 'It acts at once. Call it in a statement of its own.';
    END IF;
    RETURN df._envelope('SQL', p_query => p_text);
END $$;

CREATE OR REPLACE FUNCTION df._envelope(
    p_type text, p_left json DEFAULT NULL, p_right json DEFAULT NULL, p_condition json DEFAULT NULL,
    p_extras json DEFAULT NULL, p_query text DEFAULT NULL, p_name text DEFAULT NULL,
    p_options json DEFAULT NULL
) RETURNS json LANGUAGE sql STABLE
RETURN json_strip_nulls(json_build_object(
    'node_type', p_type, 'left_node', p_left, 'right_node', p_right, 'condition_node', p_condition,
    'extra_nodes', p_extras, 'query', p_query, 'result_name', p_name, 'options', p_options
));

-- An operand with another name, or with more options.
CREATE OR REPLACE FUNCTION df._amend(p_operand text, p_name text, p_options jsonb) RETURNS text
LANGUAGE sql STABLE
RETURN (
    SELECT df._envelope(
        n ->> 'node_type', n -> 'left_node', n -> 'right_node', n -> 'condition_node', n -> 'extra_nodes',
        n ->> 'query', coalesce(p_name, n ->> 'result_name'),
        nullif(coalesce((n ->> 'options')::jsonb, '{}') || p_options, '{}')::json
    )::text
    FROM df._operand(p_operand) n
);
