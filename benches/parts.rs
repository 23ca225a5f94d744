//! The parts of a call, one at a time.

use std::hint::black_box;
use std::time::Duration;

use axum::http::{Method, Uri};
use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use once::store::{Claim, ClaimOutcome, MemoryStore, Store};
use once::{Fingerprint, Namespace, RecordId, idempotent};

/// Everything here is ready at its first poll.
fn now<T>(future: impl Future<Output = T>) -> T {
    match std::pin::pin!(future).poll(&mut std::task::Context::from_waker(std::task::Waker::noop())) {
        std::task::Poll::Ready(value) => value,
        std::task::Poll::Pending => panic!("the call had to wait"),
    }
}

fn fingerprint(criterion: &mut Criterion) {
    let (uri, body) = (Uri::from_static("/charges"), [b'x'; 1024]);
    criterion.bench_function("fingerprint/request of 1 KiB", |bencher| {
        bencher.iter(|| Fingerprint::of_request(&Method::POST, &uri, None, black_box(&body)));
    });
    let map: std::collections::HashMap<_, _> = (0..10).map(|at| (format!("key-{at}"), at)).collect();
    criterion
        .bench_function("fingerprint/map of 10", |bencher| bencher.iter(|| Fingerprint::of_value(black_box(&map))));
}

fn store(criterion: &mut Criterion) {
    let (store, lease) = (MemoryStore::new(), Duration::from_secs(30));
    let claim = |ttl| {
        let id = RecordId::new(Namespace::Layer, None, &uuid::Uuid::new_v4().to_string());
        Claim::new(id, Fingerprint::from_bytes([0; 32]), lease, ttl)
    };
    let record = |claim: Claim| {
        assert_eq!(now(store.claim(&claim)).unwrap(), ClaimOutcome::Acquired);
        assert!(now(store.complete(&claim, &[0; 200])).unwrap());
    };
    criterion.bench_function("store/claim, complete and expire", |bencher| {
        bencher.iter_batched(|| claim(Duration::from_millis(100)), record, BatchSize::SmallInput);
    });
    let stored = claim(Duration::from_secs(3600));
    record(stored);
    criterion.bench_function("store/replay", |bencher| {
        bencher.iter(|| assert!(matches!(now(store.claim(&stored)), Ok(ClaimOutcome::Completed(_)))));
    });
}

fn function(criterion: &mut Criterion) {
    #[idempotent(key = id, ttl = "100ms", skip(runs))]
    async fn brief(id: u64, runs: &mut u64) -> Result<u64, once::Error> {
        *runs += 1;
        Ok(id)
    }
    #[idempotent(key = id, skip(runs))]
    async fn lasting(id: u64, runs: &mut u64) -> Result<u64, once::Error> {
        *runs += 1;
        Ok(id)
    }
    let (mut id, mut runs) = (0, 0);
    criterion
        .bench_function("function/first call", |bencher| bencher.iter(|| id = now(brief(id + 1, &mut runs)).unwrap()));
    assert_eq!(runs, id);
    criterion.bench_function("function/replay", |bencher| bencher.iter(|| now(lasting(0, &mut runs)).unwrap()));
    assert!(runs <= id + 1);
}

criterion_group!(parts, fingerprint, store, function);
criterion_main!(parts);
