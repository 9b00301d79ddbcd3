CREATE TABLE people (
    name TEXT PRIMARY KEY,
    -- Argon2id. An account from single sign-on has a subject instead.
    password TEXT,
    subject TEXT UNIQUE,
    roles TEXT NOT NULL,
    member_of TEXT NOT NULL,
    aliases TEXT NOT NULL,
    disabled INTEGER NOT NULL,
    signed_in INTEGER
) STRICT;

-- Sessions, API tokens and one-time links, each by a keyed hash of its secret.
CREATE TABLE passes (
    hash TEXT PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,
    -- The link that makes the first account has no person yet.
    person TEXT REFERENCES people (name),
    label TEXT NOT NULL,
    expires INTEGER NOT NULL
) STRICT;

CREATE INDEX passes_by_person ON passes (person);

-- Notifications still to be sent. Their text is made from the hold at the time of sending.
CREATE TABLE outbox (
    id TEXT PRIMARY KEY,
    receiver TEXT NOT NULL,
    event TEXT NOT NULL,
    hold TEXT NOT NULL,
    happened INTEGER NOT NULL,
    due INTEGER NOT NULL,
    attempts INTEGER NOT NULL
) STRICT;

CREATE INDEX outbox_due ON outbox (receiver, due);
