//! One scripted handler, behind the attribute or behind the layer.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Extension, Router};
use futures_util::future::BoxFuture;
use once::{IdempotencyLayer, Namespace, Once, OnceBuilder, RecordId, idempotent};

use crate::{Events, Target, Work};

type Script = Arc<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Front {
    Attribute,
    Layer,
}

pub struct App {
    pub router: Router,
    pub once: Once,
    pub work: Work,
    pub events: Events,
}

impl From<&App> for Target {
    fn from(app: &App) -> Self {
        Self::from(&app.router)
    }
}

async fn plain(State(script): State<Script>, request: Request) -> Response {
    script(request).await
}

#[idempotent]
async fn annotated(State(script): State<Script>, request: Request) -> Response {
    script(request).await
}

impl Front {
    /// An app that answers `run 1`, `run 2` and so on.
    pub fn app(self, builder: OnceBuilder) -> App {
        self.scripted(builder, async |run, _| format!("run {run}"))
    }

    /// An app whose handler, on every path, has its side effect and then calls `respond`.
    pub fn scripted<F>(
        self,
        builder: OnceBuilder,
        respond: impl Fn(usize, Request) -> F + Clone + Send + Sync + 'static,
    ) -> App
    where
        F: Future<Output: IntoResponse> + Send,
    {
        let (work, events) = (Work::default(), Events::default());
        let once = builder.observer(events.clone()).build().unwrap();
        let counted = work.clone();
        let script: Script = Arc::new(move |request| {
            let (work, respond) = (counted.clone(), respond.clone());
            Box::pin(async move { respond(work.run().await, request).await.into_response() })
        });
        let routes = |handler: axum::routing::MethodRouter<Script>| {
            Router::new().route("/", handler.clone()).route("/{*path}", handler)
        };
        let router = match self {
            Self::Attribute => routes(any(annotated)).layer(Extension(once.clone())),
            Self::Layer => routes(any(plain)).layer(IdempotencyLayer::new(once.clone())),
        };
        App { router: router.with_state(script), once, work, events }
    }

    pub fn id(self, key: &str) -> RecordId {
        RecordId::new(if self == Self::Layer { Namespace::Layer } else { Namespace::Handlers }, None, key)
    }
}

/// Serves on a free loopback port until the test's runtime ends.
pub async fn serve(router: &Router) -> SocketAddr {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router.clone()).into_future());
    address
}
