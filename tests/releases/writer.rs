//! Leaves a key in each state, as an earlier release does, and prints each effect. Given `again`, it retries them.
//! Given `recover`, it does the same for work with `recover`.

use std::future::pending;
use std::time::Duration;

use once::store::{MySqlStore, PostgresStore, RedisStore, SqliteStore};
use once::{BoxError, Error, OnInterrupt, Once, OnceBuilder};

fn effect(name: &str) -> Result<String, Error> {
    println!("effect {name}");
    Ok(format!("old {name}"))
}

/// A charge and a mail.
#[cfg(feature = "version-2")]
async fn steps(key: &str) -> Result<(), Error> {
    once::step("charge", async |_| effect(&format!("{key} charge"))).await?;
    once::step_at_most_once("mail", async |_| effect(&format!("{key} mail"))).await.map(drop)
}

#[cfg(not(feature = "version-2"))]
async fn steps(_: &str) -> Result<(), Error> {
    Ok(())
}

/// Starts work that has its effects and then hangs.
async fn begin(operation: once::Operation, key: &'static str) -> tokio::task::JoinHandle<Result<(), Error>> {
    let (begun, has_begun) = tokio::sync::oneshot::channel();
    let work = async move || (steps(key).await?, effect(key)?, begun.send(()), pending().await).3;
    let task = tokio::spawn(async move { operation.execute(key, &(), work).await });
    let _ = has_begun.await;
    task
}

/// Leaves one key to be recovered and one parked, or tries to finish those of a later release.
#[cfg(feature = "version-3")]
async fn with_recovery(once: Once, is_again: bool) -> Result<(), BoxError> {
    let work = async |(key, cents): (String, u32)| {
        once::step("charge", async |_| effect(&format!("{key} {cents}")))
            .await
            .and(Err::<String, _>(Error::InvalidScope))
    };
    let job = once.operation("job").recover(work)?;
    let last = once.operation("last").max_attempts(1).recover(work)?;
    let recovery = once.recovery().manual()?;
    if is_again {
        recovery.run_due().await?;
        let _ = job.execute("new", ("new".into(), 3)).await;
    } else {
        let _ = job.execute("old", ("old".into(), 1)).await;
        let _ = last.execute("parked", ("parked".into(), 2)).await;
    }
    once.drain().await;
    Ok(())
}

async fn leave_keys(builder: impl Fn() -> OnceBuilder) -> Result<(), BoxError> {
    let builder = || builder().store_timeout(Duration::from_secs(20));
    let once = builder().build()?;
    let has_argument = |word| std::env::args().any(|argument| argument == word);
    #[cfg(feature = "version-3")]
    if has_argument("recover") {
        return with_recovery(once, has_argument("again")).await;
    }
    let (operation, hold) = (once.operation("work"), once.operation("work").on_interrupt(OnInterrupt::Hold));
    if has_argument("again") {
        for key in ["completed", "held", "interrupted", "suspended", "new completed", "new running"] {
            let _ = hold.execute(key, &(), async || effect(key)).await;
        }
        return Ok(());
    }
    operation.execute("completed", &(), async || effect("completed")).await?;
    let held = begin(hold, "held").await;
    held.abort();
    let _ = held.await;
    #[cfg(feature = "version-2")]
    {
        let sealed = builder().encryption(once::Keyring::new([7; 32])).build()?.operation("work");
        sealed.execute("sealed completed", &(), async || effect("sealed completed")).await?;
        for (operation, key) in [(&operation, "suspended"), (&sealed, "sealed suspended"), (&operation, "resolved")] {
            let _ = operation.execute(key, &(), async || steps(key).await.and(Err::<(), _>(Error::InvalidScope))).await;
        }
        let id = once::RecordId::new(once::Namespace::Function("work"), None, "resolved");
        once.resolve(id, once::Resolution::value("the operator's")).await?;
    }
    once.drain().await;
    begin(operation.lease(Duration::from_secs(1)), "interrupted").await;
    std::process::exit(0)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let url = std::env::args().nth(1).unwrap_or_default();
    macro_rules! on {
        ($store:expr) => {{
            let store = $store;
            leave_keys(|| Once::builder().store(store.clone())).await
        }};
    }
    macro_rules! on_sql {
        ($store:ty) => {{
            let store = <$store>::new(sqlx::Pool::connect(&url).await?);
            store.migrate().await?;
            on!(store)
        }};
    }
    match url.split(':').next().unwrap_or_default() {
        "postgres" => on_sql!(PostgresStore),
        "mysql" => on_sql!(MySqlStore),
        "sqlite" => on_sql!(SqliteStore),
        "redis" => on!(RedisStore::connect(&url).await?),
        _ => {
            let cluster = redis::cluster::ClusterClient::new([url.trim_start_matches("cluster+")])?;
            on!(RedisStore::new(cluster.get_async_connection().await?))
        }
    }
}
