CREATE TABLE IF NOT EXISTS "once_records" (
    id BLOB NOT NULL PRIMARY KEY,
    fingerprint BLOB NOT NULL,
    owner BLOB NOT NULL,
    lease_until INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    record BLOB,
    started_at INTEGER,
    status BLOB,
    input BLOB
);
CREATE INDEX IF NOT EXISTS "once_records_expires_at" ON "once_records" (expires_at);
CREATE INDEX IF NOT EXISTS "once_records_due" ON "once_records" (lease_until, id) WHERE record IS NULL;
CREATE TABLE IF NOT EXISTS "once_records_journal" (
    id BLOB NOT NULL,
    owner BLOB NOT NULL,
    entry_number INTEGER NOT NULL,
    entry BLOB NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
);
