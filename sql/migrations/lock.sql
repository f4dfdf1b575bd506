-- An upgrade begins by locking the tables. Workers first touch them in no one order, so it lets go of
-- them all, and tries again, before a wait could become a deadlock.
DO $$
DECLARE
    v_timeout text := current_setting('lock_timeout');
BEGIN
    FOR try IN 1..10 LOOP
        BEGIN
            SET LOCAL lock_timeout = 100;
            LOCK TABLE df.instances, df._runs, df._due, df._executions, df.nodes, df._attempts,
                df._workers, df._markers, df._schedules;
            PERFORM set_config('lock_timeout', v_timeout, true);
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(0.2);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE = 'an open transaction keeps the df tables locked: end it, and migrate again';
END $$;

-- What it creates must be the schema owner's, and not that of a login which may be gone tomorrow.
SELECT set_config('df.migrator', current_setting('role'), true), set_config('role', pg_get_userbyid(relowner), true)
FROM pg_class WHERE oid = 'df._migrations'::regclass;
