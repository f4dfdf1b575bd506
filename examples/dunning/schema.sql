CREATE TABLE notices (invoice integer, kind text, sent_at timestamptz DEFAULT clock_timestamp());
