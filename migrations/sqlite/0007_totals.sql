CREATE TABLE totals (
    name TEXT PRIMARY KEY,
    count INTEGER NOT NULL
) STRICT;

INSERT INTO totals (name, count) VALUES ('approved', 0), ('rejected', 0);
