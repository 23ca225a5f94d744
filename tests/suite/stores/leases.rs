//! Moments at which a lease could let work run twice, on a store whose clock the test moves.

use std::panic::AssertUnwindSafe;
use std::time::Duration;

use futures_util::FutureExt;
use once::store::{ManualClock, MemoryStore, Store};
use once::{Error, Namespace, Once, Operation, RecordId, codec};
use once_tests::{Events, Fault, Faulty, Work, eventually, lose};

use crate::{HOUR, millis};

const LEASE: Duration = millis(300);

struct TwoInstances {
    clock: ManualClock,
    /// Only the owner's calls go through it.
    store: Faulty,
    events: Events,
    owner: Operation,
    other: Operation,
}

fn two_instances() -> TwoInstances {
    let (clock, events) = (ManualClock::new(), Events::default());
    let store = Faulty::over(MemoryStore::builder().clock(clock.clone()).build());
    let owner = Once::builder().store(store.clone()).lease(LEASE).store_timeout(HOUR).observer(events.clone());
    let other = Once::builder().store(Faulty::over(store.inner.clone()));
    let [owner, other] = [owner, other].map(|builder| builder.build().unwrap().operation("op"));
    TwoInstances { clock, store, events, owner, other }
}

async fn call(operation: &Operation, work: &Work) -> Result<usize, Error> {
    operation.execute("k", &(), async || Ok(work.run().await)).await
}

fn id() -> RecordId {
    RecordId::new(Namespace::Function("op"), None, "k")
}

#[tokio::test]
async fn a_claim_whose_reply_comes_after_its_key_was_taken_over_does_not_run() {
    let (two, work) = (two_instances(), Work::default());
    two.store.fail("claim", Fault::StallReply);
    let take_over = async {
        tokio::time::sleep(LEASE).await;
        two.clock.advance(LEASE);
        (call(&two.other, &work).await, two.store.heal()).0
    };
    let results = tokio::join!(call(&two.owner, &work), take_over);
    assert!(matches!(results, (Err(Error::InProgress), Ok(1))) && work.runs() == 1, "{results:?}");
}

#[tokio::test]
async fn a_renewal_takes_back_a_key_that_the_store_lost() {
    let (two, work) = (two_instances(), Work::held());
    let loss = async {
        work.started(1).await;
        lose(&two.store.inner, id()).await;
        eventually("the key is back", async || two.store.inner.read(&id()).await.unwrap()).await;
        two.events.seen("renew", two.events.count("renew") + 1).await;
        (call(&two.other, &Work::default()).await, work.open()).0
    };
    assert!(matches!(tokio::join!(call(&two.owner, &work), loss), (Ok(1), Err(Error::InProgress))));
    assert_eq!((two.events.count("lease_lost"), two.events.count("release")), (1, 0));
}

#[tokio::test]
async fn a_completion_is_retried_for_longer_than_a_lease() {
    let (two, work) = (two_instances(), Work::default());
    two.store.fail("complete", Fault::Refuse);
    call(&two.owner, &work).await.unwrap();
    two.events.seen("renew", 6).await;
    two.store.heal();
    assert_eq!(eventually("the record is written", async || call(&two.other, &work).await.ok()).await, 1);
}

#[tokio::test]
async fn a_panic_after_the_work_is_done_does_not_free_its_key() {
    let (once, work) = (Once::builder().build().unwrap(), Work::default());
    let panics = codec::from_fns(|_: &usize| std::panic::resume_unwind(Box::new(())), |_| Ok(0));
    let operation = once.operation("op").codec(panics);
    let first = operation.execute("k", &(), async || Ok::<_, Error>(work.run().await));
    assert!(AssertUnwindSafe(first).catch_unwind().await.is_err());
    assert!(matches!(call(&once.operation("op"), &work).await, Err(Error::Codec(_))) && work.runs() == 1);
}

#[tokio::test]
async fn a_result_is_stored_even_if_the_store_lost_its_key_just_before() {
    let (store, work) = (Faulty::default(), Work::default());
    let operation = Once::builder().store(store.clone()).build().unwrap().operation("op");
    let loses_its_key = async || {
        lose(&store.inner, id()).await;
        Ok::<_, Error>(work.run().await)
    };
    for _ in 0..2 {
        assert_eq!(operation.execute("k", &(), loses_its_key).await.unwrap(), 1);
    }
}
