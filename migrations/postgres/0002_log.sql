-- docs/audit-format.md describes every column.
CREATE TABLE logs (
    id TEXT COLLATE "C" PRIMARY KEY,
    size BIGINT NOT NULL,
    checkpoint TEXT NOT NULL,
    sealed BIGINT NOT NULL,
    witnessed BIGINT NOT NULL,
    epoch BIGINT NOT NULL
);

CREATE TABLE records (
    log TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    time BIGINT NOT NULL,
    actor TEXT COLLATE "C",
    leaf TEXT NOT NULL,
    tag BYTEA NOT NULL,
    content BYTEA,
    PRIMARY KEY (log, seq)
);

CREATE INDEX records_by_time ON records (time, log, seq);
CREATE INDEX records_by_actor ON records (actor, time, log, seq) WHERE actor IS NOT NULL;

CREATE TABLE gaps (
    log TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    size BIGINT NOT NULL,
    hash BYTEA NOT NULL,
    tag BYTEA NOT NULL,
    PRIMARY KEY (log, seq)
);

CREATE TABLE data_keys (
    id BIGINT PRIMARY KEY,
    actor TEXT NOT NULL,
    since BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    wrapped BYTEA NOT NULL
);

CREATE TABLE chunks (
    data_key BIGINT NOT NULL,
    number BIGINT NOT NULL,
    data BYTEA NOT NULL,
    PRIMARY KEY (data_key, number)
);

CREATE TABLE snapshots (
    hash TEXT PRIMARY KEY,
    files BYTEA NOT NULL
);

CREATE TABLE signing_keys (
    generation BIGINT PRIMARY KEY,
    wrapped BYTEA NOT NULL
);

CREATE TABLE legal_holds (
    actor TEXT PRIMARY KEY,
    reason TEXT NOT NULL,
    placed_by TEXT NOT NULL,
    since BIGINT NOT NULL
);

-- The planner's statistics would keep samples of keys after they are erased.
ALTER TABLE data_keys ALTER COLUMN wrapped SET STATISTICS 0;
