//! Checkouts: an order, a charge and a mail, in three steps.

mod audit;
pub mod bank;
pub mod server;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use once_tests::{Opened, PATIENCE, Sql, post};

use self::audit::Findings;
use self::server::Cart;
use crate::kills::{self, Run};
use crate::store::Store;
use crate::{Arguments, provider};

/// Returns whether the findings are as expected.
pub async fn run(arguments: &Arguments, store: Store) -> anyhow::Result<bool> {
    let mut server = store.start().await;
    let is_sql = !matches!(store, Store::Redis | Store::Cluster);
    if is_sql {
        Sql::connect(&server.url()).await.run("CREATE TABLE orders (id BIGINT, cart BIGINT)").await;
    }
    let (_provider, bank) = provider::start()?;
    let mut run = kills::run(arguments, &mut server, &["--provider", &bank.to_string()], Cart::draw).await?;

    let once = Opened::new(&server.url(), 1).await.builder().build()?;
    let mut unfinished: Vec<_> = once.unfinished().try_collect().await?;
    let started = Instant::now();
    while unfinished.iter().any(|key| key.due_in.is_some()) && started.elapsed() < PATIENCE {
        tokio::time::sleep(Duration::from_millis(100)).await;
        unfinished = once.unfinished().try_collect().await?;
    }
    let mut books: bank::Books = serde_json::from_slice(&post("/books").to(bank).await.body)?;
    if is_sql {
        books.orders =
            sqlx::query_as("SELECT id, cart FROM orders").fetch_all(&Sql::connect(&server.url()).await.0).await?;
    }
    let findings = Findings {
        finished_only_by_a_retry: retry_late(&mut run, &books).await,
        unfinished_keys: unfinished.len(),
        ..audit::audit(&books, &run.answered, arguments.rolling)?
    };
    println!("{findings:#?}");
    Ok(match arguments {
        Arguments { without_steps: true, .. } => findings.wrong_order_count > 0,
        Arguments { without_recover: true, .. } => findings.finished_only_by_a_retry > 0,
        _ => findings == Findings::default(),
    })
}

/// Retries each checkout that was sent once and has begun. Returns how many were not replays.
async fn retry_late(run: &mut Run<Cart>, books: &bank::Books) -> usize {
    let ordered: HashSet<_> = books.orders.iter().map(|(_, cart)| *cart).collect();
    let (mut abandoned, mut ran) = (0, 0);
    for (number, cart, answer) in std::mem::take(&mut run.sent_once) {
        if answer.is_none() && !ordered.contains(&cart.number) {
            continue;
        }
        let late = run.retry(number, &cart).await;
        (abandoned, ran) = (abandoned + usize::from(answer.is_none()), ran + usize::from(!late.replayed()));
        let answers = match answer {
            Some(first) => [first, late],
            None => [late, run.retry(number, &cart).await],
        };
        run.answered.push((cart, answers));
    }
    println!("{abandoned} checkouts had begun when their client gave up");
    ran
}
