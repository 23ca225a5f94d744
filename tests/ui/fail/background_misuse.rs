#![allow(unused_variables)]

use once::{Error, idempotent};

struct Mailer {
    tenant: u64,
}

#[idempotent(key = id, background)]
async fn without_a_name(id: u64) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "a", key = id, background, detach)]
async fn detached(id: u64) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "b", key = id, background, wait = "1s")]
async fn waits(id: u64) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "c", key = mailer.tenant, background, skip(mailer))]
async fn keyed_by_what_is_provided(mailer: &Mailer) -> Result<(), Error> {
    Ok(())
}

#[idempotent(name = "d", key = id, background, transaction = tx)]
async fn with_a_transaction(tx: &mut sqlx::PgConnection, id: u64) -> Result<(), Error> {
    Ok(())
}

#[async_trait::async_trait]
trait Sender {
    async fn send(&self, id: u64) -> Result<(), Error>;
}

#[async_trait::async_trait]
impl Sender for Mailer {
    #[idempotent(name = "Mailer::send", key = id, background, skip(self))]
    async fn send(&self, id: u64) -> Result<(), Error> {
        Ok(())
    }
}

fn main() {}
