-- When the server that the store was last written on had started.
ALTER TABLE recovery ADD COLUMN IF NOT EXISTS started TEXT NOT NULL DEFAULT '';
