//! One job saves a job for each customer, and its process is killed halfway. Meanwhile another name's jobs are timed.

use std::time::{Instant, SystemTime};

use futures_util::{StreamExt, TryStreamExt, stream};
use once::{BoxError, idempotent, step_in_transaction};
use sqlx::{AssertSqlSafe, PgConnection, PgPool};

use crate::executor::{instance_on, run, start};
use crate::footprint::{MIB, status_bytes_of};
use crate::{subprocess, table};

#[idempotent(name = "bill all", key = customers, background, lease = "2s")]
async fn bill_all(customers: i64) -> Result<(), once::Error> {
    stream::iter(0..customers)
        .map(Ok)
        .try_for_each_concurrent(64, async |customer| bill(customer).await.map(drop))
        .await
}

#[idempotent(name = "bill", key = customer, background, lease = "2s")]
async fn bill(customer: i64) -> Result<(), BoxError> {
    step_in_transaction("bill", async |tx: &mut PgConnection| {
        sqlx::query("INSERT INTO bills VALUES ($1)").bind(customer).execute(tx).await?;
        Ok(())
    })
    .await
}

#[idempotent(name = "urgent", key = number, background, lease = "2s", skip(pool))]
async fn urgent(pool: &PgPool, number: i64, saved_at: SystemTime) -> Result<(), BoxError> {
    let waited = saved_at.elapsed()?.as_millis() as i64;
    sqlx::query("INSERT INTO waits VALUES ($1, $2)").bind(number).bind(waited).execute(pool).await?;
    Ok(())
}

pub async fn killed_halfway() {
    let (server, pool) = start().await;
    let once = instance_on(&pool, "once_records").await;
    once.install().unwrap();
    once.recovery().provide(pool.clone()).concurrency(0).start().unwrap();
    run(
        &pool,
        "CREATE TABLE bills (customer BIGINT, number SERIAL); CREATE TABLE waits (number BIGINT, millis BIGINT)",
    )
    .await;
    let number =
        async |select: &str| sqlx::query_scalar::<_, i64>(AssertSqlSafe(select)).fetch_one(&pool).await.unwrap();
    let columns = ["Jobs", "Seconds", "Peak MiB before the kill", "After it", "Longest wait of another name, in ms"];
    table("A fan-out whose worker is killed halfway", &columns);
    for customers in [10_000, 100_000] {
        run(&pool, "TRUNCATE once_records, once_records_journal, bills, waits RESTART IDENTITY").await;
        let (started, mut urgent_jobs, mut peaks) = (Instant::now(), 0, Vec::new());
        bill_all(customers).await.unwrap();
        let is_halfway = format!("SELECT (last_value >= {customers} / 2)::int::bigint FROM bills_number_seq");
        let is_done =
            "SELECT (NOT EXISTS (SELECT FROM once_records WHERE record IS NULL ORDER BY lease_until))::int::bigint";
        for until in [is_halfway.as_str(), is_done] {
            let mut worker = subprocess(["work", &server.url()]).spawn().unwrap();
            while number(until).await == 0 {
                // Each is saved when the last has finished, so none is running at the kill and has to wait for its lease.
                urgent(urgent_jobs, SystemTime::now()).await.unwrap().result().await.unwrap();
                urgent_jobs += 1;
            }
            peaks.push(status_bytes_of(worker.id(), "VmHWM:") / MIB);
            worker.kill().unwrap();
            worker.wait().unwrap();
        }
        assert_eq!(number("SELECT COUNT(*) FROM bills").await, customers, "each job has one effect");
        assert_eq!(number("SELECT COUNT(DISTINCT customer) FROM bills").await, customers, "no job is lost");
        let (seconds, wait) = (started.elapsed().as_secs_f64(), number("SELECT max(millis) FROM waits").await);
        println!("| {customers} | {seconds:.0} | {:.1} | {:.1} | {wait} |", peaks[0], peaks[1]);
    }
}

pub async fn work(url: &str) {
    let pool = PgPool::connect(url).await.unwrap();
    let once = instance_on(&pool, "once_records").await;
    once.install().unwrap();
    once.recovery().provide(pool).start().unwrap();
    std::future::pending().await
}
