//! Steps on real servers that stall, lose replies, or have no connection to spare.

use once::{Error, step_at_most_once};
use once_tests::{Kind, Opened, Server, eventually, on_stores, with_sql};

use super::{Effects, Failure, Key, refusal};
use crate::millis;

on_stores! {
    a_stall_during_a_save_loses_no_result: redis, cluster, postgres, mysql;
    a_takeover_whose_reply_is_lost_still_reads_the_journal: redis, postgres, mysql;
    a_takeover_whose_commit_lands_late_repeats_no_step: postgres, mysql;
    steps_are_saved_while_the_pool_is_full: postgres, mysql, sqlite;
}

async fn a_stall_during_a_save_loses_no_result(kind: Kind) {
    let (server, effects) = (Server::start_for_faults(kind).await, Effects::default());
    let store = Opened::new(&server.url(), 2).await;
    let key = Key::new(store.builder().store_timeout(millis(1500)).build());
    let stall = |_: &usize| server.proxies.iter().for_each(|proxy| proxy.stall());
    let first = key.run(step_at_most_once("mail", async |_| effects.add("mail").inspect(stall))).await;
    assert!(matches!(refusal(first), Error::Store(_)));
    server.proxies.iter().for_each(|proxy| proxy.heal());
    key.once.drain().await;
    assert_eq!(key.on(store.builder().build()).run(effects.at_most_once("mail")).await.unwrap(), 1);
    assert_eq!(effects.all(), ["mail"]);
}

/// Only a change of owner has this text, and its one message commits it.
const TAKEOVER: &[u8] = b"owner <>";

async fn a_takeover_whose_reply_is_lost_still_reads_the_journal(kind: Kind) {
    let (server, effects) = (Server::start_for_faults(kind).await, Effects::default());
    let key = Key::new(Opened::new(&server.url(), 2).await.builder().build());
    // The second also has Redis learn the script.
    for _ in 0..2 {
        key.fail_after(effects.step("charge")).await;
    }
    server.proxies[0].lose_reply_to(if kind == Kind::Redis { b"once:{" } else { TAKEOVER });
    assert_eq!(key.run(effects.step("charge")).await.unwrap(), 1);
    assert!(!server.proxies[0].is_armed() && effects.all() == ["charge"]);
}

const COMMIT_DELAYS: [u64; 2] = [150, 600];

async fn a_takeover_whose_commit_lands_late_repeats_no_step(kind: Kind) {
    let server = Server::start_for_faults(kind).await;
    let store = Opened::new(&server.url(), 2).await;
    for delay in COMMIT_DELAYS {
        let (key, effects) = (Key::new(store.builder().lease(millis(1500)).build()), Effects::default());
        let steps = async || effects.step("charge").await.and(effects.at_most_once("mail").await);
        key.fail_after(steps()).await;
        server.proxies[0].deliver_late(TAKEOVER, millis(delay));
        // This retry fails before its steps, which would release a key that it took for new.
        key.run(async { Err(Failure::Own) }).await.unwrap_err();
        assert_eq!(eventually("it resumes", async || key.run(steps()).await.ok()).await, 2);
        assert!(!server.proxies[0].is_armed());
        assert_eq!(effects.all(), ["charge", "mail"]);
    }
}

async fn steps_are_saved_while_the_pool_is_full(kind: Kind) {
    let (server, effects) = (Server::start(kind).await, Effects::default());
    let store = Opened::new(&server.url(), 1).await;
    let key = Key::new(store.builder().build());
    with_sql!(store, |_, pool| {
        let _only = pool.acquire().await.unwrap();
        key.fail_after(effects.at_most_once("mail")).await;
        assert_eq!(key.run(effects.at_most_once("mail")).await.unwrap(), 1);
    });
}
