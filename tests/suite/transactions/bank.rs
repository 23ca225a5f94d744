//! A handler that writes a row, and then does what its headers say.

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Router, routing};
use futures_util::FutureExt;
use once::{Once, OnceBuilder, idempotent};
use once_tests::{Answer, Call, Events, Kind, Opened, Server, Sql, Work, post};
use sqlx::{AssertSqlSafe, Connection, Executor, MySqlConnection, PgConnection, SqliteConnection};

const SLOW: &str =
    "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200000) SELECT COUNT(*) FROM n";

macro_rules! handler {
    ($name:ident, $connection:ty $(, $option:ident = $value:literal)*) => {
        #[idempotent(transaction = tx $(, $option = $value)*)]
        async fn $name(State(work): State<Work>, tx: &mut $connection, headers: HeaderMap) -> Response {
            let header = |name| headers.get(name).map(|value| value.to_str().unwrap().to_owned());
            tx.execute("INSERT INTO entries VALUES (1)").await.unwrap();
            let answer = work.answer().await;
            for sql in headers.get_all("x-sql") {
                let _ = tx.execute(AssertSqlSafe(sql.to_str().unwrap())).await;
            }
            match header("x-then").as_deref() {
                Some("panic") => std::panic::resume_unwind(Box::new(())),
                Some("stream") => return Body::from_stream(futures_util::stream::iter([Ok::<_, String>(answer)])).into_response(),
                Some(ending) => {
                    let mut nested = tx.begin().await.unwrap();
                    nested.execute("INSERT INTO entries VALUES (2)").await.unwrap();
                    match ending {
                        "commit nested" => nested.commit().await.unwrap(),
                        "leak nested" => std::mem::forget(nested),
                        "drop busy nested" => drop(nested.execute(SLOW).now_or_never()),
                        _ => drop(nested),
                    }
                }
                None => {}
            }
            (header("x-status").map_or(StatusCode::OK, |status| status.parse().unwrap()), answer).into_response()
        }
    };
}

handler!(postgres, PgConnection);
handler!(postgres_serializable, PgConnection, isolation = "serializable");
handler!(mysql, MySqlConnection);
handler!(sqlite, SqliteConnection);

pub(super) struct Bank {
    pub(super) app: Router,
    pub(super) once: Once,
    pub(super) work: Work,
    pub(super) events: Events,
    pub(super) sql: Sql,
    kind: Kind,
    pub(super) server: Server,
}

pub(super) fn pay() -> Call {
    post("/").key("k")
}

impl Bank {
    /// Its pool has one connection.
    pub(super) async fn open(kind: Kind) -> Self {
        Self::with(kind, 1, |builder| builder).await
    }

    pub(super) async fn with(kind: Kind, connections: u32, configure: impl Fn(OnceBuilder) -> OnceBuilder) -> Self {
        let server = Server::start_for_faults(kind).await;
        let (work, events) = (Work::default(), Events::default());
        let once = configure(Opened::new(&server.url(), connections).await.builder())
            .observer(events.clone())
            .build()
            .unwrap();
        let sql = Sql::connect(&server.url()).await;
        sql.run("CREATE TABLE entries (amount INTEGER NOT NULL)").await;
        Self { app: router(kind, &once, &work), once, work, events, sql, kind, server }
    }

    /// Another instance, which shares only the database and the count of runs.
    pub(super) async fn branch(&self, configure: impl Fn(OnceBuilder) -> OnceBuilder) -> Router {
        router(self.kind, &configure(Opened::new(&self.server.url(), 4).await.builder()).build().unwrap(), &self.work)
    }

    pub(super) async fn send(&self, call: Call) -> Answer {
        call.to(&self.app).await
    }

    /// The rows that were committed: the work's, and the records.
    pub(super) async fn rows(&self) -> (i64, i64) {
        (
            self.sql.number("SELECT COUNT(*) FROM entries").await,
            self.sql.number("SELECT COUNT(*) FROM once_records").await,
        )
    }
}

pub(super) fn router(kind: Kind, once: &Once, work: &Work) -> Router {
    let handler = match kind {
        Kind::MySql => routing::post(mysql),
        Kind::Sqlite => routing::post(sqlite),
        _ => routing::post(postgres),
    };
    let routes = Router::new().route("/", handler).route("/serializable", routing::post(postgres_serializable));
    routes.layer(Extension(once.clone())).with_state(work.clone())
}
