-- What jobs are found by: their names, pools, nodes and so on. `search.rs` has the kinds, and
-- fills the table in for the jobs of an older release.
CREATE TABLE job_keys (
    job INTEGER NOT NULL,
    kind INTEGER NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (job, kind, value)
) STRICT, WITHOUT ROWID;
CREATE INDEX job_keys_by_value ON job_keys (kind, value, job);
