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
CREATE OR REPLACE FUNCTION "once_records_lock_v1"(_id BYTEA, _lock BIGINT, _lease BIGINT) RETURNS BIGINT
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _ignored TEXT;
BEGIN
    IF NOT pg_try_advisory_xact_lock(_lock # '"once_records"'::regclass::oid::bigint) THEN
        RETURN 0;
    END IF;
    IF current_setting('once.lease', true) IS DISTINCT FROM _lease::text THEN
        PERFORM set_config('tcp_keepalives_idle', least(greatest(_lease / 4000, 1), 3600)::text, false), set_config('tcp_keepalives_interval', least(greatest(_lease / 4000, 1), 3600)::text, false), set_config('tcp_keepalives_count', '3', false), set_config('tcp_user_timeout', CASE WHEN current_setting('client_connection_check_interval', true) IS NOT NULL AND strpos(version(), 'linux') > 0 THEN (least(greatest(_lease / 4000, 1), 3600) * 4000)::text ELSE current_setting('tcp_user_timeout') END, true), CASE WHEN current_setting('client_connection_check_interval', true) IS NOT NULL AND strpos(version(), 'linux') > 0 THEN set_config('client_connection_check_interval', least(greatest(_lease / 4, 10), 1000)::text, false) END, set_config('once.lease', _lease::text, false), set_config('once.user_timeout', CASE WHEN current_setting('client_connection_check_interval', true) IS NOT NULL AND strpos(version(), 'linux') > 0 THEN (least(greatest(_lease / 4000, 1), 3600) * 4000)::text ELSE current_setting('tcp_user_timeout') END, false);
    END IF;
    _ignored := set_config('once.role', current_setting('role'), true)
        || set_config('once.path', current_setting('search_path'), true)
        || set_config('tcp_user_timeout', current_setting('once.user_timeout'), true);
    PERFORM FROM "once_records" WHERE id = _id;
    RETURN 1 + FOUND::int;
END
$$;
CREATE OR REPLACE FUNCTION "once_records_complete_v1"(
    _id BYTEA, _fingerprint BYTEA, _owner BYTEA, _ttl BIGINT, _record BYTEA, _may_have_row BIGINT, _replaces BYTEA
) RETURNS BIGINT LANGUAGE plpgsql AS $$
DECLARE
    _now BIGINT := (date_part('epoch', statement_timestamp()) * 1000)::bigint;
    _work_role TEXT;
    _work_path TEXT;
    _written BIGINT;
BEGIN
    IF current_setting('role') <> current_setting('once.role')
        OR current_setting('search_path') <> current_setting('once.path') THEN
        IF current_setting('once.role') = '' THEN
            RAISE EXCEPTION 'the work ended the transaction that its record belongs to';
        END IF;
        _work_role := current_setting('role');
        _work_path := current_setting('search_path');
        PERFORM set_config('role', current_setting('once.role'), true),
            set_config('search_path', current_setting('once.path'), true);
    END IF;
    IF _may_have_row = 0 THEN
        INSERT INTO "once_records" (id, fingerprint, owner, lease_until, expires_at, record, started_at, status)
        VALUES (_id, _fingerprint, _owner, _now, _now + _ttl, _record, _now, '');
    ELSE
        INSERT INTO "once_records" AS _old (id, fingerprint, owner, lease_until, expires_at, record, started_at, status)
        VALUES (_id, _fingerprint, _owner, _now, _now + _ttl, _record, _now, '')
        ON CONFLICT (id) DO UPDATE SET fingerprint = _fingerprint, owner = _owner, lease_until = _now,
            expires_at = _now + _ttl, record = _record, started_at = _now, status = '', input = NULL
        WHERE _old.expires_at <= _now OR (_old.owner = _replaces AND _old.record IS NULL AND _old.lease_until <= _now);
    END IF;
    GET DIAGNOSTICS _written = ROW_COUNT;
    IF _work_role IS NOT NULL THEN
        PERFORM set_config('role', _work_role, true), set_config('search_path', _work_path, true);
    END IF;
    RETURN _written;
END
$$;
CREATE OR REPLACE FUNCTION "once_records_save_job_v1"(
    _id BYTEA, _fingerprint BYTEA, _owner BYTEA, _status BYTEA, _due_in BIGINT, _expires_in BIGINT, _input BYTEA,
    _replaces BYTEA, _role BYTEA, _path BYTEA
) RETURNS TABLE (_1 BYTEA, _2 BYTEA, _3 BIGINT, _4 BYTEA, _5 BYTEA, _6 BIGINT, _7 BIGINT, _8 BYTEA)
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _now BIGINT := (date_part('epoch', statement_timestamp()) * 1000)::bigint;
    _work_role TEXT := current_setting('role');
    _work_path TEXT := current_setting('search_path');
    _ignored TEXT;
BEGIN
    _ignored := set_config('role', convert_from(_role, 'UTF8'), true)
        || set_config('search_path', convert_from(_path, 'UTF8'), true);
    IF current_setting('transaction_isolation') = 'read committed' THEN
        INSERT INTO "once_records" (id, fingerprint, owner, lease_until, expires_at, started_at, status, input)
        VALUES (_id, _fingerprint, _owner, _now + _due_in, _now + _expires_in, _now, _status, _input) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            UPDATE "once_records" SET fingerprint = _fingerprint, owner = _owner, lease_until = _now + _due_in,
                expires_at = _now + _expires_in, record = NULL, started_at = _now, status = _status, input = _input
            WHERE id = _id AND (expires_at <= _now OR (owner = _replaces AND length(record) IS NULL AND lease_until <= _now));
        END IF;
        IF FOUND THEN
            RETURN QUERY VALUES (_fingerprint, _owner, 0::bigint, NULL::bytea, _id, 0::bigint, 0::bigint, _status);
        ELSE
            RETURN QUERY SELECT fingerprint, owner, lease_until - _now, record, id, expires_at - _now, _now - started_at, status
            FROM "once_records" WHERE id = _id AND expires_at > _now;
        END IF;
    ELSE BEGIN
        INSERT INTO "once_records" (id, fingerprint, owner, lease_until, expires_at, started_at, status, input)
        VALUES (_id, _fingerprint, _owner, _now + _due_in, _now + _expires_in, _now, _status, _input) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            UPDATE "once_records" SET fingerprint = _fingerprint, owner = _owner, lease_until = _now + _due_in,
                expires_at = _now + _expires_in, record = NULL, started_at = _now, status = _status, input = _input
            WHERE id = _id AND (expires_at <= _now OR (owner = _replaces AND length(record) IS NULL AND lease_until <= _now));
        END IF;
        IF FOUND THEN
            RETURN QUERY VALUES (_fingerprint, _owner, 0::bigint, NULL::bytea, _id, 0::bigint, 0::bigint, _status);
        ELSE
            RETURN QUERY SELECT fingerprint, owner, lease_until - _now, record, id, expires_at - _now, _now - started_at, status
            FROM "once_records" WHERE id = _id AND expires_at > _now;
        END IF;
    EXCEPTION WHEN serialization_failure THEN
        NULL;
    END; END IF;
    _ignored := set_config('role', _work_role, true) || set_config('search_path', _work_path, true);
END
$$;
