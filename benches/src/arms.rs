//! One handler, bare and behind each guard.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::routing::post;
use axum::{Json, Router};
use axum_idempotent::{IdempotentLayer, IdempotentOptions};
use once::store::{PostgresStore, RedisStore};
use once::{IdempotencyLayer, Once, idempotent};
use ruts::store::moka::MokaStore;
use sqlx::{PgConnection, PgPool};
use tower::Service;

use crate::workload::{self, Created, Order, charge};

#[derive(Debug, Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arm {
    Bare,
    Attribute,
    Layer,
    Idempotent,
    AxumIdempotent,
    BareTransaction,
    Lease,
    Transaction,
}

impl std::fmt::Display for Arm {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(clap::ValueEnum::to_possible_value(self).unwrap().get_name())
    }
}

#[derive(Clone)]
pub struct App {
    pub router: Router,
    /// `axum-idempotent` guards only requests that have a session.
    cookie: Option<String>,
    pub more_headers: &'static [(&'static str, &'static str)],
}

impl App {
    pub fn new(router: Router) -> Self {
        Self { router: router.with_state(()), cookie: None, more_headers: &[] }
    }

    pub fn request(&self, key: Option<uuid::Uuid>) -> Request {
        workload::request(key, self.cookie.as_deref(), self.more_headers)
    }

    /// Reads the whole answer, and returns how often the handler ran on this thread meanwhile.
    pub async fn send(&mut self, request: Request) -> usize {
        let response = self.router.call(request).await.unwrap();
        assert_eq!(response.status(), 201);
        assert!(axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap().len() > 150);
        workload::take_runs()
    }
}

async fn plain(Json(order): Json<Order>) -> Created {
    charge(order)
}

#[idempotent]
async fn annotated(Json(order): Json<Order>) -> Created {
    charge(order)
}

async fn insert(tx: &mut PgConnection, order: Order) -> Created {
    let created = charge(order);
    sqlx::query("INSERT INTO charges (amount) VALUES ($1)").bind(created.1.amount as i64).execute(tx).await.unwrap();
    created
}

async fn own_transaction(State(pool): State<PgPool>, Json(order): Json<Order>) -> Created {
    let mut tx = pool.begin().await.unwrap();
    let created = insert(&mut tx, order).await;
    tx.commit().await.unwrap();
    created
}

#[idempotent]
async fn under_lease(pool: State<PgPool>, order: Json<Order>) -> Created {
    own_transaction(pool, order).await
}

#[idempotent(transaction = tx)]
async fn in_transaction(tx: &mut PgConnection, Json(order): Json<Order>) -> Created {
    insert(tx, order).await
}

pub fn layered(once: Once) -> App {
    App::new(Router::new().route("/charges", post(plain)).layer(IdempotencyLayer::new(once)))
}

impl Arm {
    /// On the store at `url`, or in memory. The attribute uses the process's instance.
    pub async fn build(self, url: Option<&str>) -> App {
        let bare = Router::new().route("/charges", post(plain));
        let on_redis = async |url| Once::builder().store(RedisStore::connect(url).await.unwrap()).build().unwrap();
        App::new(match (self, url) {
            (Self::Bare, _) => bare,
            (Self::Attribute, url) => {
                if let Some(url) = url {
                    on_redis(url).await.install().unwrap();
                }
                Router::new().route("/charges", post(annotated))
            }
            (Self::Layer, None) => return layered(Once::builder().build().unwrap()),
            (Self::Layer, Some(url)) => return layered(on_redis(url).await),
            (Self::Idempotent, None) => bare.layer(peer::middleware::IdempotencyLayer::new(
                peer::memory::MemoryStore::builder().try_build().unwrap(),
            )),
            (Self::Idempotent, Some(url)) => {
                let store = peer::valkey::ValkeyStore::with_url(url).prefix("peer").try_build().await.unwrap();
                bare.layer(peer::middleware::IdempotencyLayer::new(store))
            }
            (Self::AxumIdempotent, _) => return with_sessions(bare).await,
            (Self::BareTransaction | Self::Lease | Self::Transaction, url) => self.on_postgres(url.unwrap()).await,
        })
    }

    async fn on_postgres(self, url: &str) -> Router {
        let pool = sqlx::pool::PoolOptions::new().max_connections(16).connect(url).await.unwrap();
        let store = PostgresStore::new(pool.clone());
        store.migrate().await.unwrap();
        sqlx::raw_sql("CREATE TABLE IF NOT EXISTS charges (id BIGSERIAL PRIMARY KEY, amount BIGINT)")
            .execute(&pool)
            .await
            .unwrap();
        Once::builder().store(store).build().unwrap().install().unwrap();
        let handler = match self {
            Self::Lease => post(under_lease),
            Self::Transaction => post(in_transaction),
            _ => post(own_transaction),
        };
        Router::new().route("/charges", handler).with_state(pool)
    }
}

async fn with_sessions(routes: Router) -> App {
    let options = IdempotentOptions::default().expire_after(3600).use_idempotency_key_header(None, false);
    let sessions = ruts::SessionLayer::new(Arc::new(MokaStore::builder().build()));
    let log_in = async |session: ruts::Session<MokaStore>| {
        session.set("user", &1, ruts::store::Ttl::new(3600).unwrap(), None).await.unwrap();
    };
    let router = (routes.layer(IdempotentLayer::<MokaStore>::new(options)))
        .route("/", axum::routing::get(log_in))
        .layer(sessions.with_cookie_options(ruts::CookieOptions::build().name("session").max_age(3600)))
        .layer(tower_cookies::CookieManagerLayer::new());
    let mut app = App::new(router);
    let response = app.router.call(Request::new(String::new())).await.unwrap();
    app.cookie = response.headers()["set-cookie"].to_str().unwrap().split(';').next().map(Into::into);
    app
}
