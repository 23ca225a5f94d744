//! The service. A request's body is a script, whose commands are separated by `|`.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Router, routing};
use once::{Once, OnceBuilder, idempotent, step, step_in_transaction};
use once_rig::{Answer, eventually, post};
use tokio::sync::watch;

use crate::tx::Tx;
use crate::{Pool, with_store};

#[derive(Clone)]
pub struct App {
    pub once: Once,
    pub pool: Pool,
    runs: Arc<AtomicUsize>,
    is_open: watch::Sender<bool>,
}

#[derive(Debug)]
pub enum Failure {
    Status(u16),
    Refused(once::Error),
}

impl From<once::Error> for Failure {
    fn from(error: once::Error) -> Self {
        Self::Refused(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        match self {
            Self::Status(status) => StatusCode::from_u16(status).unwrap().into_response(),
            Self::Refused(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()).into_response(),
        }
    }
}

macro_rules! service {
    ($module:ident, $name:tt, $type:ty, $variant:ident) => {
        mod $module {
            use super::*;

            #[idempotent(once = app.once, transaction = tx)]
            async fn transaction(State(app): State<App>, tx: $type, script: String) -> Result<String, Failure> {
                app.play(Some(Tx::$variant(tx)), &script).await
            }

            #[idempotent(once = app.once, transaction = tx, isolation = "serializable")]
            async fn serializable(State(app): State<App>, tx: $type, script: String) -> Result<String, Failure> {
                app.play(Some(Tx::$variant(tx)), &script).await
            }

            #[idempotent(once = app.once)]
            async fn steps(State(app): State<App>, scripts: String) -> Result<String, Failure> {
                in_steps(app, scripts).await
            }

            #[idempotent(once = app.once, name = $name, recover)]
            async fn recover(State(app): State<App>, scripts: String) -> Result<String, Failure> {
                in_steps(app, scripts).await
            }

            /// Each line is a step in a transaction. A plain step follows.
            async fn in_steps(app: App, scripts: String) -> Result<String, Failure> {
                for (at, script) in scripts.lines().enumerate() {
                    step_in_transaction(at, async |tx: $type| app.play(Some(Tx::$variant(tx)), script).await).await?;
                }
                step("last", async |_| Ok("done".to_owned())).await
            }

            #[idempotent(once = app.once, key = key, fingerprint = (), transaction = tx)]
            pub(super) async fn call(app: &App, tx: $type, key: &str, script: &str) -> Result<String, Failure> {
                app.play(Some(Tx::$variant(tx)), script).await
            }

            pub(super) fn routes() -> Router<App> {
                Router::new()
                    .route("/transaction", routing::post(transaction))
                    .route("/serializable", routing::post(serializable))
                    .route("/steps", routing::post(steps))
                    .route("/recover", routing::post(recover))
            }
        }
    };
}

service!(on_sqlx, "sqlx", &mut sqlx::PgConnection, Sqlx);
service!(on_sea_orm, "sea_orm", &sea_orm::DatabaseTransaction, SeaOrm);
service!(on_diesel, "diesel", &mut diesel_async::AsyncPgConnection, Diesel);
service!(on_tokio_postgres, "tokio_postgres", &mut tokio_postgres::Transaction<'_>, TokioPostgres);

#[idempotent(once = app.once)]
async fn lease(State(app): State<App>, script: String) -> Result<String, Failure> {
    app.play(None, &script).await
}

impl App {
    pub async fn new(pool: Pool, configure: impl FnOnce(OnceBuilder) -> OnceBuilder) -> Self {
        // A busy machine must not turn into a 503.
        let builder = Once::builder().store_timeout(Duration::from_secs(30));
        let builder = with_store!(pool, |store| store.migrate().await.map(|()| builder.store(store)).unwrap());
        Self::on(pool, configure(builder).build().unwrap())
    }

    pub fn on(pool: Pool, once: Once) -> Self {
        Self { once, pool, runs: Arc::default(), is_open: watch::channel(false).0 }
    }

    pub fn router(&self) -> Router {
        let routes = match self.pool {
            Pool::Sqlx(_) => on_sqlx::routes(),
            Pool::SeaOrm(_) => on_sea_orm::routes(),
            Pool::Diesel(_) | Pool::DieselBb8(_) => on_diesel::routes(),
            Pool::TokioPostgres(_) => on_tokio_postgres::routes(),
        };
        routes.route("/lease", routing::post(lease)).with_state(self.clone())
    }

    pub fn recovery(&self) -> once::recovery::Recovery {
        self.once.recovery().provide(self.clone())
    }

    /// Sends the request at once.
    pub fn send(&self, path: &str, key: &str, script: &str) -> impl Future<Output = Answer> + use<> {
        let answer = post(path).key(key).body(script.to_owned()).spawn(&self.router());
        async { answer.await.unwrap() }
    }

    /// A function with `transaction`. Unlike a handler, it stops when it is dropped.
    pub async fn call(&self, key: &str, script: &str) -> Result<String, Failure> {
        match self.pool {
            Pool::Sqlx(_) => on_sqlx::call(self, key, script).await,
            Pool::SeaOrm(_) => on_sea_orm::call(self, key, script).await,
            Pool::Diesel(_) | Pool::DieselBb8(_) => on_diesel::call(self, key, script).await,
            Pool::TokioPostgres(_) => on_tokio_postgres::call(self, key, script).await,
        }
    }

    /// How many scripts have started.
    pub fn runs(&self) -> usize {
        self.runs.load(SeqCst)
    }

    pub async fn started(&self, runs: usize) {
        eventually("the work has started", async || (self.runs() >= runs).then_some(())).await;
    }

    /// Lets `wait` and `fail-while-shut` pass.
    pub fn open(&self) {
        self.is_open.send_replace(true);
    }

    /// Answers with the number of its run.
    async fn play(&self, mut tx: Option<Tx<'_, '_>>, script: &str) -> Result<String, Failure> {
        let (run, mut held) = (self.runs.fetch_add(1, SeqCst) + 1, Vec::new());
        for command in script.split_terminator('|') {
            let (name, argument) = command.trim().split_once(' ').unwrap_or((command.trim(), ""));
            let number = || argument.parse::<i32>().unwrap();
            match (name, &mut tx) {
                ("insert", Some(tx)) => tx.insert(number()).await.unwrap(),
                ("nested-commit", Some(tx)) => tx.nest(number(), true).await.unwrap(),
                ("nested-rollback", Some(tx)) => tx.nest(number(), false).await.unwrap(),
                ("sql", Some(tx)) => tx.run(argument).await.unwrap(),
                ("failing-sql", Some(tx)) => drop(tx.run(argument).await.unwrap_err()),
                ("failing-nested", Some(tx)) => drop(tx.nest(0, true).await.unwrap_err()),
                ("ignored-sql", Some(tx)) => drop(tx.run(argument).await),
                ("take-connection", _) => held.push(self.pool.take().await),
                ("wait", _) => drop(self.is_open.subscribe().wait_for(|is_open| *is_open).await),
                ("sleep", _) => tokio::time::sleep(Duration::from_millis(number() as u64)).await,
                ("status", _) => return Err(Failure::Status(number() as u16)),
                ("fail-while-shut", _) if *self.is_open.borrow() => {}
                ("fail-while-shut", _) => return Err(Failure::Status(500)),
                _ => panic!("{command}"),
            }
        }
        Ok(run.to_string())
    }
}
