//! The executor on a shared store, run in turn by today's code and by the last release.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, join_all};
use servers::{Kind, Server};
use sqlx::{AssertSqlSafe, PgConnection, PgPool};

const ROUNDS: usize = 15;
const ROUND: Duration = Duration::from_millis(300);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Work {
    Empty,
    /// A transaction of one insert, under a lease.
    Insert,
    Replay,
    ThreeSteps,
    Transaction,
}

/// Makes one call with this key.
type Call = Arc<dyn Fn(Work, u64) -> BoxFuture<'static, ()> + Send + Sync>;

/// Each version has a table or a prefix of its own.
macro_rules! version {
    ($once:ident, $url:expr) => {{
        let mut application = None;
        let builder = $once::Once::builder().store_timeout(Duration::from_secs(20));
        let builder = if $url.starts_with("redis") {
            builder.store($once::store::RedisStore::connect($url).await.unwrap().prefix(stringify!($once)))
        } else {
            let pool = sqlx::pool::PoolOptions::new().max_connections(16).connect($url).await.unwrap();
            sqlx::raw_sql("CREATE TABLE IF NOT EXISTS charges (id BIGSERIAL PRIMARY KEY)")
                .execute(&pool)
                .await
                .unwrap();
            application = Some(pool.clone());
            let store = $once::store::PostgresStore::new(pool).table(stringify!($once)).unwrap();
            store.migrate().await.unwrap();
            builder.store(store)
        };
        let operation = builder.build().unwrap().operation("work");
        Arc::new(move |work: Work, key: u64| {
            let (operation, pool) = (operation.clone(), application.clone().filter(|_| work == Work::Insert));
            let steps = async move || {
                if let Some(pool) = pool {
                    insert(&pool).await;
                }
                for name in if work == Work::ThreeSteps { &["a", "b", "c"][..] } else { &[] } {
                    $once::step(name, async |_| Ok::<_, $once::Error>(key)).await?;
                }
                Ok::<_, $once::Error>(())
            };
            Box::pin(async move {
                match work {
                    Work::Transaction => {
                        operation.execute_in_transaction(&key, &(), async |_: &mut PgConnection| Ok(())).await
                    }
                    Work::Replay => operation.execute(&(key % 100), &(), steps).await,
                    _ => operation.execute(&key, &(), steps).await,
                }
                .unwrap()
            }) as BoxFuture<'static, ()>
        }) as Call
    }};
}

async fn insert(pool: &PgPool) {
    let mut tx = pool.begin().await.unwrap();
    sqlx::query("INSERT INTO charges DEFAULT VALUES").execute(&mut *tx).await.unwrap();
    tx.commit().await.unwrap();
}

/// A release before the last, on PostgreSQL.
macro_rules! earlier_version {
    ($once:ident, $url:expr $(, $step:ident)?) => {{
        let pool = sqlx::pool::PoolOptions::new().max_connections(16).connect($url).await.unwrap();
        let store = $once::store::PostgresStore::new(pool.clone()).table(stringify!($once)).unwrap();
        store.migrate().await.unwrap();
        let builder = $once::Once::builder().store_timeout(Duration::from_secs(20));
        let operation = builder.store(store).build().unwrap().operation("work");
        Arc::new(move |work: Work, key: u64| {
            let (operation, pool) = (operation.clone(), pool.clone());
            let key = if work == Work::Replay { key % 100 } else { key };
            let run = async move || {
                if work == Work::Insert {
                    insert(&pool).await;
                }
                $(for name in if work == Work::ThreeSteps { &["a", "b", "c"][..] } else { &[] } {
                    $once::$step(name, async |_| Ok::<_, $once::Error>(key)).await?;
                })?
                Ok::<_, $once::Error>(())
            };
            Box::pin(async move { operation.execute(&key, &(), run).await.unwrap() }) as BoxFuture<'static, ()>
        }) as Call
    }};
}

/// Calls a second.
async fn rate(call: &Call, work: Work, callers: usize) -> f64 {
    static NEXT_KEY: AtomicU64 = AtomicU64::new(100);
    let (started, first_key) = (Instant::now(), NEXT_KEY.load(Relaxed));
    let caller = move |call: Call| async move {
        while started.elapsed() < ROUND {
            call(work, NEXT_KEY.fetch_add(1, Relaxed)).await;
        }
    };
    join_all((0..callers).map(|_| tokio::spawn(caller(call.clone())))).await.into_iter().for_each(Result::unwrap);
    (NEXT_KEY.load(Relaxed) - first_key) as f64 / started.elapsed().as_secs_f64()
}

/// The medians of the first arm's rate, and of its ratio to the second's, with that ratio's quartiles.
async fn compare(measure: impl AsyncFn(usize) -> f64) -> String {
    let mut rounds = Vec::new();
    for round in 0..ROUNDS {
        let mut rates = [0.0; 2];
        for arm in [round % 2, 1 - round % 2] {
            rates[arm] = measure(arm).await;
        }
        rounds.push([rates[0], rates[0] / rates[1]]);
    }
    let [[_, rate, _], [low, ratio, high]] = [0, 1].map(|column| {
        rounds.sort_by(|one, other| one[column].total_cmp(&other[column]));
        [1, 2, 3].map(|quarters| rounds[ROUNDS * quarters / 4][column])
    });
    format!("{rate:.0} | {ratio:.2} ({low:.2}–{high:.2})")
}

pub async fn beside_the_release(kind: Kind) {
    println!("\n| Store | Work | Callers | Calls a second | × release |\n|---|---|---|---|---|");
    let server = Server::start(kind).await;
    let url = server.url();
    let versions = [version!(today, &url), version!(released, &url)];
    // These are the keys that are replayed.
    join_all(versions.iter().flat_map(|call| (0..100).map(|key| call(Work::Replay, key)))).await;
    for work in [Work::Empty, Work::Insert, Work::Replay, Work::ThreeSteps, Work::Transaction] {
        let needs_sql = matches!(work, Work::Insert | Work::Transaction);
        for callers in [1, 16, 64].into_iter().filter(|_| kind == Kind::Postgres || !needs_sql) {
            let cells = compare(async |arm| rate(&versions[arm], work, callers).await).await;
            println!("| {kind:?} | {work:?} | {callers} | {cells} |");
        }
    }
}

/// Leases on PostgreSQL beside the two releases before the last. Each has a server of its own, for their connections' sake.
pub async fn beside_earlier_releases() {
    println!("\n| Release | Work | Callers | Calls a second | × release |\n|---|---|---|---|---|");
    for release in ["4b71913", "343db17"] {
        let server = Server::start(Kind::Postgres).await;
        let url = server.url();
        let earlier =
            if release == "4b71913" { earlier_version!(first, &url) } else { earlier_version!(second, &url, step) };
        let versions = [version!(today, &url), earlier];
        join_all(versions.iter().flat_map(|call| (0..100).map(|key| call(Work::Replay, key)))).await;
        let steps = (release != "4b71913").then_some(Work::ThreeSteps);
        for work in [Work::Empty, Work::Insert, Work::Replay].into_iter().chain(steps) {
            for callers in [1, 16, 64] {
                let cells = compare(async |arm| rate(&versions[arm], work, callers).await).await;
                println!("| {release} | {work:?} | {callers} | {cells} |");
            }
        }
    }
}

/// What one awkward key costs 16 callers with other keys, on PostgreSQL.
pub async fn beside_an_awkward_key() {
    println!("\n| Beside | Calls a second | × undisturbed |\n|---|---|---|");
    let server = Server::start(Kind::Postgres).await;
    let (url, pool) = (server.url(), PgPool::connect(&server.url()).await.unwrap());
    let store = today::store::PostgresStore::new(pool.clone());
    store.migrate().await.unwrap();
    let operation =
        today::Once::builder().store(store).store_timeout(Duration::from_secs(20)).build().unwrap().operation("work");
    let others = operation.clone();
    let call: Call = Arc::new(move |_, key| {
        let others = others.clone();
        Box::pin(async move { others.execute(&key, &(), async || Ok::<_, today::Error>(())).await.unwrap() })
    });
    let large = async || operation.execute("large", &(), async || Ok::<_, today::Error>("x".repeat(10 << 20))).await;
    let fails = || today::step("a", async |_| Err::<String, _>(today::Error::InvalidScope));
    let locked = async || operation.execute("locked", &(), fails).await;
    let _ = (large().await.unwrap(), locked().await);
    let finished = sqlx::query_scalar("SELECT id FROM once_records WHERE record IS NOT NULL");
    let large_id: Vec<u8> = finished.fetch_one(&pool).await.unwrap();
    let mut session = PgPool::connect(&url).await.unwrap().begin().await.unwrap();
    let lock = "UPDATE once_records SET expires_at = expires_at + 1 WHERE record IS NULL";
    sqlx::raw_sql(AssertSqlSafe(lock)).execute(&mut *session).await.unwrap();
    // What the same bytes cost a machine that the client and the server share, without `once`.
    let select = async || {
        let select = sqlx::query_scalar("SELECT record FROM once_records WHERE id = $1").bind(&large_id);
        let record: Vec<u8> = select.fetch_one(&pool).await.unwrap();
        assert!(record.len() > 10 << 20);
    };
    let names =
        ["A client that retries a locked key", "One that replays 10 MiB", "One that selects that row by itself"];
    for (case, name) in names.into_iter().enumerate() {
        let disturb = async |arm| loop {
            match (arm, case) {
                (0, 0) => drop(locked().await),
                (0, 1) => drop(large().await),
                (0, _) => select().await,
                _ => {}
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        };
        let measure =
            async |arm| tokio::select! { rate = rate(&call, Work::Empty, 16) => rate, never = disturb(arm) => never };
        println!("| {name} | {} |", compare(measure).await);
    }
}
