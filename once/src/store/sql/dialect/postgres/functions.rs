//! The two PL/pgSQL functions of `transaction`. The server plans their statements once for each connection.
//!
//! They run as their caller, and find the table through the search path, as every other statement does. A released
//! function never changes: new behaviour takes a new version in its name, so that two releases can share a database.
//!
//! No statement in a body may start with `SELECT` or `WITH`, or have `RETURNING`. The Diesel driver would split the
//! text there.

use super::{Postgres, liveness};
use crate::store::sql::dialect::params::Param::{DueIn, ExpiresIn, Fingerprint, Id, NewOwner, Number, Owner, Record};
use crate::store::sql::dialect::statements::found_columns;
use crate::store::sql::dialect::{Dialect, Functions, Statement};

/// A schema's name goes into the text of a statement, so it is used only if it is plain.
pub(super) const SCHEMA_IS_PLAIN: &str = "nspname !~ '[^-_ [:alnum:]]'";

fn lock_name(table: &str) -> String {
    format!("\"{table}_lock_v1\"")
}

fn complete_name(table: &str) -> String {
    format!("\"{table}_complete_v1\"")
}

pub(super) fn new(table: &str) -> Functions {
    let now = Postgres::NOW;
    let found = found_columns(now);
    let lock = lock_name(table);
    let complete = complete_name(table);
    Functions {
        create: create_lock(table) + &create_complete(table),
        select_schema: select_schema(table),
        lock: Statement::new::<Postgres>(format!("SELECT {lock}({Id}, ({Number})::bigint, {DueIn}::bigint)")),
        lookup: Statement::new::<Postgres>(format!(
            "SELECT {found}, pg_relation_size('\"{table}\"') FROM \"{table}\" WHERE id = {Id} AND expires_at > {now}"
        )),
        complete_call: format!("{complete}({Id}, {Fingerprint}, {NewOwner}, {ExpiresIn}, {Record}, {Number}, {Owner})"),
    }
}

/// Gives 0 without the lock, and with it 1 if the key has no row, or else 2. The lookup is a later statement than the lock, so it sees what the lock's last
/// holder committed. Without `enable_seqscan`, a plan that was made while the table was empty would scan every row.
fn create_lock(table: &str) -> String {
    format!(
        r#"CREATE OR REPLACE FUNCTION {}(_id BYTEA, _lock BIGINT, _lease BIGINT) RETURNS BIGINT
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    _ignored TEXT;
BEGIN
    IF NOT {} THEN
        RETURN 0;
    END IF;
    IF current_setting('once.lease', true) IS DISTINCT FROM _lease::text THEN
        PERFORM {};
    END IF;
    _ignored := set_config('once.role', current_setting('role'), true)
        || set_config('once.path', current_setting('search_path'), true)
        || {};
    PERFORM FROM "{table}" WHERE id = _id;
    RETURN 1 + FOUND::int;
END
$$;
"#,
        lock_name(table),
        super::try_lock(table, "_lock"),
        liveness::for_connection("_lease"),
        liveness::RESUME,
    )
}

/// Gives 1 if it wrote the record. It writes under the role and the search path that the transaction began with, and
/// then restores the work's, under which deferred triggers run at the commit.
///
/// A plain insert is cheaper, so it looks for a row to replace only if `_may_have_row` is 1.
fn create_complete(table: &str) -> String {
    let columns = "(id, fingerprint, owner, lease_until, expires_at, record, started_at, status)";
    let values = "VALUES (_id, _fingerprint, _owner, _now, _now + _ttl, _record, _now, '')";
    format!(
        r#"CREATE OR REPLACE FUNCTION {}(
    _id BYTEA, _fingerprint BYTEA, _owner BYTEA, _ttl BIGINT, _record BYTEA, _may_have_row BIGINT, _replaces BYTEA
) RETURNS BIGINT LANGUAGE plpgsql AS $$
DECLARE
    _now BIGINT := {};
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
        INSERT INTO "{table}" {columns}
        {values};
    ELSE
        INSERT INTO "{table}" AS _old {columns}
        {values}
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
"#,
        complete_name(table),
        Postgres::NOW,
    )
}

fn select_schema(table: &str) -> String {
    format!(
        "SELECT CASE WHEN has_schema_privilege('public', pronamespace, 'USAGE') \
         AND has_function_privilege('public', _complete.oid, 'EXECUTE') AND {SCHEMA_IS_PLAIN} \
         THEN convert_to(nspname, 'UTF8') END FROM pg_proc _complete JOIN pg_namespace _schema ON _schema.oid = pronamespace \
         WHERE _complete.oid = to_regprocedure('{}(bytea, bytea, bytea, bigint, bytea, bigint, bytea)') \
         AND has_function_privilege(_complete.oid, 'EXECUTE') \
         AND has_function_privilege(to_regprocedure('{}(bytea, bigint, bigint)'), 'EXECUTE')",
        complete_name(table),
        lock_name(table),
    )
}
