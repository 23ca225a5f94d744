#![allow(unused_variables)]

use once::{Error, idempotent};

#[idempotent(key = id, recover)]
async fn without_a_name(id: u64) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "a", key = id, recover, transaction = tx)]
async fn with_a_transaction(tx: &mut sqlx::PgConnection, id: u64) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "b", key = id, recover, on_interrupt = "hold")]
async fn held(id: u64) -> Result<(), Error> {
    Ok(())
}

#[idempotent(key = id, concurrency = 2)]
async fn limited_without_recover(id: u64) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "d", key = id, recover)]
async fn generic<T: serde::Serialize>(id: u64, item: T) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "e", key = id, recover)]
async fn borrowed_mutably(id: u64, items: &mut Vec<u8>) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "f", key = id, recover, skip(client))]
async fn half_skipped((id, client): (u64, String)) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "g", key = id, recover, max_attempts = 0)]
async fn without_an_attempt(id: u64) -> Result<(), Error> {
    Ok(())
}

struct Shop {
    tenant: u64,
}

impl Shop {
    #[idempotent(name = "h", key = id, recover, skip(self))]
    async fn of_an_unknown_type(&self, id: u64) -> Result<(), Error> {
        Ok(())
    }

    #[idempotent(name = "Shop::i", key = id, scope = self.tenant, recover, skip(self))]
    async fn scoped_by_what_is_provided(&self, id: u64) -> Result<(), Error> {
        Ok(())
    }
}

fn main() {}
