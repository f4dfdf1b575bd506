CREATE TABLE copies (tenant integer PRIMARY KEY, version integer, syncs integer);
