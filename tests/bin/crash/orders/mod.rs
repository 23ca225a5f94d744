//! Orders, which are nested work: a charge, a call to the guarded function `ship`, and a refund if that call fails.

mod audit;
mod order;
pub mod server;
pub mod services;

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use futures_util::TryStreamExt;
use once::Once;
use once::admin::KeyReport;
use once_tests::{Opened, PATIENCE, post};

use self::audit::{Answers, Evidence, Findings};
use self::order::Order;
use self::services::Books;
use crate::kills::{self, Run};
use crate::store::Store;
use crate::{Arguments, provider};

/// The longest that recovery waits between two attempts.
const LONGEST_BACKOFF: Duration = Duration::from_secs(5 * 60);
/// How many listings in a row must show that recovery owes nothing.
const QUIET_LISTINGS: usize = 5;

/// Returns whether the findings are as expected.
pub async fn run(arguments: &Arguments, store: Store) -> anyhow::Result<bool> {
    let mut server = store.start().await;
    let (_provider, provider) = provider::start()?;
    let draw = if arguments.ship_without_recover { Order::draw_without_lost_answers } else { Order::draw };
    let mut run = kills::run(arguments, &mut server, &["--provider", &provider.to_string()], draw).await?;

    let once = Opened::new(&server.url(), 1).await.builder().build()?;
    let unfinished = wait_for_recovery(&once).await?;
    let books = read_books(provider).await?;
    let answers = retry_late(&mut run, &books, &unfinished).await;
    let evidence = Evidence { books, books_after_retries: read_books(provider).await?, unfinished, answers };

    evidence.print_totals();
    let findings = evidence.audit(arguments.ship_without_recover);
    println!("{findings:#?}");
    evidence.check_coverage()?;
    Ok(findings == Findings::default())
}

/// Waits until recovery owes no order and no `ship`, which can outlast its order. Returns the keys that are left.
///
/// One listing is not enough: it may miss a key that changes meanwhile, or a `ship` that begins while it is read.
async fn wait_for_recovery(once: &Once) -> anyhow::Result<Vec<KeyReport>> {
    let started = Instant::now();
    let mut quiet_listings = 0;
    loop {
        let unfinished: Vec<_> = once.unfinished().try_collect().await?;
        let is_owed = unfinished.iter().any(|key| key.due_in.is_some() || key.overdue_by.is_some());
        quiet_listings = if is_owed { 0 } else { quiet_listings + 1 };
        if quiet_listings == QUIET_LISTINGS || started.elapsed() > LONGEST_BACKOFF + PATIENCE {
            println!("waited {:.0?} for recovery", started.elapsed());
            return Ok(unfinished);
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

async fn read_books(provider: SocketAddr) -> anyhow::Result<Books> {
    Ok(serde_json::from_slice(&post("/accounts").to(provider).await.body)?)
}

/// Retries each order that has begun. One whose key is left is a fault already, and its retry might never be answered.
async fn retry_late(run: &mut Run<Order>, books: &Books, unfinished: &[KeyReport]) -> Vec<Answers> {
    let unfinished: HashSet<_> = unfinished.iter().map(|key| key.id).collect();
    let mut answers = Vec::new();
    for (number, order, first) in std::mem::take(&mut run.sent_once) {
        if first.is_none() && !books.contains_key(&number) {
            continue;
        }
        let is_unfinished = unfinished.contains(&server::record_of_order(number));
        let late = if is_unfinished { None } else { Some(run.retry(number, &order).await) };
        answers.push(Answers { number, first, late });
    }
    answers
}
