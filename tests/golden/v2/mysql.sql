CREATE TABLE IF NOT EXISTS `once_records_journal` (
    id BINARY(32) NOT NULL,
    owner BINARY(16) NOT NULL,
    entry_number BIGINT NOT NULL,
    entry LONGBLOB NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
) ENGINE = InnoDB;
