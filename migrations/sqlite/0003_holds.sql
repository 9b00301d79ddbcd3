-- The call, its summary and its result are content of the log, so a hold only names their records.
CREATE TABLE holds (
    id TEXT PRIMARY KEY,
    actor TEXT NOT NULL,
    agent TEXT NOT NULL,
    person TEXT,
    digest TEXT NOT NULL,
    state TEXT NOT NULL,
    needs TEXT NOT NULL,
    votes TEXT NOT NULL,
    -- Only the gateway's own words. A person's reason is the content of their vote's record.
    reason TEXT,
    rejected_by TEXT,
    rejection_record TEXT,
    owner TEXT,
    created INTEGER NOT NULL,
    changed INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    -- What people decided and when, which outlasts the state.
    decision TEXT,
    decided INTEGER,
    call_record TEXT NOT NULL,
    summary_record TEXT NOT NULL,
    result_record TEXT
) STRICT;

CREATE UNIQUE INDEX holds_live ON holds (actor, digest)
    WHERE state IN ('pending', 'approved', 'rejected');
CREATE INDEX holds_by_call ON holds (actor, digest);
CREATE INDEX holds_due ON holds (expires)
    WHERE state IN ('pending', 'approved', 'rejected', 'running');
CREATE INDEX holds_queue ON holds (created, id) WHERE state = 'pending';
CREATE INDEX holds_pending_by_agent ON holds (agent) WHERE state = 'pending';
CREATE INDEX holds_by_change ON holds (changed);

CREATE TABLE freezes (
    scope TEXT NOT NULL,
    name TEXT NOT NULL,
    frozen_by TEXT NOT NULL,
    since INTEGER NOT NULL,
    PRIMARY KEY (scope, name)
) STRICT;
