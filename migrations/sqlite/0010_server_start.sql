-- When the server that the store was last written on had started.
ALTER TABLE recovery ADD COLUMN started TEXT NOT NULL DEFAULT '';
