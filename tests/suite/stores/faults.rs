//! Two real processes, and a store that misbehaves.

use std::time::Instant;

use futures_util::future::join_all;
use once::{Namespace, RecordId};
use once_tests::{Kind, Proxy, Sql, on_stores, post};

use crate::pair::{LEASE, Pair, Setup, settled};

const IN_PROGRESS: &str = "idempotency_in_progress";
const UNAVAILABLE: &str = "idempotency_store_unavailable";

on_stores! {
    a_burst_across_both_runs_once: redis, cluster, postgres, mysql, sqlite;
    a_waiter_gets_the_other_processs_result: redis, cluster, postgres, mysql, sqlite;
    a_killed_owners_key_is_free_after_its_lease: redis, cluster, postgres, mysql, sqlite;
    a_killed_owners_key_is_held_under_hold: redis, cluster, postgres, mysql, sqlite;
    a_paused_owner_cannot_overwrite_its_heir: redis, cluster, postgres, mysql, sqlite;
    a_paused_owner_still_completes_a_held_key: redis, cluster, postgres, mysql, sqlite;
    a_stalled_store_gives_503_and_service_resumes: redis, cluster, postgres, mysql, sqlite;
    a_store_cut_off_after_the_side_effect_gets_the_record_later: redis, cluster, postgres, mysql, sqlite;
    a_restarted_store_keeps_its_keys: redis, cluster, postgres, mysql;
    a_lost_reply_neither_sticks_nor_runs_again: redis, cluster, postgres, mysql;
    an_exhausted_pool_costs_neither_the_lease_nor_other_keys: postgres, mysql, sqlite;
    a_flushed_script_cache_goes_unnoticed: redis, cluster;
    a_running_key_that_the_store_lost_is_still_recorded: redis, cluster;
    a_corrupt_record_is_a_500: redis, cluster, postgres, mysql, sqlite;
}

async fn a_burst_across_both_runs_once(kind: Kind) {
    let pair = Pair::start(kind, Setup::CALM).await;
    for (runs, key) in (1..).zip(["Ab", "ab", "ab!"]) {
        let answers =
            join_all([pair.a, pair.b].repeat(50).into_iter().map(|address| post("/work").key(key).spawn(address)))
                .await;
        let result = post("/work").key(key).to(pair.b).await;
        for answer in answers.into_iter().map(Result::unwrap) {
            assert!(answer.status == 409 || answer.body == result.body, "{answer:?}");
        }
        assert_eq!(pair.count("run"), runs);
        for address in [pair.a, pair.b] {
            post("/work").key(key).body("other").to(address).await.assert_problem(422, "idempotency_key_conflict");
        }
    }
}

async fn a_waiter_gets_the_other_processs_result(kind: Kind) {
    let pair = Pair::start(kind, Setup::SHORT_LEASE).await;
    let first = pair.begin_on_a("/patient").await;
    let waiter = post("/patient").key("k").spawn(pair.b);
    // The waiter would take the key over if the lease were not renewed.
    tokio::time::sleep(LEASE * 2).await;
    let first = pair.finish_on_a(first).await;
    waiter.await.unwrap().assert_replay(first.text());
    assert_eq!(pair.count("run"), 1);
}

async fn a_killed_owners_key_is_free_after_its_lease(kind: Kind) {
    let mut pair = Pair::start(kind, Setup::SHORT_LEASE).await;
    pair.begin_on_a("/work").await;
    pair.process_a.kill();
    let second = settled(pair.b, "k").await;
    settled(pair.b, "k").await.assert_replay(second.text());
    assert_eq!((pair.count("run"), pair.count("takeover")), (2, 1));
}

async fn a_killed_owners_key_is_held_under_hold(kind: Kind) {
    let mut pair = Pair::start(kind, Setup { hold: true, ..Setup::SHORT_LEASE }).await;
    pair.begin_on_a("/work").await;
    pair.process_a.kill();
    settled(pair.b, "k").await.assert_problem(500, "idempotency_outcome_unknown");
    assert_eq!(pair.count("run"), 1);
}

async fn a_paused_owner_cannot_overwrite_its_heir(kind: Kind) {
    let pair = Pair::start(kind, Setup::SHORT_LEASE).await;
    let first = pair.begin_on_a("/work").await;
    pair.process_a.pause();
    let heir = settled(pair.b, "k").await;
    pair.process_a.resume();
    pair.finish_on_a(first).await;
    settled(pair.a, "k").await.assert_replay(heir.text());
    assert_eq!([pair.count("run"), pair.count("takeover"), pair.count("lease_lost")], [2, 1, 1]);
}

async fn a_paused_owner_still_completes_a_held_key(kind: Kind) {
    let pair = Pair::start(kind, Setup { hold: true, ..Setup::SHORT_LEASE }).await;
    let first = pair.begin_on_a("/work").await;
    pair.process_a.pause();
    settled(pair.b, "k").await.assert_problem(500, "idempotency_outcome_unknown");
    pair.process_a.resume();
    let first = pair.finish_on_a(first).await;
    settled(pair.b, "k").await.assert_replay(first.text());
    assert_eq!(pair.count("run"), 1);
}

/// Makes the store unusable while `during` runs. SQLite has no network, so another writer holds it.
async fn outage<T>(pair: &Pair, fault: fn(&Proxy), during: impl Future<Output = T>) -> T {
    let mut writer = None;
    if pair.server.proxies.is_empty() {
        writer = Some(Sql::connect(&pair.server.url()).await.0.begin_with("BEGIN IMMEDIATE").await.unwrap());
    }
    pair.server.proxies.iter().for_each(fault);
    let result = during.await;
    pair.server.proxies.iter().for_each(Proxy::heal);
    drop(writer);
    result
}

async fn a_stalled_store_gives_503_and_service_resumes(kind: Kind) {
    let pair = Pair::start(kind, Setup::SHORT_TIMEOUT).await;
    for (runs, (key, fault)) in (1..).zip([("stalled", Proxy::stall as fn(&Proxy)), ("cut", Proxy::cut)]) {
        outage(&pair, fault, post("/work").key(key).to(pair.a)).await.assert_problem(503, UNAVAILABLE);
        assert_eq!(pair.count("run"), runs - 1);
        // The claim may land late. Its lease is an hour, so only a release lets this through.
        let result = settled(pair.b, key).await;
        settled(pair.a, key).await.assert_replay(result.text());
        assert_eq!(pair.count("run"), runs);
    }
}

async fn a_store_cut_off_after_the_side_effect_gets_the_record_later(kind: Kind) {
    let pair = Pair::start(kind, Setup::SHORT_TIMEOUT).await;
    let first = pair.begin_on_a("/work").await;
    let first = outage(&pair, Proxy::cut, pair.finish_on_a(first)).await;
    settled(pair.b, "k").await.assert_replay(first.text());
    assert_eq!((pair.count("run"), pair.count("completion_failed")), (1, 1));
}

async fn a_restarted_store_keeps_its_keys(kind: Kind) {
    let mut pair = Pair::start(kind, Setup::SHORT_TIMEOUT).await;
    let running = pair.begin_on_a("/work").await;
    let completed = settled(pair.a, "before").await;
    // An answer can come before its record, if the store was slow.
    settled(pair.b, "before").await.assert_replay(completed.text());
    pair.server.crash();
    post("/work").key("during").to(pair.b).await.assert_problem(503, UNAVAILABLE);
    let running = pair.finish_on_a(running).await;
    pair.server.restart().await;

    settled(pair.b, "before").await.assert_replay(completed.text());
    settled(pair.b, "k").await.assert_replay(running.text());
    assert_eq!((settled(pair.a, "during").await.status, pair.count("run")), (200, 3));
}

async fn a_lost_reply_neither_sticks_nor_runs_again(kind: Kind) {
    let pair = Pair::start(kind, Setup::SHORT_TIMEOUT).await;
    let is_redis = matches!(kind, Kind::Redis | Kind::Cluster);
    let id = RecordId::new(Namespace::Handlers, None, "claim");
    let fingerprint = once::Fingerprint::of_request(&"POST".parse().unwrap(), &"/work".parse().unwrap(), None, b"");
    // Only the write that claims holds the fingerprint, and only the one that completes holds the result.
    let claim = if is_redis { id.to_string().into_bytes() } else { fingerprint.as_bytes().to_vec() };
    for (runs, (key, marker)) in (1..).zip([("claim", &claim[..]), ("complete", b"result ")]) {
        pair.server.proxies.iter().for_each(|proxy| proxy.lose_reply_to(marker));
        let first = post("/work").key(key).to(pair.a).await;
        assert!(pair.server.proxies.iter().any(|proxy| !proxy.is_armed()));
        post("/drain").to(pair.a).await;

        let retry = settled(pair.b, key).await;
        assert!(retry.status == 200 && (first.status == 503 || first.body == retry.body), "{first:?} {retry:?}");
        assert_eq!((pair.count("run"), pair.count("lease_lost")), (runs, 0));
    }
}

async fn an_exhausted_pool_costs_neither_the_lease_nor_other_keys(kind: Kind) {
    let pair = Pair::start(kind, Setup { lease: LEASE, ..Setup::SHORT_TIMEOUT }).await;
    let first = pair.begin_on_a("/greedy").await;
    let started = Instant::now();
    while started.elapsed() < LEASE * 3 {
        assert_eq!(post("/work").key("other").to(pair.a).await.status, 200);
        post("/greedy").key("k").to(pair.b).await.assert_problem(409, IN_PROGRESS);
    }
    let first = pair.finish_on_a(first).await;
    post("/drain").to(pair.a).await;
    post("/greedy").key("k").to(pair.b).await.assert_replay(first.text());
    assert_eq!(pair.count("run"), 2);
}

async fn a_flushed_script_cache_goes_unnoticed(kind: Kind) {
    let pair = Pair::start(kind, Setup::CALM).await;
    let first = pair.begin_on_a("/work").await;
    for _ in 0..2 {
        post("/work").key("k").to(pair.b).await.assert_problem(409, IN_PROGRESS);
        assert!(pair.server.tell_redis("SCRIPT FLUSH").await.iter().all(|reply| reply == "+OK\r\n"));
    }
    let first = pair.finish_on_a(first).await;
    post("/work").key("k").to(pair.b).await.assert_replay(first.text());
    assert_eq!(pair.count("completion_failed"), 0);
}

async fn a_running_key_that_the_store_lost_is_still_recorded(kind: Kind) {
    let pair = Pair::start(kind, Setup::CALM).await;
    let first = pair.begin_on_a("/work").await;
    pair.server.tell_redis("FLUSHALL").await;
    let first = pair.finish_on_a(first).await;
    post("/work").key("k").to(pair.b).await.assert_replay(first.text());
    assert_eq!(pair.count("lease_lost"), 1);
}

async fn a_corrupt_record_is_a_500(kind: Kind) {
    let pair = Pair::start(kind, Setup::CALM).await;
    settled(pair.a, "k").await;
    let key = format!("once:{}", RecordId::new(Namespace::Handlers, None, "k"));
    let damage = match kind {
        Kind::Redis | Kind::Cluster => {
            vec![format!("SETRANGE {key} 110 X"), format!("SET {key} short"), format!("DEL {key}\r\nLPUSH {key} list")]
        }
        _ => vec![
            "UPDATE once_records SET record = fingerprint".to_owned(),
            "UPDATE once_records SET record = ''".to_owned(),
        ],
    };
    for command in damage {
        match kind {
            Kind::Redis | Kind::Cluster => drop(pair.server.tell_redis(&command).await),
            _ => Sql::connect(&pair.server.url()).await.run(&command).await,
        }
        post("/work").key("k").to(pair.b).await.assert_problem(500, "idempotency_record_unreadable");
    }
    assert_eq!(pair.count("run"), 1);
}
