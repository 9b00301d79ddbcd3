CREATE VIEW clock AS SELECT (extract(epoch FROM clock_timestamp()) * 1000)::BIGINT AS now;

CREATE TABLE keys (
    name TEXT PRIMARY KEY,
    wrapped BYTEA NOT NULL
);
