-- One row, by which a restore or a failover is noticed. Restoring an older dump leaves it in place.
CREATE TABLE IF NOT EXISTS recovery (
    id BIGINT PRIMARY KEY,
    -- Which copy of the tables, and which server, the store was last written on.
    copy TEXT NOT NULL,
    server TEXT NOT NULL,
    -- When it was last found to have lost commits.
    last_loss BIGINT NOT NULL,
    legal_holds_unconfirmed BIGINT NOT NULL
);

INSERT INTO recovery VALUES (1, '', '', 0, 0) ON CONFLICT (id) DO NOTHING;
