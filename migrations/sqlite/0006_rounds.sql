-- The rounds of approved calls that asked for input and have had their one answer.
CREATE TABLE rounds (
    record TEXT PRIMARY KEY,
    expires INTEGER NOT NULL
) STRICT;
