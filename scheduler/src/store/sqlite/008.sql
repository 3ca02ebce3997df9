-- Each class of event has its own retention. `events.rs` has the classes.
ALTER TABLE events ADD COLUMN class INTEGER NOT NULL DEFAULT 0;
ALTER TABLE events ADD COLUMN caller TEXT;
CREATE INDEX events_by_class ON events (class, id);
