CREATE TABLE events (
    id BIGINT PRIMARY KEY,
    happened_at BIGINT NOT NULL,
    job BIGINT,
    "user" TEXT,
    node TEXT,
    body TEXT NOT NULL
);

CREATE TABLE meters (
    job BIGINT NOT NULL,
    task BIGINT NOT NULL,
    attempt BIGINT NOT NULL,
    active BOOLEAN NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (job, task, attempt)
);
CREATE INDEX meters_active ON meters (job) WHERE active;
