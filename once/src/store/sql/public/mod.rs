//! The types that users name. Each wraps a [`TableStore`](super::TableStore), and forwards to it.

macro_rules! table_methods {
    () => {
        /// Uses another table. The journal's has the same name, followed by `_journal`.
        ///
        /// # Errors
        /// Unless the name is 1 to 48 lower-case letters, digits and underscores, and starts with a letter.
        pub fn table(self, name: &str) -> Result<Self, $crate::ConfigError> {
            Ok(Self { inner: self.inner.table(name)? })
        }

        /// The statements that create the records' table, its index and the journal's table, for your own
        /// migrations. Each does nothing if what it creates exists.
        pub fn schema(&self) -> String {
            self.inner.schema()
        }

        /// Creates the tables that are missing. Many instances can call this at once, and none needs
        /// the right to create tables once the records' table exists.
        ///
        /// Only steps need the journal's table. So if that alone cannot be created, this logs a warning.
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

macro_rules! store_methods {
    () => {
        store_methods! {
            claim(claim: &$crate::store::Claim) -> $crate::store::ClaimOutcome;
            renew(claim: &$crate::store::Claim) -> bool;
            complete(claim: &$crate::store::Claim, record: &[u8]) -> bool;
            release(claim: &$crate::store::Claim) -> ();
            lookup(id: &$crate::RecordId) -> Option<$crate::store::Entry>;
            remove(id: &$crate::RecordId) -> bool;
            sweep() -> u64;
            append(claim: &$crate::store::Claim, number: u32, entry: &[u8]) -> bool;
            journal(id: &$crate::RecordId) -> Vec<(u32, $crate::store::Bytes)>;
            suspend(claim: &$crate::store::Claim) -> ();
            unfinished(cursor: &[u8]) -> $crate::store::Page;
            check() -> Vec<$crate::store::Finding>;
            batch(batch: &mut $crate::store::Batch) -> ();
        }

        fn capabilities(&self) -> $crate::store::Capabilities {
            self.inner.capabilities()
        }
    };
    ($($method:ident($($argument:ident: $type:ty),*) -> $output:ty;)+) => {$(
        fn $method(
            &self,
            $($argument: $type),*
        ) -> impl Future<Output = Result<$output, $crate::store::StoreError>> + Send {
            self.inner.$method($($argument),*)
        }
    )+};
}

#[cfg(any(feature = "diesel-async", feature = "sea-orm", feature = "tokio-postgres"))]
macro_rules! store {
    ($store:ident) => {
        impl $crate::store::Store for $store {
            store_methods!();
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
