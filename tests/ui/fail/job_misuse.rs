use once::{Error, idempotent};

#[idempotent(name = "receipt", key = order, background)]
async fn send_receipt(order: u64) -> Result<(), Error> {
    Ok(())
}

async fn in_a_pool(pool: &sqlx::PgPool) {
    let _ = send_receipt(1).in_transaction(pool);
}

fn main() {}
