CREATE TABLE IF NOT EXISTS "once_records" (
    id BLOB NOT NULL PRIMARY KEY,
    fingerprint BLOB NOT NULL,
    owner BLOB NOT NULL,
    lease_until INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    record BLOB
);
CREATE INDEX IF NOT EXISTS "once_records_expires_at" ON "once_records" (expires_at);
