#![deny(warnings, clippy::pedantic)]

use std::fmt::Display;

use ::once::{Error, idempotent};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Must not be mistaken for the crate.
mod once {}

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

async fn pause() {
    tokio::task::yield_now().await;
}

#[derive(Serialize)]
struct Shop<T>(T);

impl<T: Serialize + DeserializeOwned + Clone> Shop<T> {
    #[idempotent(key = id, name = "by_reference")]
    async fn by_reference(&self, id: u8) -> Result<T, Error> {
        pause().await;
        Ok(self.0.clone())
    }

    #[idempotent(key = id, name = "by_mutable_reference", skip(self))]
    async fn by_mutable_reference(&mut self, id: u8, value: T) -> Outcome<()> {
        pause().await;
        self.0 = value;
        Ok(())
    }

    #[idempotent(key = "only", name = "associated")]
    async fn associated(shop: Self) -> anyhow::Result<T> {
        let Self(value) = shop;
        pause().await;
        Ok(value)
    }
}

#[idempotent(key = format_args!("{a}/{b}"), ttl = "1h 30m", lease = "90s", wait = "off")]
async fn generic<'a, A>(a: &'a A, b: impl Display + Serialize, (left, mut right): (&'a str, u8), _: bool) -> Outcome<u8>
where
    A: Display + Serialize + ?Sized,
{
    pause().await;
    if left.is_empty() {
        return Ok(0);
    }
    right += left.parse::<u8>()?;
    Ok(right)
}

#[tracing::instrument]
#[idempotent(key = id)]
async fn instrumented_above(id: u8) -> Result<u8, Error> {
    pause().await;
    Ok(id)
}

#[idempotent(key = r#type)]
#[tracing::instrument(err)]
async fn instrumented_below(r#type: u8) -> Result<u8, Error> {
    Ok(r#type)
}

#[async_trait::async_trait]
trait Boxed {
    async fn run(&self, id: &str) -> Result<u8, Error>;
}

#[async_trait::async_trait]
impl Boxed for Shop<u8> {
    #[idempotent(key = id, name = "boxed")]
    async fn run(&self, id: &str) -> Result<u8, Error> {
        Ok(self.0)
    }
}

trait Native {
    fn go(&self, id: u8) -> impl Future<Output = Result<u8, Error>> + Send;
}

impl Native for Shop<u8> {
    #[idempotent(key = id, name = "native")]
    async fn go(&self, id: u8) -> Result<u8, Error> {
        Ok(self.0)
    }
}

mod renamed {
    use ::once as retries;

    #[retries::idempotent(key = id, crate = retries)]
    pub(super) async fn call(id: u8) -> Result<u8, retries::Error> {
        super::pause().await;
        Ok(id)
    }
}

#[idempotent(key = id, skip(make))]
async fn fixed_by_a_bound<M, F, const N: usize>(id: u8, make: M, _: [u8; N]) -> Outcome<u8>
where
    M: FnOnce(u8) -> F,
    F: Future<Output = u8>,
{
    Ok(make(id).await)
}

#[idempotent(key = id, detach)]
async fn detached(id: &'static str, mut list: Vec<u8>) -> Result<u8, ::once::BoxError> {
    ::once::step("pop", async |_| list.pop().ok_or_else(|| id.into())).await
}

async fn call_all() -> Outcome<()> {
    fixed_by_a_bound(1, async |id| id, [0; 2]).await?;
    detached("a", vec![1]).await.unwrap();
    let mut shop = Shop(1);
    shop.by_mutable_reference(1, 2).await?;
    let results = [shop.by_reference(1).await?, shop.run("a").await?, shop.go(1).await?, Shop::associated(shop).await?];
    assert_eq!(results, [2; 4]);
    assert_eq!(generic("a", 1, ("2", 3), true).await?, 5);
    assert_eq!([instrumented_above(1).await?, instrumented_below(1).await?, renamed::call(1).await?], [1; 3]);
    Ok(())
}

#[tokio::main]
async fn main() -> Outcome<()> {
    tokio::spawn(call_all()).await?
}
