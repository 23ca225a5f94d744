use once::idempotent;

#[idempotent(transaction = _tx)]
async fn transfer(_tx: &mut sqlx::PgPool) {}

fn main() {}
