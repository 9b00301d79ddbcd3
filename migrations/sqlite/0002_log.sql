-- docs/audit-format.md describes every column.
CREATE TABLE logs (
    id TEXT PRIMARY KEY,
    size INTEGER NOT NULL,
    checkpoint TEXT NOT NULL,
    sealed INTEGER NOT NULL,
    witnessed INTEGER NOT NULL,
    epoch INTEGER NOT NULL
) STRICT;

CREATE TABLE records (
    log TEXT NOT NULL,
    seq INTEGER NOT NULL,
    time INTEGER NOT NULL,
    actor TEXT,
    leaf TEXT NOT NULL,
    tag BLOB NOT NULL,
    content BLOB,
    PRIMARY KEY (log, seq)
) STRICT;

CREATE INDEX records_by_time ON records (time, log, seq);
CREATE INDEX records_by_actor ON records (actor, time, log, seq) WHERE actor IS NOT NULL;

CREATE TABLE gaps (
    log TEXT NOT NULL,
    seq INTEGER NOT NULL,
    size INTEGER NOT NULL,
    hash BLOB NOT NULL,
    tag BLOB NOT NULL,
    PRIMARY KEY (log, seq)
) STRICT;

CREATE TABLE data_keys (
    id INTEGER PRIMARY KEY,
    actor TEXT NOT NULL,
    since INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    wrapped BLOB NOT NULL
) STRICT;

CREATE TABLE chunks (
    data_key INTEGER NOT NULL,
    number INTEGER NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (data_key, number)
) STRICT;

CREATE TABLE snapshots (
    hash TEXT PRIMARY KEY,
    files BLOB NOT NULL
) STRICT;

CREATE TABLE signing_keys (
    generation INTEGER PRIMARY KEY,
    wrapped BLOB NOT NULL
) STRICT;

CREATE TABLE legal_holds (
    actor TEXT PRIMARY KEY,
    reason TEXT NOT NULL,
    placed_by TEXT NOT NULL,
    since INTEGER NOT NULL
) STRICT;
