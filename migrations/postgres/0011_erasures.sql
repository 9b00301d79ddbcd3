-- When actors were lately erased. Their earlier content that reaches a writer later is not stored.
CREATE TABLE erasures (
    actor TEXT PRIMARY KEY,
    time BIGINT NOT NULL
);
