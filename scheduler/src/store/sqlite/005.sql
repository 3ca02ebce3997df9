-- What has happened. It is bounded, and so needs no index but its key.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    happened_at INTEGER NOT NULL,
    job INTEGER,
    user TEXT,
    node TEXT,
    body TEXT NOT NULL
) STRICT;

-- What each attempt that was sampled has used over time.
CREATE TABLE meters (
    job INTEGER NOT NULL,
    task INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    active INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (job, task, attempt)
) STRICT;
CREATE INDEX meters_active ON meters (job) WHERE active;
