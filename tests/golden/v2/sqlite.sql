CREATE TABLE IF NOT EXISTS "once_records_journal" (
    id BLOB NOT NULL,
    owner BLOB NOT NULL,
    entry_number INTEGER NOT NULL,
    entry BLOB NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
);
