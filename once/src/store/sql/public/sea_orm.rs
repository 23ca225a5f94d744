//! The store on SeaORM's pool.

use sea_orm::DatabaseConnection;

use crate::store::sql::TableStore;
use crate::store::sql::driver::sea_orm::SeaOrm;

/// Keeps records in PostgreSQL, through your SeaORM pool. Work in a transaction gets a `&DatabaseTransaction`.
///
/// Call [`migrate`](Self::migrate) at start-up. Expired rows are [swept](crate::OnceBuilder::auto_sweep) while
/// it is in use. Leases use at most 14 connections beside the pool, so that they do not
/// wait behind handlers. `docs/stores.md` has an example and the limits.
#[derive(Clone)]
pub struct SeaOrmStore {
    inner: TableStore<SeaOrm>,
}

impl SeaOrmStore {
    /// A store in the table `once_records`. Unless the database is PostgreSQL, building a `Once` on it fails.
    pub fn new(database: DatabaseConnection) -> Self {
        Self { inner: TableStore::new(SeaOrm::new(database)) }
    }

    table_methods!();
}

store!(SeaOrmStore);
