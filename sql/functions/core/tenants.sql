-- For whom a call is made. Keys, debounces and stored schedules keep to a tenant.
--
-- Only a function that sets no search_path can read its caller's. So each public function that needs a tenant sets none, and
-- calls df._caller before any that does.

-- See df._caller.
CREATE OR REPLACE FUNCTION df._caller_of(p_given json, p_path text, p_schemas name[]) RETURNS jsonb LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    v_tenant text := coalesce(p_given ->> 'tenant', nullif(current_setting('pg_durable.tenant', true), ''));
    v_default text := '"$user", public';
    v_schema text;
    v_run record;
BEGIN
    IF p_path <> v_default THEN
        v_default := coalesce((
            SELECT substr(setting, length('search_path=') + 1) FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE setrole IN (0, quote_ident(session_user)::regrole) AND starts_with(setting, 'search_path=')
              AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
            ORDER BY setrole DESC, setdatabase DESC LIMIT 1), v_default);
        -- A path with only these schemas is that of a hardened function, or one that is there for the graph language.
        SELECT name INTO v_schema FROM unnest(p_schemas) WITH ORDINALITY s(name, n)
        WHERE p_path <> v_default AND name !~ '^(pg_.*|df)$' AND (name = 'public' OR NOT EXISTS (
            SELECT FROM pg_operator
            WHERE oprname = '~>' AND oprcode = 'df.seq'::regproc AND oprnamespace = quote_ident(name)::regnamespace))
        ORDER BY n LIMIT 1;
        IF v_tenant IS NULL AND v_schema NOT IN ('public', current_user, trim(split_part(v_default, ',', 1), '" ')) THEN
            v_tenant := v_schema;
        END IF;
    END IF;
    p_path := CASE WHEN v_schema IS NOT NULL THEN p_path END;
    IF p_given -> 'step' IS NOT NULL THEN
        SELECT tenant, search_path INTO v_run FROM df._runs WHERE id = p_given #>> '{step,run}';
        v_tenant := coalesce(nullif(v_tenant, ''), v_run.tenant);
        p_path := coalesce(p_path, CASE WHEN v_tenant = v_run.tenant THEN v_run.search_path END);
    END IF;
    IF octet_length(v_tenant) > 250 THEN
        RAISE data_exception USING MESSAGE = 'the tenant is over the limit of 250 bytes; use its id';
    END IF;
    RETURN jsonb_build_object('tenant', coalesce(v_tenant, ''), 'search_path', p_path);
END $$;

-- The caller's `search_path`, unless that is its login's default, and its `tenant`, which is '' for none. That is the first of:
--
--   1. the `tenant` in p_given, from the client's own function;
--   2. the setting pg_durable.tenant;
--   3. the schema that the connection has switched to;
--   4. the tenant of the run whose task is calling, if p_given has a `step`.
CREATE OR REPLACE FUNCTION df._caller(p_given json DEFAULT NULL) RETURNS jsonb LANGUAGE sql STABLE
RETURN df._caller_of(p_given, current_setting('search_path'), current_schemas(false));

CREATE OR REPLACE FUNCTION df._tenant(p_given json DEFAULT NULL) RETURNS text LANGUAGE sql STABLE
RETURN df._caller(p_given) ->> 'tenant';

-- The run that has a key.
CREATE OR REPLACE FUNCTION df._holder(p_key text, p_role regrole, p_namespace text, p_tenant text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET enable_seqscan = off AS $$
DECLARE
    -- Before schema version 4, a run that a member of the owner started was that member's own.
    v_members regrole[] := ARRAY(
        WITH RECURSIVE below(role) AS (
            SELECT member FROM pg_auth_members WHERE roleid = p_role UNION SELECT member
            FROM below JOIN pg_auth_members ON roleid = role)
        SELECT role FROM below WHERE df._acting_role(role) = p_role);
BEGIN
    RETURN (
        SELECT id FROM df._runs
        WHERE key = p_key AND submitted_by = ANY (p_role || v_members) AND namespace = p_namespace
          AND coalesce(tenant, '') = ANY (ARRAY['', p_tenant]) AND (tenant IS NULL OR tenant = p_tenant) LIMIT 1
    );
END $$;

CREATE OR REPLACE FUNCTION df.find(key text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df._holder(key, df._current_role(), df._namespace(), df._tenant());
