-- Jobs that are gone for their users, and whose tasks and files are still being deleted.
CREATE TABLE removals (name TEXT PRIMARY KEY, body TEXT NOT NULL) STRICT;

-- States 6 and 7 are `failed` and `cancelled`.
CREATE INDEX tasks_failed ON tasks (job, task) WHERE state = 6;
CREATE INDEX tasks_unsuccessful ON tasks (job, task) WHERE state >= 6;
CREATE INDEX tasks_with_files ON tasks (job, task) WHERE has_files;
CREATE INDEX events_by_job ON events (job, id) WHERE job IS NOT NULL;
CREATE INDEX events_by_node ON events (node, id) WHERE node IS NOT NULL;
