-- What the log's records add up to. All of it can be made again from their own fields, and none is content.
ALTER TABLE logs ADD COLUMN counted BIGINT NOT NULL DEFAULT 0;

-- An agent's calls in the `span` milliseconds from `since`.
CREATE TABLE counts (
    span BIGINT NOT NULL,
    since BIGINT NOT NULL,
    agent TEXT COLLATE "C" NOT NULL,
    allowed BIGINT NOT NULL,
    held BIGINT NOT NULL,
    denied BIGINT NOT NULL,
    blocked BIGINT NOT NULL,
    tokens_in BIGINT NOT NULL,
    tokens_out BIGINT NOT NULL,
    PRIMARY KEY (span, since, agent)
);

CREATE INDEX counts_by_agent ON counts (agent, span, since);

-- The same by a host, a rule or another name. A `span` of 0 is all time.
CREATE TABLE rankings (
    kind TEXT COLLATE "C" NOT NULL,
    span BIGINT NOT NULL,
    since BIGINT NOT NULL,
    agent TEXT COLLATE "C" NOT NULL,
    name TEXT COLLATE "C" NOT NULL,
    count BIGINT NOT NULL,
    latest BIGINT NOT NULL,
    PRIMARY KEY (kind, span, since, agent, name)
);

CREATE TABLE runs (
    agent TEXT COLLATE "C" NOT NULL,
    actor TEXT COLLATE "C" NOT NULL,
    person TEXT COLLATE "C" NOT NULL,
    began BIGINT NOT NULL,
    latest BIGINT NOT NULL,
    ended BIGINT NOT NULL,
    allowed BIGINT NOT NULL,
    held BIGINT NOT NULL,
    denied BIGINT NOT NULL,
    blocked BIGINT NOT NULL,
    tokens_in BIGINT NOT NULL,
    tokens_out BIGINT NOT NULL,
    -- The time and the id of the first of each kind. Their content says what the run's task was.
    start_record TEXT COLLATE "C",
    call_record TEXT COLLATE "C",
    prompt_record TEXT COLLATE "C",
    long_prompt_record TEXT COLLATE "C",
    PRIMARY KEY (agent, actor, person)
);

CREATE INDEX runs_by_start ON runs (began, actor);
CREATE INDEX runs_by_actor ON runs (actor);

-- Unlike `holds`, this outlasts an erasure.
CREATE TABLE counted_holds (
    id TEXT COLLATE "C" PRIMARY KEY,
    actor TEXT COLLATE "C" NOT NULL,
    agent TEXT COLLATE "C" NOT NULL,
    attempts BIGINT NOT NULL,
    call_record TEXT COLLATE "C",
    opened BIGINT,
    decided BIGINT,
    approved BIGINT,
    resumed BIGINT,
    resume_micros BIGINT
);

CREATE INDEX counted_holds_by_decision ON counted_holds (decided, agent, approved, opened)
    WHERE decided IS NOT NULL;
CREATE INDEX counted_holds_by_resume ON counted_holds (resumed, agent, resume_micros)
    WHERE resumed IS NOT NULL;

-- The records about a hold, and those about an actor that are not its own.
CREATE TABLE related (
    kind TEXT COLLATE "C" NOT NULL,
    about TEXT COLLATE "C" NOT NULL,
    time BIGINT NOT NULL,
    log TEXT COLLATE "C" NOT NULL,
    seq BIGINT NOT NULL,
    PRIMARY KEY (kind, about, time, log, seq)
);
