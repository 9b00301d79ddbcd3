CREATE TABLE labels (
    actor TEXT NOT NULL,
    label TEXT NOT NULL,
    PRIMARY KEY (actor, label)
);

-- What a budget's account spent in the slice of time that ends at `slice`.
CREATE TABLE spending (
    account TEXT NOT NULL,
    slice BIGINT NOT NULL,
    amount BIGINT NOT NULL,
    expires BIGINT NOT NULL,
    PRIMARY KEY (account, slice)
);

CREATE INDEX spending_due ON spending (expires);
