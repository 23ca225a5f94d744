use once::idempotent;

#[idempotent(key = id, transaction = _tx)]
async fn book(_tx: &mut sqlx::PgConnection, id: u8) -> Result<(), once::Error> {
    Ok(())
}

async fn _caller(tx: &mut sqlx::PgConnection) {
    let _ = book(tx, 1).await;
}

fn main() {}
