//! A server that builds against the last release as well as today's code. The tests run one of each.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::extract::Path;
use axum::{Router, routing};
use once::store::{PostgresStore, RedisStore, SqliteStore};
use once::{IdempotencyLayer, Once, idempotent};
use tokio::sync::Semaphore;

static RUNS: AtomicUsize = AtomicUsize::new(0);
static GATE: Semaphore = Semaphore::const_new(0);

/// With the body `wait`, it goes on only after a request to `/open`.
async fn work(body: String) -> String {
    RUNS.fetch_add(1, Ordering::SeqCst);
    if body == "wait" {
        GATE.acquire().await.unwrap().forget();
    }
    uuid::Uuid::new_v4().to_string()
}

#[idempotent]
async fn handler(body: String) -> String {
    work(body).await
}

#[idempotent(on_interrupt = "hold", lease = "500ms")]
async fn held(body: String) -> String {
    work(body).await
}

#[idempotent(key = key, name = "function")]
async fn function(key: String, body: String) -> Result<(String, std::net::IpAddr), once::Error> {
    Ok((work(body).await, [192, 0, 2, 7].into()))
}

macro_rules! on_sql {
    ($store:ty, $connection:ty, $url:expr) => {{
        #[idempotent(transaction = _tx)]
        async fn transaction(_tx: &mut $connection, body: String) -> String {
            work(body).await
        }
        let store = <$store>::new(sqlx::Pool::connect($url).await?);
        store.migrate().await?;
        (Once::builder().store(store), Router::new().route("/transaction/{key}", routing::post(transaction)))
    }};
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let url = std::env::args().nth(1).unwrap_or_default();
    let (builder, transactional) = match url.split(':').next() {
        Some("postgres") => on_sql!(PostgresStore, sqlx::PgConnection, &url),
        Some("sqlite") => on_sql!(SqliteStore, sqlx::SqliteConnection, &url),
        _ => (Once::builder().store(RedisStore::connect(&url).await?), Router::new()),
    };
    let once = builder.store_timeout(std::time::Duration::from_secs(20)).build()?;
    once.install()?;
    let call = async |Path(key), body| function(key, body).await.map(|result| format!("{result:?}"));
    let app = Router::new()
        .route("/layer/{key}", routing::post(work))
        .layer(IdempotencyLayer::new(once))
        .merge(transactional)
        .route("/handler/{key}", routing::post(handler))
        .route("/held", routing::post(held))
        .route("/function/{key}", routing::post(call))
        .route("/runs", routing::post(async || RUNS.load(Ordering::SeqCst).to_string()))
        .route("/open", routing::post(async || GATE.add_permits(1)));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).await?)
}
