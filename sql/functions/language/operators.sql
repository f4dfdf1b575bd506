-- The seven operators. PostgreSQL gives them all one precedence, and they group from the left.

CREATE OR REPLACE FUNCTION df.as_op(fut text, name text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df.as(fut, name);

CREATE OR REPLACE FUNCTION df.loop_prefix_op(body text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN df.loop(body);

CREATE OR REPLACE FUNCTION df.if_then_op(condition text, then_branch text) RETURNS text LANGUAGE sql STABLE STRICT
RETURN format('{"_partial_if": true, "condition": %s, "then_branch": %s}', to_json(condition), to_json(then_branch));

CREATE OR REPLACE FUNCTION df.if_else_op(partial_if text, else_branch text) RETURNS text
LANGUAGE sql STABLE STRICT SET search_path = pg_catalog, pg_temp AS $$
    SELECT df._require(df._parse_object(partial_if) ->> '_partial_if' = 'true',
        'Invalid if-then-else: left side of !> must be a ?> expression');
    SELECT df.if(partial ->> 'condition', partial ->> 'then_branch', else_branch) FROM df._parse_object(partial_if) partial;
$$;

-- Create those that are missing in p_schema, or where the others are, or in public. Returns the
-- grant that is needed if the caller may not.
CREATE OR REPLACE FUNCTION df._create_operators(p_schema text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    v_schema text := coalesce(p_schema, (
        SELECT nspname FROM pg_operator o JOIN pg_namespace n ON n.oid = o.oprnamespace
        WHERE oprcode = 'df.seq'::regproc LIMIT 1
    ), 'public');
    v_operator record;
BEGIN
    PERFORM df._require(v_schema NOT LIKE 'pg\_%', format(
        'the operators cannot go in %s, which pg_dump leaves out; name another schema', v_schema));
    IF to_regnamespace(quote_ident(v_schema)) IS NULL THEN
        EXECUTE format('CREATE SCHEMA %I', v_schema);
    END IF;
    FOR v_operator IN
        SELECT * FROM (VALUES
            ('~>', 'seq'), ('|=>', 'as_op'), ('&', 'join'), ('|', 'race'),
            ('?>', 'if_then_op'), ('!>', 'if_else_op'), ('@>', 'loop_prefix_op')
        ) o(symbol, builder)
        WHERE NOT EXISTS (
            SELECT FROM pg_operator
            WHERE oprcode = format('df.%I', builder)::regproc AND oprnamespace = quote_ident(v_schema)::regnamespace
        )
    LOOP
        EXECUTE format('CREATE OPERATOR %I.%s (FUNCTION = df.%I, %s RIGHTARG = text)', v_schema, v_operator.symbol,
            v_operator.builder, CASE WHEN v_operator.symbol <> '@>' THEN 'LEFTARG = text,' END);
    END LOOP;
    RETURN NULL;
EXCEPTION WHEN insufficient_privilege THEN
    RETURN CASE WHEN to_regnamespace(quote_ident(v_schema)) IS NULL
        THEN format('CREATE SCHEMA %I AUTHORIZATION %I;', v_schema, current_user)
        ELSE format('GRANT CREATE ON SCHEMA %I TO %I;', v_schema, current_user) END;
END $$;
