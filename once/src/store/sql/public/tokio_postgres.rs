//! The store on deadpool-postgres's pool.

use deadpool_postgres::Pool;

use crate::store::sql::TableStore;
use crate::store::sql::driver::clients::Clients;
pub use crate::store::sql::driver::tokio_postgres::TokioPostgresTransaction;

/// Keeps records in PostgreSQL, through your deadpool-postgres pool. Work in a transaction gets a
/// `&mut Transaction<'_>`, of tokio-postgres or of deadpool-postgres.
///
/// Call [`migrate`](Self::migrate) at start-up. Expired rows are [swept](crate::OnceBuilder::auto_sweep) while
/// it is in use. Leases use at most 14 connections beside the pool, so that they do not
/// wait behind handlers. `docs/stores.md` has an example and the limits.
#[derive(Clone)]
pub struct TokioPostgresStore {
    inner: TableStore<Clients<Pool>>,
}

impl TokioPostgresStore {
    /// A store in the table `once_records`.
    pub fn new(pool: Pool) -> Self {
        Self { inner: TableStore::new(Clients::new(pool)) }
    }

    table_methods!();

    prepared_statements!();
}

store!(TokioPostgresStore);
