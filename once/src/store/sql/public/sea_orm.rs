//! The store on SeaORM's pool.

use sea_orm::DatabaseConnection;

use crate::store::sql::TableStore;
use crate::store::sql::driver::sea_orm::SeaOrm;

/// Keeps records in PostgreSQL, through your SeaORM pool. Work in a transaction gets a `&DatabaseTransaction`.
///
/// Call [`migrate`](Self::migrate) at start-up. Expired rows are [swept](crate::OnceBuilder::auto_sweep) while
/// it is in use. Leases use at most 14 connections beside the pool, so that they do not
/// wait behind handlers. `docs/reference/stores.md` has the limits.
///
/// ```no_run
/// use once::{BoxError, Once, idempotent, store::SeaOrmStore};
/// use sea_orm::{ConnectionTrait, Database, DatabaseTransaction, raw_sql};
///
/// #[idempotent(key = cart, name = "order", transaction = tx)]
/// async fn order(tx: &DatabaseTransaction, cart: i64) -> Result<(), BoxError> {
///     tx.execute_raw(raw_sql!(Postgres, "INSERT INTO orders (cart) VALUES ({cart})")).await?;
///     Ok(())
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), BoxError> {
/// let store = SeaOrmStore::new(Database::connect("postgres://localhost/shop").await?);
/// store.migrate().await?;
/// Once::builder().store(store).build()?.install()?;
/// order(7).await?;
/// # Ok(()) }
/// ```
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
