//! The store on diesel-async's pool.

use crate::store::sql::TableStore;
use crate::store::sql::driver::clients::Clients;
use crate::store::sql::driver::diesel::DieselPool;

/// Keeps records in PostgreSQL, through your diesel-async pool. Work in a transaction gets a
/// `&mut AsyncPgConnection`.
///
/// Call [`migrate`](Self::migrate) at start-up. Expired rows are [swept](crate::OnceBuilder::auto_sweep) while
/// it is in use. Leases use at most 14 connections beside the pool, so that they do not
/// wait behind handlers. `docs/stores.md` has an example and the limits.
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
