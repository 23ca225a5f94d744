//! Each message to a real store in turn is cut off and delivered late, or is where its sender stops.

use std::time::Duration;

use futures_util::future::join_all;
use once::{Error, Once, Resolution};
use once_tests::{Kind, Opened, Proxy, Server, eventually, on_stores};

use super::transactions::{order, orders_table};
use super::{Effects, Failure, Key, Outcome};
use crate::millis;

on_stores! {
    no_message_that_is_cut_or_late_repeats_a_step_or_changes_an_answer: redis, postgres, mysql;
    an_instance_that_stops_at_any_message_is_taken_over_after_its_lease: postgres, mysql;
}

const LEASE: Duration = millis(1000);

/// An instance behind a proxy of its own.
async fn proxied(server: &Server) -> (Opened, Once, Proxy) {
    let proxy = Proxy::to(server.address()).await;
    let store = Opened::new(&server.url().replace(&server.address().to_string(), &proxy.address.to_string()), 2).await;
    let once = store.builder().lease(LEASE).build().unwrap();
    (store, once, proxy)
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Call {
    /// A claim, appends and a completion.
    FirstAttempt,
    /// A takeover, appends and a completion.
    Retry,
    /// A takeover and a suspension. If it were taken for a first attempt, it would free the key.
    RetryThatFails,
    Resolve,
    ResolveStep,
}

async fn no_message_that_is_cut_or_late_repeats_a_step_or_changes_an_answer(kind: Kind) {
    let server = Server::start(kind).await;
    let calls = [Call::FirstAttempt, Call::Retry, Call::RetryThatFails, Call::Resolve, Call::ResolveStep];
    join_all(calls.map(|call| cut_each_message(&server, call))).await;
}

async fn cut_each_message(server: &Server, call: Call) {
    let (_, once, proxy) = proxied(server).await;
    for (message, delay) in (0..).flat_map(|message| [0, 150].map(|delay| (message, millis(delay)))) {
        let (key, effects) = (Key::new(Ok(once.clone())), Effects::default());
        let work = async || Outcome::Ok(effects.step("charge").await? * 10 + effects.at_most_once("mail").await?);
        if call != Call::FirstAttempt {
            key.fail_after(effects.step("charge")).await;
        }
        proxy.deliver_nth_late(message, delay);
        let answer = match call {
            Call::FirstAttempt | Call::Retry => key.run(work()).await.ok(),
            Call::RetryThatFails => key.run(async { Err(Failure::Own) }).await.ok(),
            Call::Resolve => once.resolve(key.id, Resolution::value(&7)).await.ok().map(|()| 7),
            Call::ResolveStep => once.resolve_step(key.id, "charge", Resolution::value(&5)).await.ok().map(|()| 52),
        };
        let was_cut = !proxy.disarm();
        // The late message meets the retries, and more follow it.
        let finished = eventually("it finishes", async || key.run(work()).await.ok()).await;
        tokio::time::sleep(delay * 2).await;
        let context = format!("{call:?}, message {message}, {delay:?} late: {answer:?} {finished} {:?}", effects.all());
        assert!(answer.is_none_or(|answer| answer == finished), "{context}");
        assert_eq!(eventually("it replays", async || key.run(work()).await.ok()).await, finished, "{context}");
        assert_eq!(effects.all(), ["charge", "mail"][..if finished == 7 { 1 } else { 2 }], "{context}");
        if !was_cut {
            return assert!(message >= 2, "{context}");
        }
    }
}

async fn an_instance_that_stops_at_any_message_is_taken_over_after_its_lease(kind: Kind) {
    let server = Server::start(kind).await;
    let (direct, orders) = (Opened::new(&server.url(), 2).await, orders_table(&server).await);
    let other = direct.builder().build();
    let (store, once, proxy) = proxied(&server).await;
    for message in 0.. {
        let (key, effects) = (Key::new(Ok(once.clone())), Effects::default());
        key.fail_after(effects.step("charge")).await;
        let work = async |store| effects.step("charge").await.and(order(store, "order", async { Ok(7) }).await);
        proxy.stall_at_nth(message);
        let mut stopped = Box::pin(key.run(work(&store)));
        let result = tokio::select! {
            result = &mut stopped => Some(result),
            () = eventually("it has stopped", async || (!proxy.is_armed()).then_some(())) => None,
        };
        let was_stopped = !proxy.disarm();
        let heir = key.on(other.clone());
        assert_eq!(eventually("another instance finishes", async || heir.run(work(&direct)).await.ok()).await, 7);
        proxy.heal();
        let late = if let Some(result) = result { result } else { stopped.await };
        assert!(
            matches!(late, Ok(7) | Err(Failure::Once(Error::InProgress | Error::Commit(_) | Error::Store(_)))),
            "{late:?}"
        );
        once.drain().await;
        assert_eq!((orders().await, effects.all().len()), (message as i64 + 1, 1), "stopped at {message}");
        if !was_stopped {
            return assert!(message > 6);
        }
    }
}
