//! The types that users name. Each wraps a [`TableStore`](super::TableStore), and forwards to it.

macro_rules! table_methods {
    () => {
        /// Uses another table. The journal's has the same name, followed by `_journal`.
        ///
        /// # Errors
        /// Unless the name is 1 to 48 lower-case letters, digits and underscores, and starts with a letter.
        pub fn table(self, name: &str) -> Result<Self, $crate::error::ConfigError> {
            Ok(Self { inner: self.inner.table(name)? })
        }

        /// The statements that create the tables, their indexes and PostgreSQL's functions in a new database, for your own migrations.
        pub fn schema(&self) -> String {
            self.inner.schema()
        }

        /// Creates the tables, or brings those of an earlier release up to date, while other instances use them.
        ///
        /// Many instances can call this at once, and one that was interrupted can be called again. With nothing to do,
        /// it needs no right to change tables. A change that must wait for other transactions logs a warning, and waits
        /// for as long as they stay open.
        ///
        /// # Errors
        /// If the database refuses, or has a table of this name with other columns.
        pub async fn migrate(&self) -> Result<(), $crate::store::StoreError> {
            self.inner.migrate().await
        }
    };
}

#[cfg(any(feature = "postgres", feature = "tokio-postgres"))]
macro_rules! prepared_statements {
    () => {
        /// Whether the store prepares its statements, as it does by default.
        ///
        /// Turn it off behind a transaction-mode pooler that does not track them, such as PgBouncer
        /// before 1.21 or without `max_prepared_statements`.
        #[must_use]
        pub fn prepared_statements(self, prepared: bool) -> Self {
            Self { inner: self.inner.prepared_statements(prepared) }
        }
    };
}

#[cfg(any(feature = "diesel-async", feature = "sea-orm", feature = "tokio-postgres"))]
macro_rules! store {
    ($store:ident) => {
        impl $crate::store::Store for $store {
            $crate::store::forward_store!(|store| store.inner);
        }

        impl std::fmt::Debug for $store {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($store)).field("table", &self.inner.statements.table).finish()
            }
        }
    };
}

#[cfg(feature = "diesel-async")]
mod diesel;
#[cfg(feature = "sea-orm")]
mod sea_orm;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
mod sqlx;
#[cfg(feature = "tokio-postgres")]
mod tokio_postgres;

#[cfg(feature = "diesel-async")]
pub use self::diesel::*;
#[cfg(feature = "sea-orm")]
pub use self::sea_orm::*;
#[cfg(any(feature = "postgres", feature = "sqlite", feature = "mysql"))]
pub use self::sqlx::*;
#[cfg(feature = "tokio-postgres")]
pub use self::tokio_postgres::*;
