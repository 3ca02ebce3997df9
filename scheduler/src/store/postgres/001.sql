-- The tables of the SQLite store, and three that only several schedulers need.
CREATE TABLE cluster (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE users (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE tokens (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE pools (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE nodes (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE storage (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE secrets (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE progress (name TEXT PRIMARY KEY, body TEXT NOT NULL);
CREATE TABLE usage (name TEXT PRIMARY KEY, body TEXT NOT NULL);

CREATE TABLE jobs (
    id BIGINT PRIMARY KEY,
    "user" TEXT NOT NULL,
    idempotency_key TEXT,
    active BOOLEAN NOT NULL,
    body TEXT NOT NULL,
    ended_at BIGINT
);
CREATE INDEX jobs_by_user ON jobs ("user", id);
CREATE INDEX jobs_active ON jobs (id) WHERE active;
CREATE UNIQUE INDEX jobs_by_key ON jobs ("user", idempotency_key) WHERE idempotency_key IS NOT NULL;
CREATE INDEX jobs_ended ON jobs (ended_at) WHERE ended_at IS NOT NULL;

CREATE TABLE tasks (
    job BIGINT NOT NULL,
    task BIGINT NOT NULL,
    body TEXT NOT NULL,
    state BIGINT NOT NULL,
    has_files BOOLEAN NOT NULL,
    left_files BOOLEAN NOT NULL,
    PRIMARY KEY (job, task)
);
CREATE INDEX tasks_open ON tasks (job, task) WHERE state = 0;
CREATE INDEX tasks_with_left_files ON tasks (job, task) WHERE left_files;

-- One row. `epoch` grows with each leader, and every transaction checks it.
CREATE TABLE ranq (version BIGINT NOT NULL, epoch BIGINT NOT NULL);
INSERT INTO ranq VALUES (0, 0);
-- The leader's sign of life. Others see a sequence move even within a long transaction.
CREATE SEQUENCE pulse;
CREATE TABLE schedulers (address TEXT PRIMARY KEY, seen_at TIMESTAMPTZ NOT NULL);
