-- Background work from psql alone. Each run goes on after this session ends.
\set ON_ERROR_STOP on

CREATE TABLE accounts (id serial PRIMARY KEY, email text NOT NULL, domain text);
CREATE TABLE welcomes (account_id int PRIMARY KEY REFERENCES accounts);
INSERT INTO accounts (email) SELECT format('user%s@example.com', n) FROM generate_series(1, 5000) n;

-- A backfill. Each batch is its own commit, so no lock is held for long.
SELECT df.start_with(
    df.loop_with(
        $$UPDATE accounts SET domain = split_part(email, '@', 2)
          WHERE id IN (SELECT id FROM accounts WHERE domain IS NULL ORDER BY id LIMIT 1000)$$ |=> 'batch',
        condition => 'SELECT $batch.rows_affected > 0',
        min_interval => 0.1
    ),
    key => 'backfill-domain'
) AS backfill \gset
SELECT df.await_instance(:'backfill') AS backfill;

-- A VACUUM at 03:00 UTC, or on a signal. The key keeps a second start from making a second schedule.
SELECT df.start_with(
    df.loop(df.race(df.wait_for_schedule('0 3 * * *'), df.wait_for_signal('now')) ~> 'VACUUM (ANALYZE) accounts'),
    key => 'vacuum-accounts', reuse_key => true
) AS vacuum;

-- A trigger. Its run begins when the insert commits, and never if that rolls back.
CREATE FUNCTION welcome() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM df.start_with(
        'INSERT INTO welcomes VALUES ($input.id)',
        input => jsonb_build_object('id', NEW.id), key => 'welcome-' || NEW.id
    );
    RETURN NULL;
END $$;
CREATE TRIGGER welcome AFTER INSERT ON accounts FOR EACH ROW EXECUTE FUNCTION welcome();

BEGIN;
INSERT INTO accounts (email, domain) VALUES ('mistake@example.com', 'example.com');
ROLLBACK;
INSERT INTO accounts (email, domain) VALUES ('ada@example.com', 'example.com') RETURNING id \gset
SELECT df.await_instance(df.find('welcome-' || :id)) AS welcome;

SELECT key, status FROM df.runs ORDER BY created_at;
