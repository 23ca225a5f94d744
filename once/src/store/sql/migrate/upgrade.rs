//! The changes that bring the tables of any earlier release up to date.

use crate::store::sql::dialect::{ADDED_COLUMNS, Ddl, Dialect, journal_table};
use crate::store::sql::driver::{Driver, ResultRow};
use crate::store::sql::error::SqlResult;
use crate::store::sql::session::Session;

/// One change. It is safe to interrupt, and to make again.
pub(super) struct Upgrade {
    /// The name of the table, column, index or first function.
    pub(super) adds: String,
    /// Gives a row if the change is not needed.
    pub(super) is_done: String,
    pub(super) is_index: bool,
    /// Whether leases work without it, so that a user who may not make it can still migrate.
    pub(super) is_optional: bool,
    parts: Vec<Ddl>,
}

impl Upgrade {
    pub(super) fn all<D: Dialect>(table: &str) -> Vec<Self> {
        let new = |adds, is_done, parts| Self { adds, is_done, is_index: false, is_optional: false, parts };
        let mut all = vec![
            new(table.to_owned(), D::select_column(table, "lease_until"), vec![Ddl::Text(D::schema(table))]),
            new(journal_table(table), D::select_journal(table), D::add_journal(table)),
        ];
        for (column, kind) in ADDED_COLUMNS.into_iter().zip(D::ADDED_TYPES) {
            let add = format!("ALTER TABLE {} ADD COLUMN {column} {kind}", D::quoted(table));
            all.push(new(format!("{table}.{column}"), D::select_column(table, column), vec![Ddl::Text(add)]));
        }
        let function = |name, is_done, create: &str| Self {
            is_optional: true,
            ..new(format!("{table}_{name}"), is_done, D::add_functions(table, create))
        };
        all.extend(D::functions(table).map(|it| function("lock_v1", it.select_schema, &it.create)));
        all.extend(D::job_function(table).map(|it| function("save_job_v1", it.select_settings, &it.create)));
        let index = new(format!("{table}_due"), D::select_due_index(table), D::add_due_index(table));
        all.push(Self { is_index: true, ..index });
        all
    }

    pub(super) async fn apply<D: Driver>(&self, session: &mut Session<D>) -> SqlResult<()> {
        for part in &self.parts {
            match part {
                Ddl::Text(text) => _ = session.fetch_text(text).await?,
                Ddl::Selected(select) => {
                    for row in session.fetch_text(select).await? {
                        let text = row.bytes(0)?.unwrap_or_default();
                        session.fetch_text(String::from_utf8_lossy(&text)).await?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The error for statements that succeeded and added nothing. The name may belong to something that is not the
    /// store's, which a migration must not drop.
    pub(super) fn problem(&self) -> String {
        if self.is_index {
            format!("another table has an index named `{}`; drop or rename that index", self.adds)
        } else {
            format!("`{}` is not this store's table, or is not granted to this user", self.adds)
        }
    }
}
