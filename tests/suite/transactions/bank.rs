//! A handler that writes a row, and then does what its headers say.

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router, routing};
use futures_util::FutureExt;
use once::{Once, OnceBuilder, idempotent};
use once_tests::{Answer, Call, Ending, Events, Kind, Opened, Server, Sql, Tx, Work, post, with_tx_type};
use sqlx::{Connection, Executor};

/// Fails in a transaction, even in one that has done nothing.
pub(crate) const NEEDS_NO_TRANSACTION: &str = "VACUUM orders";

const SLOW: &str =
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000) SELECT COUNT(*) FROM n";

async fn respond(mut tx: Tx<'_, '_>, work: Work, headers: HeaderMap) -> Response {
    tx.insert(1).await.unwrap();
    for sql in headers.get_all("x-sql-first") {
        let _ = tx.run(sql.to_str().unwrap()).await;
    }
    let answer = work.answer().await;
    for sql in headers.get_all("x-sql") {
        let _ = tx.run(sql.to_str().unwrap()).await;
    }
    for then in headers.get_all("x-then") {
        match (then.to_str().unwrap(), &mut tx) {
            ("panic", _) => std::panic::resume_unwind(Box::new(())),
            ("stream", _) => {
                return Body::from_stream(futures_util::stream::iter([Ok::<_, String>(answer)])).into_response();
            }
            ("commit nested", tx) => tx.nest(2, Ending::Commit).await.unwrap(),
            ("drop nested", tx) => tx.nest(3, Ending::Drop).await.unwrap(),
            ("leak nested", tx) => tx.nest(3, Ending::Leak).await.unwrap(),
            ("drop busy nested", Tx::Sqlite(tx)) => {
                let mut nested = tx.begin().await.unwrap();
                nested.execute("INSERT INTO orders VALUES (3)").await.unwrap();
                drop(nested.execute(SLOW).now_or_never());
            }
            (other, _) => panic!("x-then: {other}"),
        }
    }
    let status = headers.get("x-status").map_or(StatusCode::OK, |status| status.to_str().unwrap().parse().unwrap());
    (status, answer).into_response()
}

#[idempotent]
async fn under_a_lease(State(work): State<Work>) -> String {
    work.answer().await
}

pub(crate) struct Bank {
    pub(crate) app: Router,
    pub(crate) once: Once,
    pub(crate) work: Work,
    pub(crate) events: Events,
    pub(crate) sql: Sql,
    pub(crate) store: Opened,
    pub(crate) server: Server,
}

pub(crate) fn pay() -> Call {
    post("/").key("k")
}

impl Bank {
    /// Its pool has one connection.
    pub(crate) async fn open(kind: Kind) -> Self {
        Self::with(kind, 1, |builder| builder).await
    }

    pub(crate) async fn with(kind: Kind, connections: u32, configure: impl Fn(OnceBuilder) -> OnceBuilder) -> Self {
        let server = Server::start_for_faults(kind).await;
        let store = Opened::new(&server.url(), connections).await;
        Self::on(server, store, configure).await
    }

    pub(crate) async fn on(server: Server, store: Opened, configure: impl Fn(OnceBuilder) -> OnceBuilder) -> Self {
        let work = Work::default();
        let events = Events::default();
        let once = configure(store.builder()).observer(events.clone()).build().unwrap();
        let sql = Sql::connect(&server.url()).await;
        sql.run("CREATE TABLE IF NOT EXISTS orders (amount INTEGER NOT NULL)").await;
        Self { app: router(store.kind(), &once, &work), once, work, events, sql, store, server }
    }

    /// Another instance, which shares only the database and the count of runs.
    pub(crate) async fn branch(&self, configure: impl Fn(OnceBuilder) -> OnceBuilder) -> Router {
        self.branch_on(self.store.kind(), configure).await
    }

    /// The same on the driver of another kind.
    pub(crate) async fn branch_on(&self, driver: Kind, configure: impl Fn(OnceBuilder) -> OnceBuilder) -> Router {
        let store = Opened::new(&self.server.url_for(driver), 4).await;
        router(driver, &configure(store.builder()).build().unwrap(), &self.work)
    }

    pub(crate) async fn send(&self, call: Call) -> Answer {
        call.to(&self.app).await
    }

    /// The rows that were committed: the work's, and the records.
    pub(crate) async fn rows(&self) -> (i64, i64) {
        (
            self.sql.number("SELECT COUNT(*) FROM orders").await,
            self.sql.number("SELECT COUNT(*) FROM once_records").await,
        )
    }

    /// The amounts of the committed orders, sorted.
    pub(crate) async fn amounts(&self) -> Vec<i64> {
        self.sql.numbers("SELECT amount FROM orders ORDER BY 1").await
    }

    /// Only PostgreSQL is asked.
    pub(crate) async fn no_transaction_stays_open(&self) {
        if self.store.kind().server() == Kind::Postgres {
            self.once.drain().await;
            self.sql.no_transaction_stays_open().await;
        }
    }
}

pub(super) fn router(kind: Kind, once: &Once, work: &Work) -> Router {
    macro_rules! routes {
        ($variant:ident, $type:ty) => {{
            #[idempotent(transaction = tx)]
            async fn book(State(work): State<Work>, tx: $type, headers: HeaderMap) -> Response {
                respond(Tx::$variant(tx), work, headers).await
            }

            #[idempotent(transaction = tx, isolation = "serializable")]
            async fn serializable(State(work): State<Work>, tx: $type, headers: HeaderMap) -> Response {
                respond(Tx::$variant(tx), work, headers).await
            }

            Router::new().route("/", routing::post(book)).route("/serializable", routing::post(serializable))
        }};
    }
    let routes = with_tx_type!(kind, routes).route("/lease", routing::post(under_a_lease));
    routes.layer(Extension(once.clone())).with_state(work.clone())
}
