use once::{BoxError, idempotent, step};

async fn insert() -> Result<u64, sqlx::Error> {
    Ok(1)
}

#[idempotent(key = id)]
async fn checkout(id: u8) -> Result<u64, BoxError> {
    let order = step("order", async |_| insert().await);
    Ok(id.into())
}

fn main() {}
