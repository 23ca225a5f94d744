//! Paging through Redis's index: its bounds, and its cost.

use std::time::Duration;

use once::store::{Bytes, Change, Listing, Store, Write};
use once_tests::{Kind, Opened, Server, on_stores};
use redis::Cmd;

use super::redis::{calls, tell};
use super::redis_index::{Connection, FIRST, INDEX, Redis, cases, id, insert, name};
use crate::HOUR;

cases! {
    max_overdue_and_the_cursor_both_bound_a_listing,
    pages_stay_small_when_all_keys_are_due_at_one_time,
    a_page_takes_a_few_scripts_however_many_keys_it_has,
    damaged_keys_and_entries_hide_no_others,
}

on_stores! {
    a_listing_has_the_keys_of_a_slot_that_moves: cluster;
}

fn listing(cursor: &Bytes, only_due: bool, max_overdue: Option<Duration>) -> Listing {
    let mut listing = Listing::default();
    listing.cursor = cursor.clone();
    listing.only_due = only_due;
    listing.max_overdue = max_overdue;
    listing
}

async fn members(redis: &Redis<impl Connection>) -> Vec<String> {
    redis.send(&Cmd::zrangebyscore(INDEX, 0, "+inf")).await
}

async fn max_overdue_and_the_cursor_both_bound_a_listing(redis: Redis<impl Connection>) {
    redis.store.migrate().await.unwrap();
    for (key, hours) in [1, 2, 3, 6, 5 + 30 * 24].into_iter().enumerate() {
        assert!(redis.applies(key, insert(FIRST, HOUR * hours)).await);
    }
    // The first three are now overdue by four, three and two hours.
    for member in members(&redis).await {
        redis.send::<()>(&Cmd::zincr(INDEX, member, -5 * HOUR.as_millis() as i64)).await;
    }
    let all = redis.store.unfinished(&Listing::default()).await.unwrap().keys;
    let start = Bytes::new();
    for (cursor, only_due, max_overdue, expected) in [
        (&start, true, None, 0..3),
        (&start, true, Some(Duration::MAX), 0..3),
        (&start, true, Some(HOUR * 7 / 2), 1..3),
        (&start, true, Some(HOUR), 0..0),
        (&start, false, Some(Duration::ZERO), 3..5),
        (&all[0].cursor, false, Some(HOUR * 5 / 2), 2..5),
        (&all[2].cursor, false, Some(HOUR * 9), 3..5),
        (&all[3].cursor, true, None, 0..0),
    ] {
        let listed = redis.ids(listing(cursor, only_due, max_overdue)).await;
        assert_eq!(listed, expected.map(id).collect::<Vec<_>>(), "{only_due} {max_overdue:?}");
    }
}

async fn pages_stay_small_when_all_keys_are_due_at_one_time(redis: Redis<impl Connection>) {
    redis.store.migrate().await.unwrap();
    redis.insert_all(0..1500, HOUR).await;
    let tied: Vec<_> = members(&redis).await.into_iter().map(|member| (5, member)).collect();
    redis.send::<()>(&Cmd::zadd_multiple(INDEX, &tied)).await;
    let mut keys: Vec<_> = (0..1500).collect();
    keys.sort_by_key(|key| id(*key).to_string());
    let expected: Vec<_> = keys.iter().copied().map(id).collect();

    let pages = redis.pages(Listing::default()).await;
    assert!(pages.iter().all(|page| page.keys.len() <= 256));
    let listed: Vec<_> = pages.iter().flat_map(|page| &page.keys).collect();
    assert_eq!(listed.iter().map(|key| key.id).collect::<Vec<_>>(), expected);

    // A cursor outlasts its own key, and those before it.
    for key in &keys[690..=700] {
        assert!(redis.applies(*key, Change::Remove).await);
    }
    redis.wait_for_entries(1489).await;
    assert_eq!(redis.ids(listing(&listed[700].cursor, true, None)).await, expected[701..]);
}

async fn a_page_takes_a_few_scripts_however_many_keys_it_has(redis: Redis<impl Connection>) {
    redis.insert_all(0..1000, Duration::ZERO).await;
    // The servers learn the scripts.
    redis.list().await;
    redis.server.tell_redis("CONFIG RESETSTAT").await;
    let pages = redis.pages(Listing::default()).await;
    assert_eq!(pages.iter().flat_map(|page| &page.keys).filter(|key| key.found.is_some()).count(), 1000);
    let scripts = calls(&redis.server, "eval").await;
    assert!(scripts <= pages.len() * (1 + redis.server.ports().len()), "{scripts}");
}

async fn damaged_keys_and_entries_hide_no_others(redis: Redis<impl Connection>) {
    redis.store.migrate().await.unwrap();
    redis.insert_all(0..20, HOUR).await;
    redis.send::<()>(&Cmd::set(name(0), "damaged")).await;
    redis.send::<()>(&Cmd::del(name(1))).await;
    redis.send::<()>(&Cmd::lpush(name(1), 1)).await;
    let foreign: Vec<_> = (0..300_u16).map(|number| (5, [&[0xff][..], &number.to_be_bytes()].concat())).collect();
    redis.send::<()>(&Cmd::zadd_multiple(INDEX, &foreign)).await;
    let listed: Vec<_> = redis.pages(Listing::default()).await.into_iter().flat_map(|page| page.keys).collect();
    assert_eq!(listed.len(), 20);
    assert!(listed.iter().all(|key| key.found.is_none() == [id(0), id(1)].contains(&key.id)));
}

async fn a_listing_has_the_keys_of_a_slot_that_moves(kind: Kind) {
    let server = Server::start(kind).await;
    let Opened::Cluster(store) = Opened::new(&server.url(), 1).await else { unreachable!() };
    for key in 0..12 {
        store.write(&[Write::new(id(key), insert(FIRST, HOUR + HOUR / 60 * key as u32))]).await.unwrap();
    }
    let assert_all_are_read = async || {
        let listed = store.unfinished(&Listing::default()).await.unwrap().keys;
        assert_eq!(listed.iter().filter(|key| key.found.is_some()).count(), 12);
    };
    assert_all_are_read().await;
    // The first key of a page chooses its script's server, and the last does not.
    for key in [name(0), name(11)] {
        let ports = server.ports();
        let slot: usize = tell(ports[0], &format!("CLUSTER KEYSLOT {key}")).await;
        let node = [5461, 10923].partition_point(|first| *first <= slot);
        let from = ports[node];
        let to = ports[(node + 1) % 3];
        let from_id: String = tell(from, "CLUSTER MYID").await;
        let to_id: String = tell(to, "CLUSTER MYID").await;
        for (port, command) in [
            (to, format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")),
            (from, format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")),
            (from, format!("MIGRATE 127.0.0.1 {to} {key} 0 5000")),
            (to, format!("CLUSTER SETSLOT {slot} NODE {to_id}")),
        ] {
            tell::<()>(port, &command).await;
            assert_all_are_read().await;
        }
    }
}
