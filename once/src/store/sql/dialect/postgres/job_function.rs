//! The PL/pgSQL function that saves a job in a transaction of the application's. The rules of [`functions`](super::functions) hold for it too.
//!
//! The transaction may have changed its role and search path, as for row-level security. One call takes the store's,
//! writes, and restores the transaction's, so a caller that gives up halfway is never left with the store's rights.

use super::Postgres;
use super::functions::SCHEMA_IS_PLAIN;
use crate::store::sql::dialect::params::Param::{DueIn, ExpiresIn, Fingerprint, Id, Input, NewOwner, Owner, Status};
use crate::store::sql::dialect::statements::{IS_UNFINISHED, found_columns};
use crate::store::sql::dialect::{Dialect, JobFunction};

pub(super) fn new(table: &str) -> JobFunction {
    let name = format!("\"{table}_save_job_v1\"");
    JobFunction {
        create: create(table, &name),
        select_settings: format!(
            "SELECT CASE WHEN {SCHEMA_IS_PLAIN} THEN convert_to(nspname, 'UTF8') END, \
             convert_to(current_setting('role'), 'UTF8'), \
             convert_to(array_to_string(ARRAY (SELECT quote_ident(unnest(current_schemas(false)))), ','), 'UTF8') \
             FROM pg_proc _function JOIN pg_namespace _schema ON _schema.oid = pronamespace WHERE _function.oid = \
             to_regprocedure('{name}(bytea, bytea, bytea, bytea, bigint, bigint, bytea, bytea, bytea, bytea)') \
             AND has_function_privilege(_function.oid, 'EXECUTE')"
        ),
        call: format!("{name}({Id}, {Fingerprint}, {NewOwner}, {Status}, {DueIn}, {ExpiresIn}, {Input}, {Owner}"),
    }
}

/// `ON CONFLICT DO UPDATE` would lock a live key until the commit, and stop its renewals. Above `READ COMMITTED`, a key
/// that is newer than the snapshot is an error, which must not abort the transaction. Catching it takes a
/// subtransaction, and many of those slow the whole server, so the usual level has none.
fn create(table: &str, name: &str) -> String {
    let write = format!(
        r#"INSERT INTO "{table}" (id, fingerprint, owner, lease_until, expires_at, started_at, status, input)
        VALUES (_id, _fingerprint, _owner, _now + _due_in, _now + _expires_in, _now, _status, _input) ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            UPDATE "{table}" SET fingerprint = _fingerprint, owner = _owner, lease_until = _now + _due_in,
                expires_at = _now + _expires_in, record = NULL, started_at = _now, status = _status, input = _input
            WHERE id = _id AND (expires_at <= _now OR (owner = _replaces AND {IS_UNFINISHED} AND lease_until <= _now));
        END IF;
        IF FOUND THEN
            RETURN QUERY VALUES (_fingerprint, _owner, 0::bigint, NULL::bytea, _id, 0::bigint, 0::bigint, _status);
        ELSE
            RETURN QUERY SELECT {}
            FROM "{table}" WHERE id = _id AND expires_at > _now;
        END IF;"#,
        found_columns("_now")
    );
    format!(
        r#"CREATE OR REPLACE FUNCTION {name}(
    _id BYTEA, _fingerprint BYTEA, _owner BYTEA, _status BYTEA, _due_in BIGINT, _expires_in BIGINT, _input BYTEA,
    _replaces BYTEA, _role BYTEA, _path BYTEA
) RETURNS TABLE (_1 BYTEA, _2 BYTEA, _3 BIGINT, _4 BYTEA, _5 BYTEA, _6 BIGINT, _7 BIGINT, _8 BYTEA)
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _now BIGINT := {};
    _work_role TEXT := current_setting('role');
    _work_path TEXT := current_setting('search_path');
    _ignored TEXT;
BEGIN
    _ignored := set_config('role', convert_from(_role, 'UTF8'), true)
        || set_config('search_path', convert_from(_path, 'UTF8'), true);
    IF current_setting('transaction_isolation') = 'read committed' THEN
        {write}
    ELSE BEGIN
        {write}
    EXCEPTION WHEN serialization_failure THEN
        NULL;
    END; END IF;
    _ignored := set_config('role', _work_role, true) || set_config('search_path', _work_path, true);
END
$$;
"#,
        Postgres::NOW,
    )
}
