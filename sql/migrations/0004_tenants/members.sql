-- A member of the schema's owner is now the owner, and what it has stored becomes the owner's. Where both have one under the same
-- name, the owner's holds. Its runs stay as they are, since there may be millions, and the functions take them for the owner's.
-- This comes before upgrade.sql, since it sets off triggers that write due rows as version 3 did.
DO $$
DECLARE
    v_owner regrole := (SELECT relowner FROM pg_class WHERE oid = 'df._migrations'::regclass);
    v_member regrole;
    v_moved jsonb;  -- by the old id of each bucket, its new one
BEGIN
    FOR v_member IN SELECT oid FROM pg_roles WHERE oid <> v_owner AND NOT rolsuper AND pg_has_role(oid, v_owner, 'USAGE') LOOP
        UPDATE df.vars v SET owner = v_owner
        WHERE owner = v_member AND NOT EXISTS (SELECT FROM df.vars WHERE (owner, name) = (v_owner, v.name));
        UPDATE df._limit_settings s SET submitted_by = v_owner WHERE submitted_by = v_member
          AND NOT EXISTS (SELECT FROM df._limit_settings
              WHERE (submitted_by, namespace, name, key) = (v_owner, s.namespace, s.name, s.key));
        UPDATE df._debounces d SET submitted_by = v_owner WHERE submitted_by = v_member
          AND NOT EXISTS (SELECT FROM df._debounces WHERE (submitted_by, namespace, key) = (v_owner, d.namespace, d.key));
        -- A schedule goes on ticking, so it must stay where it can be seen.
        UPDATE df._schedules s SET submitted_by = v_owner, key = concat(key, (
            SELECT ' of ' || v_member FROM df._schedules WHERE (namespace, submitted_by, key) = (s.namespace, v_owner, s.key)))
        WHERE submitted_by = v_member;
        UPDATE df._due SET payload = payload::jsonb - 'role'
        WHERE kind = 'work' AND payload ->> 'type' <> 'TaskCall' AND payload ->> 'role' = pg_get_userbyid(v_member);

        SELECT jsonb_object_agg(id, ('x' || left(encode(sha256(convert_to(
            json_build_array(v_owner, namespace, name, key)::text, 'UTF8')), 'hex'), 16))::bit(64)::bigint)
        INTO v_moved FROM df._buckets WHERE submitted_by = v_member;
        CONTINUE WHEN v_moved IS NULL;
        WITH merged AS (
            UPDATE df._buckets own SET in_use = own.in_use + theirs.in_use, has_waiters = own.has_waiters OR theirs.has_waiters
            FROM df._buckets theirs WHERE own.id = (v_moved ->> theirs.id::text)::bigint RETURNING theirs.id
        )
        DELETE FROM df._buckets WHERE id IN (TABLE merged);
        UPDATE df._buckets SET id = (v_moved ->> id::text)::bigint, submitted_by = v_owner WHERE submitted_by = v_member;
        UPDATE df._due SET blocked_on = (v_moved ->> blocked_on::text)::bigint WHERE v_moved ? blocked_on::text;
        UPDATE df._due
        SET holds = ARRAY(SELECT coalesce((v_moved ->> held::text)::bigint, held) FROM unnest(holds) held ORDER BY 1)
        WHERE v_moved ?| holds::text[];
        UPDATE df._due SET payload = payload::jsonb || jsonb_build_object('buckets', ARRAY(
            SELECT coalesce(v_moved ->> held, held)::bigint FROM json_array_elements_text(payload -> 'buckets') held ORDER BY 1))
        WHERE kind = 'errand' AND payload -> 'buckets' IS NOT NULL;
    END LOOP;
END $$;
