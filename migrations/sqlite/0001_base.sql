CREATE VIEW clock AS SELECT CAST(unixepoch('subsec') * 1000 AS INTEGER) AS now;

CREATE TABLE keys (
    name TEXT PRIMARY KEY,
    wrapped BLOB NOT NULL
) STRICT;
