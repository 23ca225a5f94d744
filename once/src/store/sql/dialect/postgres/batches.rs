//! PostgreSQL's statements for a slice of writes.

use super::Postgres;
use crate::store::sql::dialect::params::Param::{self, *};
use crate::store::sql::dialect::statements::{IS_UNFINISHED, condition, found_columns};
use crate::store::sql::dialect::{BatchStatements, Dialect, SliceSize, Statement};

/// A larger record or input is left out of a batch's reply, so that it slows no other key.
const MAX_BATCHED_REPLY: usize = 64 << 10;

/// Every alias here starts with an underscore. No table's name may, so an alias cannot shadow a table.
pub(super) fn new(table: &str, journal: &str, size: SliceSize) -> BatchStatements {
    let now = Postgres::NOW;
    let found = found_columns(Postgres::NOW);
    let statement = Statement::new::<Postgres>;
    // `short_wait` is a condition that is always true, and sets `lock_timeout` as its side effect. An insert cannot
    // skip a row that another transaction is writing, so it times out quickly instead.
    let wait = if size == SliceSize::One { "200ms" } else { "20ms" };
    let short_wait = format!("(SELECT set_config('lock_timeout', '{wait}', true)) IS NOT NULL");
    let calls = |params: &[Param]| calls(params, size);
    // A batch that skips locked rows never waits for another transaction, so it cannot deadlock.
    let lock = |condition: &str, lock: &str| {
        format!(
            ", LATERAL (SELECT FROM {table} WHERE id = _id AND owner = _owner AND expires_at > {now} AND {condition} \
             FOR {lock} SKIP LOCKED) _locked"
        )
    };
    let locked = |condition: &str, strength: &str| format!("_call{}", lock(condition, strength));
    let times = format!("lease_until = {now} + _due_in, expires_at = {now} + _expires_in");
    let completions = calls(&[Owner, NewOwner, Status, ExpiresIn, Record, Number]);
    let complete = format!(
        "UPDATE {table} SET owner = _new_owner, status = _status, expires_at = {now} + _expires_in, record = _record, \
         input = NULL FROM {} WHERE id = _id RETURNING _place, id",
        locked(&condition("_number", now), "UPDATE")
    );
    let has_no_journal = format!(
        "{} AND NOT EXISTS (SELECT FROM {journal} WHERE id = _id AND owner = _owner)",
        condition("_number", now)
    );
    let claims = calls(&[Fingerprint, NewOwner, DueIn, ExpiresIn, Status, Input]);
    let new_rows = format!(
        "_id, _fingerprint, _new_owner, {now} + _due_in, {now} + _expires_in, {now}, _status, NULLIF(_input, '')"
    );
    // A live key is selected in `_found` and left out of the insert, because `ON CONFLICT DO UPDATE` locks the row even
    // when it changes nothing.
    let insert = |is_wanted: &str, new_rows: String| {
        format!(
            "{claims}, _found AS (SELECT {found} FROM {table} WHERE id = {is_wanted} AND expires_at > {now}), \
             _won AS (INSERT INTO {table} AS _old (id, fingerprint, owner, lease_until, expires_at, started_at, status, input) \
             {new_rows} ON CONFLICT (id) DO UPDATE SET fingerprint = excluded.fingerprint, owner = excluded.owner, \
             lease_until = excluded.lease_until, expires_at = excluded.expires_at, started_at = excluded.started_at, \
             status = excluded.status, input = excluded.input, record = NULL WHERE _old.expires_at <= {now} \
             RETURNING fingerprint, owner, 0::bigint, record, id, 0::bigint, 0::bigint, status) \
             SELECT * FROM _won UNION ALL SELECT * FROM _found"
        )
    };
    // `replace` must be sent as one message, so it uses a subquery instead of `WITH`. The Diesel driver takes a
    // statement that starts with `WITH` for one that gives rows, and sends it alone.
    let from = |params: &[Param]| {
        let (name, rows) = call_table(params, size);
        format!("FROM {rows} {name}")
    };
    let has_new_owner = format!("(SELECT owner FROM {table} WHERE id = _id) = _new_owner");
    let replace = format!(
        "UPDATE {table} SET owner = _new_owner, status = _status, {times}, started_at = COALESCE(started_at, {now}) \
         {}{} WHERE id = _id",
        from(&[Owner, NewOwner, Status, DueIn, ExpiresIn, Number]),
        lock(&condition("_number", now), "UPDATE"),
    );
    BatchStatements {
        // The first statement locks the keys' rows, which stops appends. So the second sees every journal entry of the
        // old owners, and moves them all to the new ones.
        replace: statement(format!(
            "{replace}; \
             UPDATE {journal} SET owner = _new_owner {} WHERE id = _id AND owner = _owner AND _owner <> _new_owner AND {has_new_owner}",
            from(&[Owner, NewOwner]),
        )),
        replace_without_journal: statement(format!("{replace} RETURNING _place")),
        read: statement(format!(
            "{}, _keys AS (SELECT *, COALESCE(octet_length(record), octet_length(input), 0) <= {MAX_BATCHED_REPLY} \
             AND (SELECT 1 FROM {journal} _entry WHERE (_entry.id, _entry.owner) = (_row.id, _row.owner) LIMIT 1) IS NULL _is_small \
             FROM {table} _row WHERE id = ANY (ARRAY (SELECT _id FROM _call)) AND expires_at > {now}) \
             SELECT {found}, input FROM _keys WHERE _is_small \
             UNION ALL SELECT NULL, NULL, NULL, NULL, id, NULL, NULL, NULL, NULL FROM _keys WHERE NOT _is_small \
             UNION ALL SELECT NULL, NULL, pg_relation_size('{table}'), NULL, NULL, NULL, NULL, NULL, NULL",
            calls(&[])
        )),
        select_replaced: statement(format!(
            "SELECT _place {} WHERE (SELECT owner = _new_owner AND status = _status AND record IS NULL FROM {table} \
             WHERE id = _id AND expires_at > {now})",
            from(&[NewOwner, Status])
        )),
        insert: statement(match size {
            SliceSize::One => insert(
                &Id.to_string(),
                format!("SELECT {new_rows} FROM _call WHERE NOT EXISTS (SELECT FROM _found) AND {short_wait}"),
            ),
            // Inserts go in order of id, so that two instances cannot deadlock.
            SliceSize::Many => format!(
                "{} WHERE record IS NULL OR octet_length(record) <= {MAX_BATCHED_REPLY} \
                 UNION ALL SELECT NULL, NULL, pg_relation_size('{table}'), NULL, NULL, NULL, NULL, NULL",
                insert(
                    "ANY (ARRAY (SELECT _id FROM _call))",
                    format!(
                        "SELECT DISTINCT ON (_id) {new_rows} FROM _call \
                         WHERE _id NOT IN (SELECT id FROM _found) AND {short_wait} ORDER BY _id"
                    ),
                )
            ),
        }),
        renew: statement(format!(
            "{} UPDATE {table} SET {times} FROM {} WHERE id = _id RETURNING _place",
            calls(&[Owner, DueIn, ExpiresIn]),
            locked(IS_UNFINISHED, "NO KEY UPDATE")
        )),
        append: statement(format!(
            "{}, _added AS (INSERT INTO {journal} (id, owner, entry_number, entry) SELECT _id, _owner, _number, _record \
             FROM {} WHERE {short_wait} ON CONFLICT DO NOTHING RETURNING *) \
             SELECT _place, 0::bigint FROM _call JOIN _added ON (id, owner, entry_number, entry) = (_id, _owner, _number, _record) \
             UNION ALL SELECT NULL, pg_relation_size('{journal}')",
            calls(&[Owner, Number, Record]),
            locked(IS_UNFINISHED, "KEY SHARE")
        )),
        complete: statement(format!("{completions} {complete}")),
        complete_with_journal: statement(format!(
            "{completions}, _done AS ({complete}), \
             _gone AS (DELETE FROM {journal} WHERE id = ANY (ARRAY (SELECT id FROM _done))) SELECT * FROM _done"
        )),
        delete: statement(format!(
            "{} DELETE FROM {table} USING {} WHERE id = _id RETURNING _place",
            calls(&[Owner, Number]),
            locked(&has_no_journal, "UPDATE")
        )),
    }
}

/// A `WITH` clause that turns the slice into a table `_call`, with a row for each write. Its columns are `_id`, one for
/// each of `params`, and `_place`, the write's position from 1.
fn calls(params: &[Param], size: SliceSize) -> String {
    let (name, rows) = call_table(params, size);
    format!("WITH {name} AS {}{rows}", if size == SliceSize::One { "NOT MATERIALIZED " } else { "" })
}

/// The two halves of `_call`: its name with its columns, and the query that gives its rows.
fn call_table(params: &[Param], size: SliceSize) -> (String, String) {
    let params = || std::iter::once(&Id).chain(params);
    let list = |text: &dyn Fn(&Param) -> String| params().map(text).collect::<Vec<_>>().join(", ");
    let rows = match size {
        SliceSize::One => format!("(SELECT {}, 1::bigint)", list(&|param| format!("{param}::{}", column(*param).1))),
        // Subqueries hide the arrays' lengths from the planner, so that it keeps one generic plan instead of planning
        // each batch anew.
        SliceSize::Many => {
            format!("(SELECT * FROM unnest({}) WITH ORDINALITY)", list(&|param| format!("(SELECT {param})")))
        }
    };
    (format!("_call ({}, _place)", list(&|param| column(*param).0.to_owned())), rows)
}

/// A parameter's name in `_call`, and its type.
fn column(param: Param) -> (&'static str, &'static str) {
    match param {
        Id => ("_id", "bytea"),
        Owner => ("_owner", "bytea"),
        NewOwner => ("_new_owner", "bytea"),
        Fingerprint => ("_fingerprint", "bytea"),
        Status => ("_status", "bytea"),
        DueIn => ("_due_in", "bigint"),
        ExpiresIn => ("_expires_in", "bigint"),
        Record => ("_record", "bytea"),
        Input => ("_input", "bytea"),
        Number => ("_number", "bigint"),
        MaxOverdue => ("_max_overdue", "bigint"),
    }
}
