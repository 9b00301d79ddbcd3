CREATE TABLE totals (
    name TEXT PRIMARY KEY,
    count BIGINT NOT NULL
);

INSERT INTO totals (name, count) VALUES ('approved', 0), ('rejected', 0);
