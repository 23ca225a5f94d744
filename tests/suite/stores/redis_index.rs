//! Redis's index of unfinished keys, its journals, and the keys that earlier releases left.

use std::ops::Range;
use std::time::{Duration, Instant};

use once::store::{Bytes, Change, Condition, Listing, Owner, Page, RedisStore, Row, Store, Stored, Write, Written};
use once::{Fingerprint, Namespace, RecordId};
use once_tests::{Kind, Server, eventually};
use redis::aio::ConnectionLike;
use redis::cluster::ClusterClient;
use redis::{Cmd, FromRedisValue};

use crate::{HOUR, millis};

/// Runs each case on one server and on a Cluster.
macro_rules! cases {
    ($($case:ident,)*) => {$(
        mod $case {
            use once_tests::{Kind, Server, on_stores};
            use redis::cluster::ClusterClient;

            use $crate::stores::redis::connect;
            use $crate::stores::redis_index::Redis;

            on_stores! { on: redis, cluster; }

            async fn on(kind: Kind) {
                let server = Server::start(kind).await;
                if kind == Kind::Redis {
                    return super::$case(Redis::new(connect(server.ports()[0]).await, server)).await;
                }
                let client = ClusterClient::new([server.url().trim_start_matches("cluster+")]).unwrap();
                super::$case(Redis::new(client.get_async_connection().await.unwrap(), server)).await;
            }
        }
    )*};
}
pub(super) use cases;

cases! {
    the_index_follows_every_write,
    a_key_without_an_input_is_indexed_only_once_it_goes_on,
    short_work_never_touches_the_index,
    pages_list_each_key_once_whatever_their_due_times,
    stale_entries_go_with_a_listing_or_a_sweep,
    a_resent_claim_reaches_the_index,
    a_journal_lives_as_long_as_its_key_and_no_later_use_sees_it,
    an_earlier_releases_key_takes_every_write,
    an_earlier_releases_keys_are_indexed_by_migrate_or_by_the_first_listing,
    a_migration_does_not_put_back_a_due_time_that_has_just_changed,
    a_full_server_takes_every_write_but_an_insert,
    a_key_that_cannot_be_read_can_be_removed,
    listing_does_not_touch_finished_keys,
}

pub(super) const FIRST: Owner = Owner::from_bytes([b'1'; 16]);
pub(super) const SECOND: Owner = Owner::from_bytes([b'2'; 16]);
pub(super) const INDEX: &str = "once:unfinished";

pub(super) trait Connection: ConnectionLike + Clone + Send + Sync + 'static {}
impl<C: ConnectionLike + Clone + Send + Sync + 'static> Connection for C {}

pub(super) struct Redis<C> {
    pub(super) store: RedisStore<C>,
    pub(super) connection: C,
    pub(super) server: Server,
}

impl<C: Connection> Redis<C> {
    pub(super) fn new(connection: C, server: Server) -> Self {
        Self { store: RedisStore::new(connection.clone()), connection, server }
    }

    pub(super) async fn send<T: FromRedisValue>(&self, command: &Cmd) -> T {
        command.query_async(&mut self.connection.clone()).await.unwrap()
    }

    async fn write(&self, key: usize, change: Change) -> Written {
        self.store.write(&[Write::new(id(key), change)]).await.unwrap().remove(0)
    }

    pub(super) async fn applies(&self, key: usize, change: Change) -> bool {
        match self.write(key, change).await {
            Written::Applied => true,
            Written::Refused(_) => false,
            other => panic!("{other:?}"),
        }
    }

    async fn read(&self, key: usize) -> Stored {
        self.store.read(&id(key)).await.unwrap().unwrap()
    }

    pub(super) async fn list(&self) -> Vec<RecordId> {
        self.ids(Listing::default()).await
    }

    pub(super) async fn ids(&self, listing: Listing) -> Vec<RecordId> {
        self.pages(listing).await.iter().flat_map(|page| &page.keys).map(|key| key.id).collect()
    }

    pub(super) async fn pages(&self, mut listing: Listing) -> Vec<Page> {
        let mut pages = Vec::new();
        loop {
            let page = self.store.unfinished(&listing).await.unwrap();
            let next = page.next.clone();
            pages.push(page);
            let Some(next) = next else { return pages };
            listing.cursor = next;
        }
    }

    pub(super) async fn insert_all(&self, keys: Range<usize>, due_in: Duration) {
        for keys in keys.collect::<Vec<_>>().chunks(100) {
            let writes: Vec<_> = keys.iter().map(|key| Write::new(id(*key), insert(FIRST, due_in))).collect();
            assert!(self.store.write(&writes).await.unwrap().iter().all(|written| matches!(written, Written::Applied)));
        }
    }

    pub(super) async fn wait_for_entries(&self, count: usize) {
        let has_them = async || self.send::<usize>(&Cmd::zcount(INDEX, 0, "+inf")).await == count;
        eventually("the index has just these entries", async || has_them().await.then_some(())).await;
    }

    /// A key as earlier releases wrote it, with a TTL of an hour, and a journal if that has an owner.
    async fn plant_old(&self, key: usize, lease: Duration, journal_owner: Option<Owner>) {
        let value = [&b"\x01R"[..], &[b'f'; 32], FIRST.as_bytes(), b"3600000"].concat();
        self.send::<()>(&Cmd::pset_ex(name(key), value, (HOUR + lease).as_millis() as u64)).await;
        if let Some(owner) = journal_owner {
            let fields = [("owner", &owner.as_bytes()[..]), ("7", b"old")];
            self.send::<()>(&Cmd::hset_multiple(journal(key), &fields)).await;
        }
    }
}

pub(super) fn id(key: usize) -> RecordId {
    RecordId::new(Namespace::Layer, None, &key.to_string())
}

pub(super) fn name(key: usize) -> String {
    format!("once:{}", id(key))
}

fn journal(key: usize) -> String {
    format!("once:{{{}}}", name(key))
}

fn row(owner: Owner, due_in: Duration) -> Row {
    Row {
        fingerprint: Fingerprint::from_bytes([b'f'; 32]),
        owner,
        status: "status".into(),
        due_in,
        expires_in: HOUR * 9,
    }
}

pub(super) fn insert(owner: Owner, due_in: Duration) -> Change {
    Change::Insert { row: row(owner, due_in), input: "input".into() }
}

pub(super) fn take_over(due_in: Duration) -> Change {
    Change::Replace { owner: FIRST, when: Condition::Due, row: row(SECOND, due_in), record: None }
}

fn complete(owner: Owner) -> Change {
    let row = Row { status: Bytes::new(), ..row(owner, Duration::ZERO) };
    Change::Replace { owner, when: Condition::Unfinished, row, record: Some("record".into()) }
}

pub(super) fn renew(owner: Owner, due_in: Duration) -> Change {
    Change::Renew { owner, due_in, expires_in: HOUR * 20 }
}

fn append(owner: Owner, number: u32) -> Change {
    Change::Append { owner, number, entry: "new".into() }
}

async fn the_index_follows_every_write(redis: Redis<impl Connection>) {
    for key in 0..4 {
        assert!(redis.applies(key, insert(FIRST, HOUR * key as u32)).await);
    }
    assert!(!redis.applies(3, insert(SECOND, Duration::ZERO)).await);
    assert!(!redis.applies(3, renew(SECOND, Duration::ZERO)).await);
    assert_eq!(redis.list().await, [0, 1, 2, 3].map(id));
    assert!(redis.applies(0, take_over(HOUR * 5)).await && redis.applies(1, renew(FIRST, HOUR * 4)).await);
    assert_eq!(redis.list().await, [2, 3, 1, 0].map(id));
    redis.wait_for_entries(4).await;

    assert!(redis.applies(0, complete(SECOND)).await && !redis.applies(0, insert(FIRST, HOUR)).await);
    assert!(redis.applies(1, Change::Remove).await);
    // The removal of the first use's entry is still to come when the same owner claims the key again.
    assert!(
        redis.applies(2, Change::Delete { owner: FIRST, when: Condition::Unfinished }).await
            && redis.applies(2, insert(FIRST, HOUR)).await
    );
    redis.wait_for_entries(2).await;
    assert_eq!(redis.list().await, [2, 3].map(id));
}

fn insert_plain(owner: Owner, due_in: Duration) -> Change {
    Change::Insert { row: row(owner, due_in), input: Bytes::new() }
}

async fn a_key_without_an_input_is_indexed_only_once_it_goes_on(redis: Redis<impl Connection>) {
    let suspend =
        Change::Replace { owner: FIRST, when: Condition::Unfinished, row: row(FIRST, HOUR * 3), record: None };
    for (key, change) in [append(FIRST, 0), renew(FIRST, HOUR * 2), suspend].into_iter().enumerate() {
        assert!(
            redis.applies(key, insert_plain(FIRST, HOUR)).await
                && !redis.applies(key, insert_plain(SECOND, HOUR)).await
        );
        assert!(!redis.applies(key, renew(SECOND, HOUR)).await);
        assert_eq!(redis.list().await.len(), key);
        pass_ten_minutes(&redis, key).await;
        assert_is_ten_minutes(redis.read(key).await.found.age);
        assert!(redis.applies(key, change).await);
        assert_is_ten_minutes(redis.read(key).await.found.age);
    }
    assert_eq!(redis.list().await, [0, 1, 2].map(id));

    assert!(redis.applies(3, insert_plain(FIRST, millis(1))).await);
    eventually("it is taken over", async || redis.applies(3, take_over(HOUR * 4)).await.then_some(())).await;
    assert_eq!(redis.list().await, [0, 1, 2, 3].map(id));
    for (key, owner) in [FIRST, FIRST, FIRST, SECOND].into_iter().enumerate() {
        assert!(redis.applies(key, complete(owner)).await);
    }
    redis.wait_for_entries(0).await;
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn running_work_keeps_its_lease_and_steps_while_a_clusters_index_fails() {
    let server = Server::start(Kind::Cluster).await;
    let client = ClusterClient::new([server.url().trim_start_matches("cluster+")]).unwrap();
    let redis = Redis::new(client.get_async_connection().await.unwrap(), server);
    assert!(redis.applies(0, insert_plain(FIRST, HOUR)).await);
    pass_ten_minutes(&redis, 0).await;
    redis.server.tell_redis("ACL SETUSER default -zadd").await;
    for change in [renew(FIRST, HOUR * 2), append(FIRST, 0), renew(FIRST, HOUR * 3)] {
        assert!(matches!(redis.write(0, change).await, Written::Failed(_)));
    }
    let stored = redis.read(0).await;
    assert!(stored.found.row.due_in > HOUR * 2 && stored.journal.len() == 1, "{stored:?}");

    redis.server.tell_redis("ACL SETUSER default +zadd").await;
    assert!(redis.applies(0, append(FIRST, 0)).await);
    assert_eq!(redis.list().await, [id(0)]);
    assert_is_ten_minutes(redis.read(0).await.found.age);
}

async fn pass_ten_minutes(redis: &Redis<impl Connection>, key: usize) {
    redis.send::<()>(&Cmd::pexpire(name(key), (HOUR * 9 - HOUR / 6).as_millis() as i64)).await;
}

#[track_caller]
fn assert_is_ten_minutes(age: Duration) {
    assert!((HOUR / 6 - millis(1000)..HOUR / 5).contains(&age), "{age:?}");
}

async fn short_work_never_touches_the_index(redis: Redis<impl Connection>) {
    for (key, ending) in
        [complete(FIRST), Change::Delete { owner: FIRST, when: Condition::Unfinished }].into_iter().enumerate()
    {
        assert!(redis.applies(key, insert_plain(FIRST, HOUR)).await && redis.applies(key, ending).await);
    }
    assert_eq!(super::redis::calls(&redis.server, "zadd").await, 0);
}

async fn pages_list_each_key_once_whatever_their_due_times(redis: Redis<impl Connection>) {
    let writes: Vec<_> = (0..600).map(|key| Write::new(id(key), insert(FIRST, HOUR))).collect();
    redis.store.write(&writes).await.unwrap();
    for member in redis.send::<Vec<String>>(&Cmd::zrange(INDEX, 0, 299)).await {
        redis.send::<()>(&Cmd::zadd(INDEX, member, 5)).await;
    }
    let (mut listed, mut expected) = (redis.list().await, (0..600).map(id).collect::<Vec<_>>());
    listed.sort();
    expected.sort();
    assert_eq!(listed, expected);
}

async fn stale_entries_go_with_a_listing_or_a_sweep(redis: Redis<impl Connection>) {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    let plant = async |key, start: Duration| {
        redis.send::<()>(&Cmd::zadd(INDEX, format!("{}:{}", id(key), start.as_micros()), 5)).await;
    };
    assert!(redis.applies(0, insert(FIRST, HOUR)).await);
    for sweeps in [false, true] {
        plant(0, now - HOUR).await;
        plant(2, now).await;
        if sweeps {
            assert_eq!(redis.store.sweep().await.unwrap(), 0);
        } else {
            assert_eq!(redis.list().await, [id(0)]);
        }
        redis.wait_for_entries(1).await;
    }
}

async fn a_resent_claim_reaches_the_index(redis: Redis<impl Connection>) {
    redis.store.migrate().await.unwrap();
    // The store checks its permissions at its first claim, and not again for a minute.
    assert!(redis.applies(1, insert(FIRST, HOUR)).await && redis.applies(1, Change::Remove).await);
    redis.server.tell_redis("ACL SETUSER default -zadd").await;
    assert!(matches!(redis.write(0, insert(FIRST, HOUR)).await, Written::Failed(_)));
    redis.server.tell_redis("ACL SETUSER default +zadd").await;
    assert!(!redis.applies(0, insert(FIRST, HOUR)).await);
    assert_eq!(redis.list().await, [id(0)]);
}

async fn a_journal_lives_as_long_as_its_key_and_no_later_use_sees_it(redis: Redis<impl Connection>) {
    let expiry = async |name: String| redis.send::<i64>(&Cmd::pexpire_time(name)).await;
    assert!(redis.applies(0, insert(FIRST, HOUR)).await);
    for change in [append(FIRST, 1), renew(FIRST, Duration::ZERO), take_over(HOUR), append(SECOND, 2)] {
        assert!(redis.applies(0, change).await);
        assert_eq!(expiry(journal(0)).await, expiry(name(0)).await);
    }
    assert!(!redis.applies(0, Change::Delete { owner: SECOND, when: Condition::Unfinished }).await);
    let stored = redis.read(0).await;
    assert_eq!((stored.journal.len(), &stored.input[..]), (2, &b"input"[..]));

    redis.send::<()>(&Cmd::del(name(0))).await;
    assert!(redis.applies(0, insert(SECOND, HOUR)).await && redis.read(0).await.journal.is_empty());
    assert!(redis.applies(0, append(SECOND, 3)).await);
    assert_eq!(redis.read(0).await.journal, [(3, "new".into())]);
    assert!(redis.applies(0, complete(SECOND)).await);
    assert_eq!(expiry(journal(0)).await, -2);
    let value: Vec<u8> = redis.send(&Cmd::get(name(0))).await;
    assert_eq!(value, [&b"\x01C"[..], &[b'f'; 32], SECOND.as_bytes(), b"record"].concat());
}

async fn an_earlier_releases_key_takes_every_write(redis: Redis<impl Connection>) {
    let tag = async |key| redis.send::<Vec<u8>>(&Cmd::getrange(name(key), 0, 1)).await;
    redis.plant_old(0, HOUR, Some(FIRST)).await;
    let Stored { found, input, journal } = redis.read(0).await;
    assert!(!found.is_due() && found.age.is_zero() && found.row.status.is_empty() && input.is_empty());
    assert_eq!(journal, [(7, "old".into())]);
    for refused in [
        insert(SECOND, HOUR),
        take_over(HOUR),
        Change::Delete { owner: FIRST, when: Condition::Unfinished },
        append(FIRST, 7),
    ] {
        assert!(!redis.applies(0, refused).await);
        assert_eq!(tag(0).await, b"\x01R", "its owner must still be able to complete it");
    }
    let changes = [(take_over(HOUR), 0), (renew(FIRST, HOUR), 0), (append(FIRST, 8), 1)];
    for (change, added) in changes {
        for (journal_owner, kept) in [(Some(FIRST), 1), (Some(SECOND), 0), (None, 0)] {
            redis.plant_old(1, Duration::ZERO, journal_owner).await;
            assert!(redis.read(1).await.found.is_due() && redis.applies(1, change.clone()).await);
            assert_eq!((redis.read(1).await.journal.len(), tag(1).await), (kept + added, b"\x03U".into()));
            assert!(redis.applies(1, Change::Remove).await);
        }
    }
    assert!(redis.applies(0, complete(FIRST)).await && redis.read(0).await.journal.is_empty());
    redis.plant_old(2, HOUR, Some(SECOND)).await;
    assert!(redis.applies(2, Change::Delete { owner: FIRST, when: Condition::Unfinished }).await);
}

async fn an_earlier_releases_keys_are_indexed_by_migrate_or_by_the_first_listing(redis: Redis<impl Connection>) {
    for key in 0..20 {
        redis.plant_old(key, HOUR * key as u32, None).await;
    }
    redis.send::<()>(&Cmd::set(name(98), "damaged")).await;
    let _interrupted = tokio::time::timeout(Duration::ZERO, redis.store.migrate()).await;
    assert_eq!(redis.list().await, (0..20).map(id).collect::<Vec<_>>());

    redis.plant_old(20, HOUR * 20, None).await;
    assert_eq!(redis.list().await.len(), 20, "only the first listing scans");
    tokio::try_join!(redis.store.migrate(), redis.store.migrate()).unwrap();
    assert!(redis.applies(0, take_over(HOUR * 21)).await);
    redis.wait_for_entries(21).await;
    assert_eq!(redis.list().await, (1..21).chain([0]).map(id).collect::<Vec<_>>());
}

async fn a_full_server_takes_every_write_but_an_insert(redis: Redis<impl Connection>) {
    assert!(redis.applies(0, insert(FIRST, HOUR)).await);
    redis.server.tell_redis("CONFIG SET maxmemory 1").await;
    assert!(matches!(redis.write(1, insert(FIRST, HOUR)).await, Written::Failed(_)));
    assert_eq!(redis.list().await, [id(0)]);
    for change in [append(FIRST, 1), renew(FIRST, Duration::ZERO), take_over(HOUR), complete(SECOND)] {
        assert!(!redis.applies(0, insert(Owner::random(), HOUR)).await && redis.applies(0, change).await);
    }
    assert!(
        matches!(redis.write(0, insert(FIRST, HOUR)).await, Written::Refused(Some(found)) if found.record.is_some())
    );
    redis.wait_for_entries(0).await;
}

async fn a_key_that_cannot_be_read_can_be_removed(redis: Redis<impl Connection>) {
    let values = [&b""[..], b"\x01R", b"\x03U short", &[9; 80], &[&b"\x01R"[..], &[b'1'; 48], b"x"].concat()];
    for plant in values.map(|value| Cmd::set(name(0), value)).into_iter().chain([Cmd::lpush(name(0), 1)]) {
        redis.send::<()>(&plant).await;
        let is_corrupt = |error: once::store::StoreError| matches!(error.into(), once::Error::RecordUnreadable);
        for change in [insert(FIRST, HOUR), complete(FIRST)] {
            let Written::Failed(error) = redis.write(0, change).await else { panic!("it did not fail") };
            assert!(is_corrupt(error));
        }
        assert!(is_corrupt(redis.store.read(&id(0)).await.unwrap_err()));
        assert!(redis.applies(0, Change::Remove).await && !redis.applies(0, Change::Remove).await);
    }
    redis.wait_for_entries(0).await;
}

async fn listing_does_not_touch_finished_keys(redis: Redis<impl Connection>) {
    redis.store.migrate().await.unwrap();
    for (keys, change) in [(0..2100, insert(FIRST, HOUR)), (100..2100, complete(FIRST))] {
        for keys in keys.collect::<Vec<_>>().chunks(100) {
            let writes: Vec<_> = keys.iter().map(|key| Write::new(id(*key), change.clone())).collect();
            redis.store.write(&writes).await.unwrap();
        }
    }
    redis.wait_for_entries(100).await;
    redis.server.tell_redis("CONFIG RESETSTAT").await;
    let began = Instant::now();
    for id in redis.list().await {
        redis.store.read(&id).await.unwrap().unwrap();
    }
    let (took, stats) = (began.elapsed(), redis.server.tell_redis("INFO commandstats").await.concat());
    let reads = stats.split("cmdstat_getrange:calls=").skip(1).map(|rest| rest.split(',').next().unwrap());
    assert_eq!(reads.map(|calls| calls.parse::<u32>().unwrap()).sum::<u32>(), 200, "{stats}");
    assert!(!stats.contains("cmdstat_scan") && took < millis(2000), "{took:?} {stats}");
}

async fn a_migration_does_not_put_back_a_due_time_that_has_just_changed(redis: Redis<impl Connection>) {
    let mut only_due = Listing::default();
    only_due.only_due = true;
    for key in 0..200 {
        redis.insert_all(key..key + 1, HOUR).await;
        let make_due = async {
            // Each round starts the write at another point of the migration.
            for _ in 0..key % 8 {
                redis.read(key).await;
            }
            redis.applies(key, Change::Renew { owner: FIRST, due_in: Duration::ZERO, expires_in: HOUR }).await
        };
        let (migrated, is_due) = tokio::join!(redis.store.migrate(), make_due);
        assert!(migrated.is_ok() && is_due);
        assert_eq!(redis.ids(only_due.clone()).await, [id(key)]);
        assert!(redis.applies(key, Change::Remove).await);
    }
}
