CREATE TABLE IF NOT EXISTS "once_records" (
    id BYTEA PRIMARY KEY,
    fingerprint BYTEA NOT NULL,
    owner BYTEA NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record BYTEA,
    started_at BIGINT,
    status BYTEA,
    input BYTEA
);
CREATE INDEX IF NOT EXISTS "once_records_expires_at" ON "once_records" (expires_at);
CREATE INDEX IF NOT EXISTS "once_records_due" ON "once_records" (lease_until, id) WHERE record IS NULL;
CREATE TABLE IF NOT EXISTS "once_records_journal" (
    id BYTEA NOT NULL,
    owner BYTEA NOT NULL,
    entry_number BIGINT NOT NULL,
    entry BYTEA NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
);
