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

-- An index by actor, in two parts. The gateway moves entries from the second to the first in bulk.
CREATE TABLE by_actor (
    actor TEXT NOT NULL,
    time INTEGER NOT NULL,
    log TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (actor, time, log, seq)
) STRICT, WITHOUT ROWID;

CREATE TABLE by_actor_new (
    time INTEGER NOT NULL,
    log TEXT NOT NULL,
    seq INTEGER NOT NULL,
    actor TEXT NOT NULL,
    PRIMARY KEY (time, log, seq)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER record_added AFTER INSERT ON records WHEN new.actor IS NOT NULL BEGIN
    INSERT INTO by_actor_new VALUES (new.time, new.log, new.seq, new.actor);
END;

CREATE TRIGGER record_removed AFTER DELETE ON records BEGIN
    DELETE FROM by_actor WHERE (actor, time, log, seq) = (old.actor, old.time, old.log, old.seq);
    DELETE FROM by_actor_new WHERE (time, log, seq) = (old.time, old.log, old.seq);
END;

CREATE TRIGGER record_changed AFTER UPDATE OF log, seq, time, actor ON records BEGIN
    DELETE FROM by_actor WHERE (actor, time, log, seq) = (old.actor, old.time, old.log, old.seq);
    DELETE FROM by_actor_new WHERE (time, log, seq) = (old.time, old.log, old.seq);
    INSERT INTO by_actor_new SELECT new.time, new.log, new.seq, new.actor WHERE new.actor IS NOT NULL;
END;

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
