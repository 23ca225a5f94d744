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
/// wait behind handlers. `docs/reference/stores.md` has the limits.
///
/// ```no_run
/// use deadpool_postgres::{Manager, Pool, Transaction};
/// use once::{BoxError, Once, idempotent, store::TokioPostgresStore};
///
/// #[idempotent(key = cart, name = "order", transaction = tx)]
/// async fn order(tx: &mut Transaction<'_>, cart: i64) -> Result<i64, BoxError> {
///     Ok(tx.query_one("INSERT INTO orders (cart) VALUES ($1) RETURNING id", &[&cart]).await?.get(0))
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), BoxError> {
/// let manager = Manager::new("postgres://localhost/shop".parse()?, tokio_postgres::NoTls);
/// let store = TokioPostgresStore::new(Pool::builder(manager).build()?);
/// store.migrate().await?;
/// Once::builder().store(store).build()?.install()?;
/// # Ok(()) }
/// ```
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
