-- What the log's records add up to. All of it can be made again from their own fields, and none is content.
ALTER TABLE logs ADD COLUMN counted INTEGER NOT NULL DEFAULT 0;

-- An agent's calls in the `span` milliseconds from `since`.
CREATE TABLE counts (
    span INTEGER NOT NULL,
    since INTEGER NOT NULL,
    agent TEXT NOT NULL,
    allowed INTEGER NOT NULL,
    held INTEGER NOT NULL,
    denied INTEGER NOT NULL,
    blocked INTEGER NOT NULL,
    tokens_in INTEGER NOT NULL,
    tokens_out INTEGER NOT NULL,
    PRIMARY KEY (span, since, agent)
) STRICT, WITHOUT ROWID;

CREATE INDEX counts_by_agent ON counts (agent, span, since);

-- The same by a host, a rule or another name. A `span` of 0 is all time.
CREATE TABLE rankings (
    kind TEXT NOT NULL,
    span INTEGER NOT NULL,
    since INTEGER NOT NULL,
    agent TEXT NOT NULL,
    name TEXT NOT NULL,
    count INTEGER NOT NULL,
    latest INTEGER NOT NULL,
    PRIMARY KEY (kind, span, since, agent, name)
) STRICT, WITHOUT ROWID;

CREATE TABLE runs (
    agent TEXT NOT NULL,
    actor TEXT NOT NULL,
    person TEXT NOT NULL,
    began INTEGER NOT NULL,
    latest INTEGER NOT NULL,
    ended INTEGER NOT NULL,
    allowed INTEGER NOT NULL,
    held INTEGER NOT NULL,
    denied INTEGER NOT NULL,
    blocked INTEGER NOT NULL,
    tokens_in INTEGER NOT NULL,
    tokens_out INTEGER NOT NULL,
    -- The time and the id of the first of each kind. Their content says what the run's task was.
    start_record TEXT,
    call_record TEXT,
    prompt_record TEXT,
    long_prompt_record TEXT,
    PRIMARY KEY (agent, actor, person)
) STRICT, WITHOUT ROWID;

CREATE INDEX runs_by_start ON runs (began, actor, latest, ended);
CREATE INDEX runs_by_actor ON runs (actor);

-- Unlike `holds`, this outlasts an erasure.
CREATE TABLE counted_holds (
    id TEXT PRIMARY KEY,
    actor TEXT NOT NULL,
    agent TEXT NOT NULL,
    attempts INTEGER NOT NULL,
    call_record TEXT,
    opened INTEGER,
    decided INTEGER,
    approved INTEGER,
    resumed INTEGER,
    resume_micros INTEGER
) STRICT, WITHOUT ROWID;

CREATE INDEX counted_holds_by_decision ON counted_holds (decided, agent, approved, opened)
    WHERE decided IS NOT NULL;
CREATE INDEX counted_holds_by_resume ON counted_holds (resumed, agent, resume_micros)
    WHERE resumed IS NOT NULL;

-- The records about a hold, and those about an actor that are not its own.
CREATE TABLE related (
    kind TEXT NOT NULL,
    about TEXT NOT NULL,
    time INTEGER NOT NULL,
    log TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (kind, about, time, log, seq)
) STRICT, WITHOUT ROWID;
