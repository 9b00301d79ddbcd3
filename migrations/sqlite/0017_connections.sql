-- Sign-ins to MCP servers. The gateway's own has an empty `person`.
CREATE TABLE connections (
    server TEXT NOT NULL,
    person TEXT NOT NULL,
    -- Its tokens go to no other.
    url TEXT NOT NULL,
    agents TEXT NOT NULL,
    -- Encrypted. Null once the provider has ended the sign-in.
    tokens BLOB,
    -- Changes with the tokens.
    version INTEGER NOT NULL,
    -- Until then one gateway is renewing them, or has just failed to.
    busy_until INTEGER NOT NULL DEFAULT 0,
    failure TEXT,
    -- Scopes that the server has asked for since.
    wanted TEXT NOT NULL DEFAULT '',
    created INTEGER NOT NULL,
    PRIMARY KEY (server, person)
) STRICT;

-- A sign-in that a person has begun in the console. Any replica can finish it.
CREATE TABLE consents (
    server TEXT NOT NULL,
    person TEXT NOT NULL,
    state TEXT NOT NULL,
    sealed BLOB NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (server, person)
) STRICT;
