//! A function with `transaction` stops when it is dropped, unlike a handler.

use std::future::{pending, poll_fn};
use std::task::Poll;

use once::{Error, Once, idempotent};
use once_tests::{Ending, Kind, Tx, Work, eventually, on_stores, with_tx_type};

use super::bank::{Bank, NEEDS_NO_TRANSACTION};
use crate::millis;

on_stores! {
    cancelled_or_panicking_work_leaves_a_pool_of_one_clean: postgres, other_drivers;
    a_call_cancelled_at_any_moment_commits_both_or_neither: postgres, other_drivers;
}

#[derive(Clone, Copy)]
enum Plan {
    /// Orders this amount in a nested transaction, and returns.
    Order(i32),
    Wait,
    WaitInAStatement,
    Panic,
}

async fn follow(plan: Plan, mut tx: Tx<'_, '_>, work: &Work) -> Result<usize, Error> {
    match plan {
        Plan::Order(amount) => tx.nest(amount, Ending::Commit).await.unwrap(),
        _ => tx.insert(1).await.unwrap(),
    }
    let run = work.run().await;
    match plan {
        Plan::Order(_) => return Ok(run),
        Plan::Wait => {}
        Plan::WaitInAStatement => tx.run("SELECT pg_sleep(1)").await.unwrap(),
        Plan::Panic => std::panic::resume_unwind(Box::new(())),
    }
    pending().await
}

async fn call(kind: Kind, once: &Once, work: &Work, key: &str, plan: Plan) -> Result<usize, Error> {
    macro_rules! call {
        ($variant:ident, $type:ty) => {{
            // Two functions may not share a name, so each has its variant's.
            #[allow(non_snake_case)]
            #[idempotent(once = once, key = key, fingerprint = (), transaction = tx)]
            async fn $variant(once: &Once, tx: $type, work: &Work, key: &str, plan: Plan) -> Result<usize, Error> {
                follow(plan, Tx::$variant(tx), work).await
            }
            $variant(once, work, key, plan).await
        }};
    }
    with_tx_type!(kind, call)
}

async fn call_until_free(bank: &Bank, key: &str, plan: Plan) -> usize {
    eventually("the key is free", async || match call(bank.store.kind(), &bank.once, &bank.work, key, plan).await {
        Err(Error::InProgress) => None,
        result => Some(result.unwrap()),
    })
    .await
}

async fn cancelled_or_panicking_work_leaves_a_pool_of_one_clean(kind: Kind) {
    let bank = Bank::open(kind).await;
    for (run, plan) in (1..).zip([Plan::Wait, Plan::WaitInAStatement, Plan::Panic]) {
        let once = bank.once.clone();
        let work = bank.work.clone();
        let task = tokio::spawn(async move { call(kind, &once, &work, "k", plan).await });
        bank.work.started(run).await;
        tokio::time::sleep(millis(200)).await;
        task.abort();
        task.await.unwrap_err();
        bank.store.run_on_pool(NEEDS_NO_TRANSACTION).await;
        bank.sql.no_transaction_stays_open().await;
    }
    assert_eq!(call_until_free(&bank, "k", Plan::Order(2)).await, 4);
    assert_eq!((bank.amounts().await, bank.rows().await), (vec![2], (1, 1)));
}

async fn a_call_cancelled_at_any_moment_commits_both_or_neither(kind: Kind) {
    let bank = Bank::open(kind).await;
    for polls in 0..40 {
        let key = polls.to_string();
        let mut cancelled = Box::pin(call(kind, &bank.once, &bank.work, &key, Plan::Order(polls)));
        let mut left = polls;
        poll_fn(|context| {
            left -= 1;
            if left < 0 { Poll::Ready(()) } else { cancelled.as_mut().poll(context).map(drop) }
        })
        .await;
        drop(cancelled);
        bank.store.run_on_pool(NEEDS_NO_TRANSACTION).await;
        call_until_free(&bank, &key, Plan::Order(polls)).await;
    }
    assert_eq!(bank.amounts().await, Vec::from_iter(0..40));
}
