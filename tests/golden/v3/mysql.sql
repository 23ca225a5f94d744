CREATE TABLE IF NOT EXISTS `once_records` (
    id BINARY(32) PRIMARY KEY,
    fingerprint BINARY(32) NOT NULL,
    owner BINARY(16) NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record LONGBLOB,
    started_at BIGINT,
    status VARBINARY(255),
    input LONGBLOB,
    KEY `once_records_expires_at` (expires_at),
    KEY `once_records_due` (record(1), lease_until)
) ENGINE = InnoDB;
CREATE TABLE IF NOT EXISTS `once_records_journal` (
    id BINARY(32) NOT NULL,
    owner BINARY(16) NOT NULL,
    entry_number BIGINT NOT NULL,
    entry LONGBLOB NOT NULL,
    PRIMARY KEY (id, owner, entry_number)
) ENGINE = InnoDB;
