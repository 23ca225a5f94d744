//! cargo run -p once-examples --bin outbox
//!
//! A shop commits an order together with the job that mails its receipt, and dies before the mail. It starts again, and
//! the mail is sent once.

use std::process::Command;

use once::store::SqliteStore;
use once::{BoxError, Once, idempotent};
use sqlx::SqlitePool;

#[idempotent(name = "receipt", key = order, background)]
async fn send_receipt(order: i64) -> Result<(), BoxError> {
    println!("mailed the receipt of order {order}");
    Ok(())
}

async fn place_order(pool: &SqlitePool) -> Result<i64, BoxError> {
    let mut tx = pool.begin().await?;
    let order = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id").fetch_one(&mut *tx).await?;
    send_receipt(order).in_transaction(&mut tx).await?;
    tx.commit().await?;
    Ok(order)
}

async fn shop(url: &str, dies: bool) -> Result<(), BoxError> {
    let pool = SqlitePool::connect(url).await?;
    sqlx::query("CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY)").execute(&pool).await?;
    let store = SqliteStore::new(pool.clone());
    store.migrate().await?;
    let once = Once::builder().store(store).build()?;
    once.install()?;
    if dies {
        // With no slot for jobs, the death is sure to come before the mail.
        once.recovery().concurrency(0).start()?;
        println!("committed order {}, and now the shop dies", place_order(&pool).await?);
        std::process::exit(1);
    }
    println!("the shop starts again");
    once.recovery().start()?;
    // A real shop would serve requests. This one waits until no job is left.
    while futures_util::StreamExt::count(once.unfinished()).await > 0 {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    once.shutdown().await;
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    if let [url, fate] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        return shop(url, fate == "dies").await;
    }
    let directory = tempfile::tempdir()?;
    let url = format!("sqlite://{}?mode=rwc", directory.path().join("shop.db").display());
    for fate in ["dies", "lives", "lives"] {
        Command::new(std::env::current_exe()?).args([&url, fate]).status()?;
    }
    Ok(())
}
