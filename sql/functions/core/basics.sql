-- Small functions that the others build on, and the triggers that keep the tables whole.
--
-- Every function whose body is a string sets its search_path. Such a body is compiled once for each session. So a role could
-- otherwise make it refer to the role's own temporary objects, and then have a SECURITY DEFINER function call it.

CREATE OR REPLACE FUNCTION df._node_types() RETURNS text[] LANGUAGE sql IMMUTABLE
RETURN ARRAY['SQL', 'THEN', 'IF', 'JOIN', 'LOOP', 'BREAK', 'RACE', 'SLEEP', 'WAIT_SCHEDULE', 'HTTP',
             'HTTP_MULTIPART', 'SIGNAL', 'TASK', 'FAIL', 'VALUE', 'MAP', 'CHILD', 'TIMEOUT', 'CATCH',
             'COMPENSATE', 'LIMIT', 'BLOCK', 'EMIT', 'REPLY'];

-- Whether a node has the children and the query that its type calls for.
CREATE OR REPLACE FUNCTION df._is_well_formed(p_type text, p_left boolean, p_right boolean, p_query boolean)
RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN CASE
    WHEN p_type IN ('THEN', 'RACE') THEN p_left AND p_right AND NOT p_query
    WHEN p_type IN ('CATCH', 'COMPENSATE') THEN p_left AND p_right
    WHEN p_type = 'JOIN' THEN p_left AND (p_right OR p_query)
    WHEN p_type = 'IF' THEN p_left AND p_query
    WHEN p_type = 'LOOP' THEN p_left AND NOT p_right
    WHEN p_type IN ('MAP', 'TIMEOUT', 'LIMIT', 'BLOCK') THEN p_left AND NOT p_right AND p_query
    ELSE p_query AND NOT p_left AND NOT p_right
END;

-- This is a trigger and not a CHECK constraint, which PostgreSQL would parse again for every step's update.
CREATE OR REPLACE FUNCTION df._check_node() RETURNS trigger LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF EXISTS (SELECT FROM unnest(ARRAY[NEW.id, NEW.instance_id, NEW.left_node, NEW.right_node]) id WHERE id !~ '^[0-9a-f]{8}$')
       OR NEW.result_name !~ '^[A-Za-z_][A-Za-z0-9_]*$' OR NEW.node_type <> ALL (df._node_types())
       OR NOT df._is_well_formed(NEW.node_type, NEW.left_node IS NOT NULL, NEW.right_node IS NOT NULL, NEW.query IS NOT NULL)
    THEN
        RAISE check_violation USING CONSTRAINT = 'nodes_structure_chk',
            MESSAGE = 'new row for relation "nodes" violates check constraint "nodes_structure_chk"',
            HINT = 'Ids are 8 hex digits, a name is an identifier, and children and query must fit the node_type.';
    END IF;
    RETURN NEW;
END $$;

-- The rows that a start writes are not checked here, since df._flatten has checked them.
CREATE OR REPLACE TRIGGER check_node BEFORE INSERT ON df.nodes FOR EACH ROW
WHEN (pg_trigger_depth() = 0 OR row_security_active('df.nodes'::regclass)) EXECUTE FUNCTION df._check_node();

CREATE OR REPLACE FUNCTION df._schema_version() RETURNS integer
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp
RETURN (SELECT max(version) FROM df._migrations);

CREATE OR REPLACE FUNCTION df._owner() RETURNS regrole LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT relowner FROM pg_class WHERE oid = 'df._migrations'::regclass);
END $$;

-- Whose runs, keys and limits a role has. A member of the schema's owner is the owner, so that its logins can be rotated.
CREATE OR REPLACE FUNCTION df._acting_role(p_role regrole) RETURNS regrole LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_owner regrole := df._owner();
BEGIN
    IF p_role = v_owner OR pg_has_role(p_role, v_owner, 'USAGE') IS NOT TRUE THEN
        RETURN p_role;
    END IF;
    RETURN (SELECT CASE WHEN rolsuper THEN p_role ELSE v_owner END FROM pg_roles WHERE oid = p_role);
END $$;

CREATE OR REPLACE FUNCTION df._current_role() RETURNS regrole LANGUAGE sql STABLE
RETURN df._acting_role(quote_ident(current_user)::regrole);

ALTER TABLE df.vars ALTER owner SET DEFAULT df._current_role();

-- The namespace of starts, keys and lists from SQL.
CREATE OR REPLACE FUNCTION df._namespace() RETURNS text LANGUAGE sql STABLE
RETURN coalesce(nullif(trim(current_setting('pg_durable.namespace', true)), ''), 'default');

CREATE OR REPLACE FUNCTION df._node_id(p_node bigint) RETURNS text LANGUAGE sql IMMUTABLE
RETURN lpad(to_hex(p_node), 8, '0');

-- A value of over 1 MiB is stored once, or not at all if it is the run's input, and this returns a
-- reference to it. The reference's "data" is what df.nodes shows.
CREATE OR REPLACE FUNCTION df._store_value(p_id text, p_value json) RETURNS json LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_digest text := 'input';
BEGIN
    IF NOT EXISTS (SELECT FROM df._runs WHERE id = p_id AND input::text = p_value::text) THEN
        v_digest := encode(sha256(convert_to(p_value::text, 'UTF8')), 'hex');
        INSERT INTO df._values VALUES (p_id, v_digest, clock_timestamp(), p_value)
        ON CONFLICT (instance_id, digest) DO UPDATE SET used_at = excluded.used_at;
    END IF;
    RETURN json_build_object(
        'kept', v_digest, 'data', json_build_object('pgdurable_value', v_digest, 'bytes', octet_length(p_value::text)));
END $$;

CREATE OR REPLACE FUNCTION df._keep(p_id text, p_value json) RETURNS json LANGUAGE sql
RETURN CASE WHEN octet_length(p_value::text) > 1048576 THEN df._store_value(p_id, p_value) ELSE p_value END;

CREATE OR REPLACE FUNCTION df._read_value(p_id text, p_digest text) RETURNS json LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
BEGIN
    RETURN CASE WHEN p_digest = 'input' THEN (SELECT input FROM df._runs WHERE id = p_id)
                ELSE (SELECT value FROM df._values WHERE (instance_id, digest) = (p_id, p_digest)) END;
END $$;

-- The whole value, given either a value or a reference that df._keep has made.
CREATE OR REPLACE FUNCTION df._whole(p_id text, p_value json) RETURNS json LANGUAGE sql STABLE
RETURN CASE WHEN starts_with(p_value::text, '{"kept"') THEN df._read_value(p_id, p_value ->> 'kept') ELSE p_value END;

-- The same, for df.nodes.result.
CREATE OR REPLACE FUNCTION df._whole_result(p_id text, p_result jsonb) RETURNS jsonb LANGUAGE sql STABLE
RETURN coalesce(
    CASE WHEN p_result ? 'pgdurable_value' THEN (df._read_value(p_id, p_result ->> 'pgdurable_value') -> 'data')::jsonb END,
    p_result
);

-- A tag as df._tags has it. 7 and "7" are one value.
CREATE OR REPLACE FUNCTION df._tag(p_name text, p_value text) RETURNS uuid LANGUAGE sql STABLE
RETURN left(encode(sha256(convert_to(json_build_array(p_name, p_value)::text, 'UTF8')), 'hex'), 32)::uuid;

CREATE OR REPLACE FUNCTION df._shorten(p_text text, p_most integer) RETURNS text LANGUAGE plpgsql IMMUTABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE WHEN length(p_text) > p_most THEN left(p_text, p_most - 3) || '...' ELSE p_text END;
END $$;

-- Text for a search that ignores case. Under the C locale lower() knows only ASCII, so it uses ICU where the server has that.
DO $$
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION df._folded(p_text text) RETURNS text LANGUAGE sql IMMUTABLE '
        'RETURN lower(p_text COLLATE %s) COLLATE "default"',
        coalesce(to_regcollation('pg_catalog."und-x-icu"')::text, '"default"'));
END $$;
