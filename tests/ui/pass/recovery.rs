#![deny(warnings)]

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Form, Json};
use once::{Error, Once, idempotent};

trait Carrier: Send + Sync {}

#[derive(Clone)]
struct App {
    once: Once,
}

#[idempotent(name = "twice", recover)]
async fn no_arguments() {}

#[idempotent(name = "twice", background, once = app.once)]
async fn only_state(State(app): State<App>) {}

#[idempotent(name = "extractors", recover, scope = user, skip(app))]
async fn extractors(
    Extension(app): Extension<App>,
    Extension(user): Extension<u64>,
    _: Path<(u8, u8)>,
    form: Form<String>,
) {
    let _ = (app, form);
}

#[idempotent(name = "patterns", key = id, recover, detach, max_attempts = 3)]
#[tracing::instrument]
async fn patterns(
    id: u64,
    mut total: u64,
    (a, b): (u64, u64),
    _unused: Option<u8>,
    r#type: String,
) -> Result<u64, Error> {
    total += a + b + r#type.len() as u64;
    Ok(total)
}

#[idempotent(name = "traits", key = id, recover, skip(_carrier))]
async fn traits(_carrier: &dyn Carrier, id: &str) -> Result<(), Error> {
    Ok(())
}

struct Shop;

impl Shop {
    #[idempotent(name = "method", key = id, recover = Shop, skip(self))]
    async fn shared(self: Arc<Self>, id: u64) -> Result<(), Error> {
        Ok(())
    }

    #[idempotent(name = "associated", recover = Shop)]
    async fn associated(Json(_id): Json<u64>) {}
}

#[async_trait::async_trait]
trait Shipper {
    async fn ship(&self, id: u64) -> Result<(), Error>;
}

#[async_trait::async_trait]
impl Shipper for Shop {
    #[idempotent(name = "Shop::ship", key = id, recover, skip(self))]
    async fn ship(&self, id: u64) -> Result<(), Error> {
        Ok(())
    }
}

#[tokio::main]
async fn main() {
    let error = Once::builder().build().unwrap().recovery().start().unwrap_err().to_string();
    assert!(error.matches("recovery.rs:").count() == 2 && error.contains(r#"both named "twice""#), "{error}");
}
