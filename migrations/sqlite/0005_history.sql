CREATE TABLE labels (
    actor TEXT NOT NULL,
    label TEXT NOT NULL,
    PRIMARY KEY (actor, label)
) STRICT;

-- What a budget's account spent in the slice of time that ends at `slice`.
CREATE TABLE spending (
    account TEXT NOT NULL,
    slice INTEGER NOT NULL,
    amount INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (account, slice)
) STRICT;

CREATE INDEX spending_due ON spending (expires);
