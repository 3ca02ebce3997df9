-- How far a job of many tasks has come. Its tasks get rows only when they start.
CREATE TABLE progress (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;
CREATE TABLE usage (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;

-- A JobState, or 0 until the task has ended.
ALTER TABLE tasks ADD COLUMN state INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN has_files INTEGER NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN left_files INTEGER NOT NULL DEFAULT 0;
CREATE INDEX tasks_open ON tasks (job, task) WHERE state = 0;
CREATE INDEX tasks_with_left_files ON tasks (job, task) WHERE left_files;
