use once::idempotent;
use sqlx::PgConnection;

#[idempotent(transaction = tx)]
async fn no_such_argument(_db: &mut PgConnection) {}

#[idempotent(transaction = _tx)]
async fn not_borrowed(_tx: PgConnection) {}

#[idempotent(transaction = "tx")]
async fn quoted() {}

#[idempotent(transaction = _tx, on_interrupt = "hold")]
async fn held(_tx: &mut PgConnection) {}

#[idempotent(isolation = "serializable")]
async fn no_transaction() {}

#[idempotent(transaction = _tx, isolation = "snapshot")]
async fn unknown_level(_tx: &mut PgConnection) {}

fn main() {}
