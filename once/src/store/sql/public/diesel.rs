//! The store on diesel-async's pool.

use crate::store::sql::TableStore;
use crate::store::sql::driver::clients::Clients;
use crate::store::sql::driver::diesel::DieselPool;

/// Keeps records in PostgreSQL, through your diesel-async pool. Work in a transaction gets a
/// `&mut AsyncPgConnection`.
///
/// Call [`migrate`](Self::migrate) at start-up. Expired rows are [swept](crate::OnceBuilder::auto_sweep) while
/// it is in use. Leases use at most 14 connections beside the pool, so that they do not
/// wait behind handlers. `docs/reference/stores.md` has the limits.
///
/// ```no_run
/// use diesel::ExpressionMethods;
/// use diesel_async::pooled_connection::{AsyncDieselConnectionManager, deadpool::Pool};
/// use diesel_async::{AsyncPgConnection, RunQueryDsl};
/// use once::{BoxError, Once, idempotent, step_in_transaction, store::DieselStore};
///
/// diesel::table! { orders { id -> BigInt, cart -> BigInt } }
///
/// #[idempotent(key = cart, name = "checkout")]
/// async fn checkout(cart: i64) -> Result<i64, BoxError> {
///     step_in_transaction("order", async |tx: &mut AsyncPgConnection| {
///         let insert = diesel::insert_into(orders::table).values(orders::cart.eq(cart));
///         Ok(insert.returning(orders::id).get_result(tx).await?)
///     })
///     .await
/// }
///
/// # #[tokio::main] async fn main() -> Result<(), BoxError> {
/// let manager = AsyncDieselConnectionManager::<AsyncPgConnection>::new("postgres://localhost/shop");
/// let store = DieselStore::new(Pool::builder(manager).build()?);
/// store.migrate().await?;
/// Once::builder().store(store).build()?.install()?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct DieselStore {
    inner: TableStore<Clients<DieselPool>>,
}

impl DieselStore {
    /// A store in the table `once_records`. `pool` is a deadpool or bb8 pool of `AsyncPgConnection`s.
    pub fn new(pool: impl Into<DieselPool>) -> Self {
        Self { inner: TableStore::new(Clients::new(pool.into())) }
    }

    table_methods!();
}

store!(DieselStore);
