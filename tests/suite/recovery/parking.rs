//! However a key is parked, that is reported, and no search has to pass it again.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use once::observe::{Backlog, Event};
use once::store::{Capabilities, Finding, Listed, Listing, Page, Store, StoreError, Stored, Write, Written};
use once::store::{ManualClock, MemoryStore};
use once::{Error, Once, OnceBuilder, RecordId, Status};
use once_tests::{AnyStore, Events, on_every_store};
use tokio::runtime::Handle;
use tokio::time::sleep;

use super::{Job, Shop, on_a_manual_clock};
use crate::HOUR;
use crate::steps::{Failure, Key, refusal};

const SECOND: Duration = Duration::from_secs(1);

on_every_store! {
    a_death_in_the_last_attempt_is_reported_once,
}

async fn a_death_in_the_last_attempt_is_reported_once(store: &AnyStore) {
    let (job, events) = (Job::checkout(), Events::default());
    job.die_on(store.builder().max_attempts(1)).await;
    let heir = job.started_on(store.builder().observer(events.clone()));
    store.lapse(heir.id).await;
    events.seen("parked", 1).await;
    heir.once.shutdown().await;

    let other = job.on(store.builder().observer(events.clone()));
    other.assert_parked("max_attempts", 1).await;
    assert!(matches!(refusal(other.call().await), Error::OutcomeUnknown));
    let backlog = other.once.backlog().await.unwrap();
    assert_eq!((events.count("parked"), backlog.parked, backlog.due), (1, 1, 0));
    assert!(other.report().await.expires_in.unwrap() > HOUR * 24 * 29);

    other.once.retry(other.id).await.unwrap();
    assert_eq!((other.run_due().await, other.status().await, job.effects().len()), (1, Status::Complete(2), 2));
}

#[tokio::test]
async fn the_tenth_death_is_reported() {
    let ((builder, clock, _), events) = (on_a_manual_clock(), Events::default());
    let job = Job::new(async |Shop { gate, .. }, _| {
        gate.run().await;
        std::panic::resume_unwind(Box::new(()))
    });
    job.die_on(builder()).await;
    let heir = job.on(builder().observer(events.clone()));
    for _ in 0..12 {
        clock.advance(HOUR);
        heir.run_due().await;
    }
    heir.assert_parked("keeps_dying", 10).await;
    assert_eq!(events.count("parked"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_time_has_parked_is_reported_by_recovery_or_by_its_retry() {
    for has_recovery in [true, false] {
        let ((builder, clock, _), events) = (on_a_manual_clock(), Events::default());
        let key = Key::new(builder().runtime(Handle::current()).observer(events.clone()).build());
        if has_recovery {
            super::fronts::provide_all(&key.once).start().unwrap();
        }
        key.fail_after(once::step("a", async |_| Ok(1))).await;
        clock.advance(HOUR * 25);
        sleep(SECOND * 70).await;
        assert_eq!(events.count("parked"), usize::from(has_recovery));
        for _ in 0..2 {
            assert!(matches!(refusal(key.run(async { Ok(1) }).await), Error::OutcomeUnknown));
        }
        assert_eq!(events.count("parked"), 1);
    }
}

#[tokio::test]
async fn an_owner_that_was_only_slow_still_completes_a_key_that_was_parked_meanwhile() {
    let ((builder, clock, _), job) = (on_a_manual_clock(), Job::checkout());
    let [slow, other] = [(); 2].map(|()| job.on(builder().max_attempts(1)));
    job.shop.gate.hold();
    let meanwhile = async {
        job.shop.gate.started(1).await;
        clock.advance(HOUR);
        other.assert_parked("max_attempts", 1).await;
        job.shop.gate.open();
    };
    assert_eq!(tokio::join!(slow.call(), meanwhile).0.unwrap(), 2);
    assert_eq!((other.status().await, job.effects().len()), (Status::Complete(2), 2));
}

/// A store that lists in pages of 50, as the shared ones do, and counts the keys that it lists.
#[derive(Clone)]
struct Paged {
    inner: MemoryStore,
    clock: ManualClock,
    now: Arc<std::sync::Mutex<Duration>>,
    listed: Arc<AtomicUsize>,
    /// How many listings have had no `max_overdue`.
    unbounded: Arc<AtomicUsize>,
}

impl Paged {
    fn new() -> Self {
        let clock = ManualClock::new();
        Self {
            inner: MemoryStore::builder().clock(clock.clone()).build(),
            clock,
            now: Arc::default(),
            listed: Arc::default(),
            unbounded: Arc::default(),
        }
    }

    fn builder(&self) -> OnceBuilder {
        Once::builder().store(self.clone()).runtime(Handle::current())
    }

    fn advance(&self, by: Duration) {
        self.clock.advance(by);
        *self.now.lock().unwrap() += by;
    }

    /// Moves both clocks on. Returns how many keys were listed meanwhile.
    async fn wait(&self, seconds: u32) -> usize {
        let before = self.listed.load(Relaxed);
        for _ in 0..seconds {
            self.advance(SECOND);
            sleep(SECOND).await;
        }
        self.listed.load(Relaxed) - before
    }
}

impl Store for Paged {
    async fn unfinished(&self, listing: &Listing) -> Result<Page, StoreError> {
        self.unbounded.fetch_add(listing.max_overdue.is_none().into(), Relaxed);
        let now = *self.now.lock().unwrap();
        let mut keys: Vec<Listed> = self.inner.unfinished(listing).await?.keys;
        keys.retain_mut(|key| {
            let found = key.found.as_ref().unwrap();
            let due_at = now + found.row.due_in - found.elapsed;
            key.cursor = [&due_at.as_nanos().to_be_bytes()[..], key.id.as_bytes()].concat().into();
            key.cursor > listing.cursor && listing.max_overdue.is_none_or(|most| due_at + most >= now)
        });
        keys.truncate(50);
        self.listed.fetch_add(keys.len(), Relaxed);
        let next = keys.get(49).map(|last| last.cursor.clone());
        Ok(Page::new(keys, next))
    }

    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        self.inner.write(writes).await
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        self.inner.read(id).await
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        self.inner.sweep().await
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        self.inner.check().await
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }
}

/// Leaves keys without `recover` that have failed after a step.
async fn leave_keys(builder: OnceBuilder, count: u32) {
    let operation = builder.build().unwrap().operation("left");
    let fail = || once::step("a", async |_| Err::<(), _>(Failure::Own));
    join_all((0..count).map(async |key| operation.execute(&key, &(), fail).await.unwrap_err())).await;
}

#[tokio::test(start_paused = true)]
async fn a_search_does_not_list_the_keys_that_are_parked() {
    let (store, job) = (Paged::new(), Job::checkout());
    leave_keys(store.builder().max_attempts(1), 500).await;
    job.die_on(store.builder()).await;
    store.advance(HOUR);
    let heir = job.started_on(store.builder());
    assert_eq!((store.wait(2).await, heir.status().await), (1, Status::Complete(2)));
}

/// On PostgreSQL, the index still has the finished keys of earlier times until it is vacuumed.
#[tokio::test(start_paused = true)]
async fn only_the_first_search_and_the_review_of_each_minute_go_back_to_the_start() {
    let store = Paged::new();
    let _idle = Job::checkout().started_on(store.builder());
    store.wait(90).await;
    assert_eq!(store.unbounded.load(Relaxed), 2);
}

#[tokio::test(start_paused = true)]
async fn an_idle_instance_lists_no_more_as_the_unfinished_keys_grow() {
    for max_attempts in [1, 9] {
        let mut listed = Vec::new();
        for count in [100, 5000] {
            let (store, backlogs) = (Paged::new(), tokio::sync::watch::Sender::new(None::<Backlog>));
            leave_keys(store.builder().max_attempts(max_attempts), count).await;
            let observed = backlogs.clone();
            let idle = Job::checkout().started_on(store.builder().observer(move |event: &Event| {
                if let Event::Backlog { backlog, .. } = event {
                    observed.send_replace(Some(*backlog));
                }
            }));
            // It counts them all at its start, and then for 30 seconds it reads a page now and then.
            store.wait(12).await;
            listed.push(store.wait(15).await);
            // However many there are, it counts about 10,000 a minute. Counting these each time would be twice that.
            assert!(store.wait(60).await < 12_000);
            assert_eq!(backlogs.borrow().unwrap().parked, if max_attempts == 1 { count.into() } else { 0 });
            idle.once.shutdown().await;
        }
        assert!(listed[1] <= listed[0], "{listed:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_key_that_time_parks_is_reported_once_however_many_there_are() {
    let (store, events) = (Paged::new(), Events::default());
    leave_keys(store.builder().resume_within(SECOND * 30), 400).await;
    let _idle = Job::checkout().started_on(store.builder().observer(events.clone()));
    store.wait(90).await;
    assert_eq!(events.count("parked"), 400);
}

#[tokio::test(start_paused = true)]
async fn a_key_that_the_stores_clock_has_jumped_past_is_still_recovered() {
    let (store, job) = (Paged::new(), Job::checkout());
    job.die_on(store.builder()).await;
    let heir = job.started_on(store.builder());
    store.wait(5).await;
    store.advance(HOUR * 2);
    store.wait(62).await;
    assert_eq!(heir.status().await, Status::Complete(2));
}

#[tokio::test]
async fn work_past_the_limit_of_steps_is_parked_at_once_and_told_to_fan_out() {
    for ignores_errors in [false, true] {
        let job = Job::new(move |shop, _| async move {
            for customer in 0..5000 {
                match shop.effects.step(&customer.to_string()).await {
                    Err(error) if !ignores_errors => return Err(error),
                    _ => {}
                }
            }
            Ok(0)
        });
        let instance = job.on(once::Once::builder());
        instance.call().await.unwrap_err();
        instance.assert_parked("step_limit", 1).await;
        let text = instance.report().await.failure.unwrap().text;
        let page = text.rsplit(' ').next().unwrap();
        assert!(job.effects().len() == 1000 && page.ends_with("fan-out.md"), "{text}");
    }
}
