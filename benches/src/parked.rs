//! How soon recovery finds a due key among a million parked ones.

use std::time::{Duration, Instant};

use futures_util::StreamExt;
use once::store::{Change, MySqlStore, PostgresStore, RedisStore, Row, SqliteStore, Store, Stored, Write, Written};
use once::{Error, Namespace, Once, RecordId, step};
use once_rig::{Kind, Server};
use sqlx::{AssertSqlSafe, Pool};
use tokio::sync::mpsc;

use crate::table;

const PARKED: u32 = 1_000_000;
const LATER_KEYS: usize = 10;

/// When a parked key is due.
#[derive(Clone, Copy)]
enum Due {
    AtExpiry,
    /// As 9c94ed4 left them. Recovery has to list these once, and rewrites them as it goes.
    Already,
}

pub async fn behind_parked_keys() {
    let columns = ["Store", "First key", "Slowest of the next ten", "Parked by format 3: first", "Next ten"];
    table("Seconds until a due key is recovered, behind a million parked keys", &columns);
    for kind in [Kind::Postgres, Kind::MySql, Kind::Sqlite, Kind::Redis, Kind::Cluster] {
        let mut cells = Vec::new();
        for due in [Due::AtExpiry, Due::Already] {
            cells.extend(on(kind, due).await.map(|time| format!("{:.2}", time.as_secs_f64())));
        }
        println!("| {kind:?} | {} |", cells.join(" | "));
    }
}

async fn on(kind: Kind, due: Due) -> [Duration; 2] {
    let server = Server::start(kind).await;
    let url = server.url();
    macro_rules! on_sql {
        ($store:ty, $id:literal) => {{
            let pool = Pool::connect(&url).await.unwrap();
            let store = <$store>::new(pool.clone());
            store.migrate().await.unwrap();
            park_one(&store).await;
            sqlx::raw_sql(AssertSqlSafe(copy_rows($id, due))).execute(&pool).await.unwrap();
            measure(store).await
        }};
    }
    match kind {
        Kind::Postgres => on_sql!(PostgresStore, "lpad(n::text, 32, '0')::bytea"),
        Kind::MySql => on_sql!(MySqlStore, "LPAD(n, 32, '0')"),
        Kind::Sqlite => on_sql!(SqliteStore, "CAST(printf('%032d', n) AS BLOB)"),
        Kind::Redis => on_redis(&server, RedisStore::connect(&url).await.unwrap(), due).await,
        _ => {
            let cluster = redis::cluster::ClusterClient::new([url.trim_start_matches("cluster+")]).unwrap();
            on_redis(&server, RedisStore::new(cluster.get_async_connection().await.unwrap()), due).await
        }
    }
}

fn instance(store: &(impl Store + Clone)) -> Once {
    Once::builder().store(store.clone()).store_timeout(Duration::from_secs(30)).build().unwrap()
}

fn id(key: &str) -> RecordId {
    RecordId::new(Namespace::Function("job"), None, key)
}

async fn fails(_: ()) -> Result<(), Error> {
    step("charge", async |_| Err(Error::InvalidScope)).await
}

/// Parks one key by its only attempt. The others are copies of it.
async fn park_one(store: &(impl Store + Clone)) -> Stored {
    let once = instance(store);
    let job = once.operation("job").max_attempts(1).recover(fails).unwrap();
    once.recovery().concurrency(0).only(["job"]).start().unwrap();
    job.execute("parked", ()).await.unwrap_err();
    once.shutdown().await;
    assert_eq!(once.backlog().await.unwrap().parked, 1);
    store.read(&id("parked")).await.unwrap().unwrap()
}

/// `id` is an expression of `n`.
fn copy_rows(id: &str, due: Due) -> String {
    let due_at = match due {
        Due::AtExpiry => "lease_until - n",
        Due::Already => "started_at - 60000 - n",
    };
    let thousand: Vec<_> = (0..1000).map(|number| format!("({number})")).collect();
    format!(
        "CREATE TABLE thousand (d INTEGER); INSERT INTO thousand VALUES {}; \
         INSERT INTO once_records (id, fingerprint, owner, lease_until, expires_at, started_at, status, input) \
         SELECT {id}, fingerprint, owner, {due_at}, expires_at - n, started_at, status, input \
         FROM once_records, (SELECT a.d * 1000 + b.d AS n FROM thousand a, thousand b) numbers WHERE n < {PARKED}",
        thousand.join(", ")
    )
}

async fn on_redis(server: &Server, store: impl Store + Clone, due: Due) -> [Duration; 2] {
    server.tell_redis("CONFIG SET appendonly no").await;
    instance(&store).backlog().await.unwrap();
    let Stored { found, input, .. } = park_one(&store).await;
    let row = match due {
        Due::AtExpiry => found.row,
        Due::Already => Row { due_in: Duration::ZERO, ..found.row },
    };
    let copy = async |number: u32| {
        let insert = Write::new(id(&number.to_string()), Change::Insert { row: row.clone(), input: input.clone() });
        assert!(matches!(store.write(&[insert]).await.unwrap()[..], [Written::Applied]));
    };
    futures_util::stream::iter(0..PARKED).for_each_concurrent(256, copy).await;
    // Each search goes back 10 s, and real keys were not all parked within those.
    tokio::time::sleep(Duration::from_secs(15)).await;
    measure(store).await
}

/// The time from the start of recovery to its first key, and the longest that a later key is due for.
async fn measure(store: impl Store + Clone) -> [Duration; 2] {
    let caller = instance(&store);
    let job = caller.operation("job").recover(fails).unwrap();
    caller.recovery().concurrency(0).only(["job"]).start().unwrap();
    let make_due = async |key: &str| {
        job.execute(key, ()).await.unwrap_err();
        caller.drain().await;
        caller.retry(id(key)).await.unwrap();
        Instant::now()
    };

    let worker = instance(&store);
    let (ran, mut runs) = mpsc::unbounded_channel();
    let _job = worker
        .operation("job")
        .recover(move |(): ()| std::future::ready(ran.send(()).map_err(|_| Error::InvalidScope)));
    let started = make_due("first").await;
    worker.recovery().only(["job"]).start().unwrap();
    runs.recv().await;
    let first = started.elapsed();

    let mut slowest = Duration::ZERO;
    for key in 0..LATER_KEYS {
        let due_at = make_due(&format!("later {key}")).await;
        runs.recv().await;
        slowest = slowest.max(due_at.elapsed());
    }
    worker.shutdown().await;
    caller.shutdown().await;
    assert!(runs.is_empty(), "a parked key has run");
    [first, slowest]
}
