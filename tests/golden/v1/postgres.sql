CREATE TABLE IF NOT EXISTS "once_records" (
    id BYTEA PRIMARY KEY,
    fingerprint BYTEA NOT NULL,
    owner BYTEA NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record BYTEA
);
CREATE INDEX IF NOT EXISTS "once_records_expires_at" ON "once_records" (expires_at);
