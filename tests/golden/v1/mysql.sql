CREATE TABLE IF NOT EXISTS `once_records` (
    id BINARY(32) PRIMARY KEY,
    fingerprint BINARY(32) NOT NULL,
    owner BINARY(16) NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record LONGBLOB,
    KEY `once_records_expires_at` (expires_at)
) ENGINE = InnoDB;
