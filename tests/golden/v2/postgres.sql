CREATE TABLE IF NOT EXISTS "once_records_journal" (
    id BYTEA NOT NULL,
    owner BYTEA NOT NULL,
    entry_number BIGINT NOT NULL,
    entry BYTEA NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
);
