-- What a repeated call finds its hold by. The digest is what approvers were shown, so it never changes.
-- A gateway fills this in for older holds when it starts, since that takes their encrypted calls.
ALTER TABLE holds ADD COLUMN call_key TEXT;

DROP INDEX holds_by_call;
CREATE INDEX holds_by_call ON holds (actor, call_key);
CREATE INDEX holds_without_key ON holds (expires) WHERE call_key IS NULL;
