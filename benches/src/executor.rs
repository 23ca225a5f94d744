//! First calls through the executor on PostgreSQL, with a pool of 16. The arms take turns within each round.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use once::store::PostgresStore;
use once::{BoxError, Once, Operation};
use once_rig::{Kind, Server};
use sqlx::{AssertSqlSafe, PgConnection, PgPool};
use tokio::task::JoinSet;

use crate::{median, spread, table};

pub const POOL: u32 = 16;
pub const ROUNDS: usize = 7;
const TURN: Duration = Duration::from_secs(1);

pub const WORK: &str = "INSERT INTO charges (amount) VALUES ($1)";

static RUNS: AtomicUsize = AtomicUsize::new(0);

/// Makes one first call with the key that it is given.
pub type Arm = Arc<dyn Fn(String) -> Pin<Box<dyn Future<Output = ()> + Send>> + Send + Sync>;

pub fn arm<S: Clone + Send + Sync + 'static, F>(state: S, call: fn(S, String) -> F) -> Arm
where
    F: Future<Output = Result<(), BoxError>> + Send + 'static,
{
    Arc::new(move |key| {
        let call = call(state.clone(), key);
        Box::pin(async { call.await.unwrap() })
    })
}

/// The end of a workflow's work.
pub fn counted() -> dbos::Result<()> {
    RUNS.fetch_add(1, Relaxed);
    Ok(())
}

pub async fn empty() -> Result<(), BoxError> {
    RUNS.fetch_add(1, Relaxed);
    Ok(())
}

pub async fn insert(tx: &mut PgConnection) -> Result<(), BoxError> {
    sqlx::query(WORK).bind(100_i64).execute(tx).await?;
    empty().await
}

pub async fn own_transaction(pool: PgPool) -> Result<(), BoxError> {
    let mut tx = pool.begin().await?;
    insert(&mut tx).await?;
    Ok(tx.commit().await?)
}

pub fn empty_work(operation: Operation) -> Arm {
    arm(operation, |operation, key| async move { operation.execute(&key, &100, empty).await })
}

/// Calls a second, after checking that each call ran once.
pub async fn rate(arm: &Arm, callers: usize) -> f64 {
    let started = Instant::now();
    let caller = |arm: Arm| async move {
        let mut calls = 0;
        while started.elapsed() < TURN {
            arm(uuid::Uuid::new_v4().to_string()).await;
            calls += 1;
        }
        calls
    };
    let calls: usize = (0..callers).map(|_| caller(arm.clone())).collect::<JoinSet<_>>().join_all().await.iter().sum();
    assert_eq!(RUNS.swap(0, Relaxed), calls);
    calls as f64 / started.elapsed().as_secs_f64()
}

pub async fn operation_on(pool: &PgPool, table: &str) -> Operation {
    instance_on(pool, table).await.operation("charge")
}

pub async fn instance_on(pool: &PgPool, table: &str) -> Once {
    let store = PostgresStore::new(pool.clone()).table(table).unwrap();
    store.migrate().await.unwrap();
    Once::builder().store(store).build().unwrap()
}

pub async fn start() -> (Server, PgPool) {
    let server = Server::start(Kind::Postgres).await;
    let pool = sqlx::pool::PoolOptions::new().max_connections(POOL).connect(&server.url()).await.unwrap();
    run(&pool, "CREATE TABLE charges (id BIGSERIAL PRIMARY KEY, amount BIGINT)").await;
    (server, pool)
}

pub async fn run(pool: &PgPool, sql: &str) {
    sqlx::raw_sql(AssertSqlSafe(sql)).execute(pool).await.unwrap();
}

pub fn dbos_on(server: &Server) -> dbos::DBOS {
    let mut config = dbos::Config::new("bench", server.url());
    (config.max_connections, config.app_version) = (POOL, Some("1".into()));
    dbos::DBOS::new(config)
}

/// The rate of each arm in each round.
pub async fn rounds<const N: usize>(arms: &[Arm; N], callers: usize) -> [[f64; N]; ROUNDS] {
    let mut rounds = [[0.0; N]; ROUNDS];
    for (round, rates) in rounds.iter_mut().enumerate() {
        for at in (0..N).map(|turn| (turn + round) % N) {
            rates[at] = rate(&arms[at], callers).await;
        }
    }
    rounds
}

pub async fn beside_dbos(callers: Vec<usize>) {
    let (server, pool) = start().await;
    let operation = operation_on(&pool, "once_records").await;
    let dbos = dbos_on(&server);
    let workflow = dbos.register_workflow("empty", async |_: u64| counted()).unwrap();
    dbos.launch().await.unwrap();

    let arms = [
        arm(pool.clone(), |pool, _| own_transaction(pool)),
        arm((operation.clone(), pool), |(operation, pool), key| async move {
            operation.execute(&key, &100, || own_transaction(pool)).await
        }),
        arm(workflow, |workflow, key| async move {
            workflow.run_with(100, dbos::RunOptions { workflow_id: Some(&key), ..Default::default() }).await.unwrap();
            Ok(())
        }),
        empty_work(operation),
    ];
    let columns = ["Callers", "Bare, a second", "Lease, × bare", "`dbos`, a second", "Empty work, × `dbos`"];
    table(&format!("The executor on PostgreSQL: medians of {ROUNDS} rounds"), &columns);
    for callers in if callers.is_empty() { vec![1, 16, 64] } else { callers } {
        let rounds = rounds(&arms, callers).await;
        let [bare, dbos] = [0, 2].map(|at| median(rounds.map(|rates| rates[at])));
        let [lease, empty] = [(1, 0), (3, 2)].map(|(at, base)| spread(rounds.map(|rates| rates[at] / rates[base])));
        println!("| {callers} | {bare:.0} | {lease} | {dbos:.0} | {empty} |");
    }
    dbos.shutdown().await;
}

pub async fn table_sizes() {
    let (_server, pool) = start().await;
    let fill = async |table: &str, rows: u32| {
        let operation = operation_on(&pool, table).await;
        let hash = "sha256(int4send(n))";
        let row = format!("{hash}, {hash}, substr({hash}, 1, 16), 0, 9000000000000 + n, substr({hash}, 1, 7)");
        run(&pool, &format!("INSERT INTO {table} SELECT {row} FROM generate_series(1, {rows}) n; ANALYZE {table}"))
            .await;
        empty_work(operation)
    };
    let (large, mut rounds) = (fill("large", 1_000_000).await, Vec::new());
    run(&pool, "CHECKPOINT").await;
    for round in 0..ROUNDS {
        // A new table for each round, analysed while it is empty or small.
        let arms =
            [fill(&format!("small_{round}"), 10_000).await, fill(&format!("empty_{round}"), 0).await, large.clone()];
        let mut rates = [0.0; 3];
        for at in (0..3).map(|turn| (turn + round) % 3) {
            rates[at] = rate(&arms[at], 64).await;
        }
        rounds.push(rates);
        // Each store keeps a few idle connections, and the server allows 100.
        run(
            &pool,
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE query ~ '^WITH _call.*(small|empty)_'",
        )
        .await;
    }
    table("Empty work, 64 callers", &["Rows at the start", "Calls a second", "Time, × that with 10,000"]);
    for (at, rows) in ["10,000", "0", "1,000,000"].iter().enumerate() {
        let ratio = spread(rounds.iter().map(|rates| rates[0] / rates[at]));
        println!("| {rows} | {:.0} | {ratio} |", median(rounds.iter().map(|rates| rates[at])));
    }
}
