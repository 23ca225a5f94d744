//! The memory store's budget and expiry.

use futures_util::FutureExt;
use once::store::{ManualClock, MemoryStore, MemoryStoreBuilder};
use once::{Error, Once};
use once_tests::eventually;

use crate::{HOUR, millis};

fn instance(builder: MemoryStoreBuilder) -> (Once, MemoryStore, ManualClock) {
    let clock = ManualClock::new();
    let store = builder.clock(clock.clone()).build();
    (Once::builder().store(store.clone()).ttl(HOUR).build().unwrap(), store, clock)
}

/// Whether the call was a replay.
async fn call(once: &Once, key: u32) -> Result<bool, Error> {
    let execution = once.operation("op").attempt(&key, &(), async || Ok(key)).await;
    execution.result.map(|_| execution.replayed)
}

#[tokio::test]
async fn a_sweep_gives_back_every_byte_of_expired_keys() {
    let (once, store, clock) = instance(MemoryStore::builder());
    for key in 0..20_000 {
        call(&once, key).await.unwrap();
    }
    once.operation("long").ttl(HOUR * 2).execute("k", &(), async || Ok::<_, Error>(())).await.unwrap();
    assert_eq!(once.sweep().await.unwrap(), 0);
    clock.advance(HOUR);
    assert_eq!(once.sweep().await.unwrap(), 20_000);
    assert_ne!(store.used_bytes(), 0);

    let _sweeper = once.sweep_every(millis(1)).unwrap();
    clock.advance(HOUR);
    eventually("the sweeper has run", async || (store.used_bytes() == 0).then_some(())).await;
}

#[tokio::test]
async fn steady_writes_clear_expired_keys_without_a_sweep() {
    let (once, store, clock) = instance(MemoryStore::builder());
    let mut used = Vec::new();
    for round in 0..5 {
        for key in 0..2000 {
            call(&once, round * 2000 + key).await.unwrap();
        }
        used.push(store.used_bytes());
        clock.advance(HOUR);
    }
    assert!(used[4] < used[0] * 11 / 10, "{used:?}");
}

#[tokio::test]
async fn a_full_store_takes_new_keys_once_old_ones_expire() {
    let (once, _, clock) = instance(MemoryStore::builder().max_bytes(5000));
    for key in 0..50 {
        let _ = call(&once, key).await;
    }
    assert!(matches!(call(&once, 50).await, Err(Error::Store(_))));
    clock.advance(HOUR);
    assert!(!call(&once, 50).await.unwrap());
}

#[tokio::test]
async fn eviction_is_opt_in_and_drops_the_oldest_results() {
    let (once, store, clock) = instance(MemoryStore::builder().max_bytes(5000).evict_when_full(true));
    for key in 0..50 {
        call(&once, key).await.unwrap();
        clock.advance(millis(1));
    }
    assert!(store.used_bytes() < 5100);
    assert!(call(&once, 45).await.unwrap());
    assert!(!call(&once, 0).await.unwrap());
}

#[tokio::test]
async fn eviction_keeps_held_keys_until_they_expire_and_no_longer() {
    let (once, store, clock) = instance(MemoryStore::builder().max_bytes(5000).evict_when_full(true));
    let held = once.operation("held").on_interrupt(once::OnInterrupt::Hold);
    let interrupt = |key: u32| held.execute(&key, &(), std::future::pending::<Result<(), Error>>).now_or_never();
    for key in 0..5 {
        assert!(interrupt(key).is_none());
    }
    for key in 0..50 {
        clock.advance(millis(1));
        call(&once, key).await.unwrap();
    }
    for key in 5..10 {
        assert!(interrupt(key).is_none());
    }
    assert!(matches!(interrupt(0), Some(Err(Error::OutcomeUnknown))));
    assert!(matches!(interrupt(10), Some(Err(Error::Store(_)))));
    assert_eq!(store.used_bytes(), 5000);

    clock.advance(HOUR * 24 * 30);
    for key in 10..20 {
        assert!(interrupt(key).is_none());
    }
}
