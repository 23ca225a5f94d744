//! The application that the fault tests run two of. It logs each run and incident to a file.

use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Json, Router, routing};
use clap::Parser;
use once::observe::Event;
use once::{BoxError, OnInterrupt, idempotent, step, step_in_transaction};
use once_tests::{Ending, Opened, Tx, Work, with_sql, with_tx_type};

const CONNECTIONS: u32 = 4;

#[derive(Parser)]
struct Arguments {
    url: String,
    log: PathBuf,
    #[arg(long)]
    lease_ms: u64,
    #[arg(long)]
    store_timeout_ms: u64,
    #[arg(long)]
    hold: bool,
}

#[derive(Clone)]
struct App {
    log: PathBuf,
    gate: Work,
    store: Opened,
}

impl App {
    fn log(&self, line: &str) {
        let mut file = std::fs::File::options().append(true).open(&self.log).unwrap();
        file.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Has the side effect. With `x-wait`, it then waits for `/open`.
    async fn run(&self, headers: &HeaderMap) -> String {
        self.log("run");
        if headers.contains_key("x-wait") {
            self.gate.run().await;
        }
        format!("result {}", uuid::Uuid::new_v4())
    }
}

#[idempotent]
async fn work(State(app): State<App>, headers: HeaderMap) -> String {
    app.run(&headers).await
}

#[idempotent(wait = "1m")]
async fn patient(State(app): State<App>, headers: HeaderMap) -> String {
    app.run(&headers).await
}

/// Holds every connection of the pool until `/open`.
#[idempotent]
async fn greedy(State(app): State<App>, headers: HeaderMap) -> String {
    with_sql!(app.store, |_, pool| {
        let _all = futures_util::future::try_join_all((0..CONNECTIONS).map(|_| pool.acquire())).await.unwrap();
        app.run(&headers).await
    })
}

/// The routes that write in the record's transaction, or in a step's.
macro_rules! transactional {
    ($variant:ident, $type:ty) => {{
        #[idempotent(transaction = tx)]
        async fn book(State(app): State<App>, tx: $type, headers: HeaderMap) -> String {
            Tx::$variant(tx).insert(1).await.unwrap();
            app.run(&headers).await
        }

        /// Orders `amount` and the amount after it.
        #[idempotent(transaction = tx)]
        async fn order(tx: $type, Json(amount): Json<i32>) {
            let mut tx = Tx::$variant(tx);
            insert_slowly(&mut tx, amount).await.unwrap();
            tx.nest(amount + 1, Ending::Commit).await.unwrap();
        }

        #[idempotent]
        async fn order_in_steps(Json(amount): Json<i32>) -> Result<(), StatusCode> {
            let steps = async {
                step_in_transaction("first", async |tx: $type| insert_slowly(&mut Tx::$variant(tx), amount).await)
                    .await?;
                step_in_transaction("second", async |tx: $type| {
                    Tx::$variant(tx).nest(amount + 1, Ending::Commit).await
                })
                .await?;
                step("last", async |_| Ok::<_, BoxError>(())).await
            };
            steps.await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)
        }

        Router::new()
            .route("/book", routing::post(book))
            .route("/order", routing::post(order))
            .route("/order-in-steps", routing::post(order_in_steps))
    }};
}

/// The pause gives a kill time to land inside the transaction.
async fn insert_slowly(tx: &mut Tx<'_, '_>, amount: i32) -> Result<(), BoxError> {
    tx.insert(amount).await?;
    tokio::time::sleep(Duration::from_millis(5)).await;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments = Arguments::parse();
    let app = App { log: arguments.log, gate: Work::held(), store: Opened::new(&arguments.url, CONNECTIONS).await };
    let logger = app.clone();
    let once = (app.store.builder())
        .lease(Duration::from_millis(arguments.lease_ms))
        .store_timeout(Duration::from_millis(arguments.store_timeout_ms))
        .on_interrupt(if arguments.hold { OnInterrupt::Hold } else { OnInterrupt::Retry })
        .observer(move |event: &Event| {
            if let Event::Incident { kind, .. } = event {
                logger.log(kind.as_str());
            }
        })
        .build()?;
    once.install()?;

    let router = with_tx_type!(app.store.kind(), transactional)
        .route("/work", routing::post(work))
        .route("/patient", routing::post(patient))
        .route("/greedy", routing::post(greedy))
        .route("/open", routing::post(async |State(app): State<App>| app.gate.open()))
        .route("/drain", routing::post(async move || once.drain().await));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, router.with_state(app)).await?)
}
