-- Each `body` is the JSON of a type in `core`. Other columns exist only to be searched.
CREATE TABLE cluster (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;
CREATE TABLE users (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;
CREATE TABLE tokens (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;
CREATE TABLE pools (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;
CREATE TABLE nodes (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    user TEXT NOT NULL,
    idempotency_key TEXT,
    active INTEGER NOT NULL,
    body TEXT NOT NULL
) STRICT;
CREATE INDEX jobs_by_user ON jobs (user, id);
CREATE INDEX jobs_active ON jobs (id) WHERE active;
CREATE UNIQUE INDEX jobs_by_key ON jobs (user, idempotency_key) WHERE idempotency_key IS NOT NULL;

CREATE TABLE tasks (
    job INTEGER NOT NULL,
    task INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (job, task)
) STRICT;
