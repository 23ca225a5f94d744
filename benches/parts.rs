//! The parts of a call, one at a time.

use std::hint::black_box;
use std::time::Duration;

use axum::http::{Method, Uri};
use criterion::{BatchSize, Criterion, criterion_group, criterion_main};
use once::store::{Bytes, Change, Condition, MemoryStore, Owner, Row, Store, Write, Written};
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
    let writes = |ttl| {
        let (id, owner) = (RecordId::new(Namespace::Layer, None, &uuid::Uuid::new_v4().to_string()), Owner::random());
        let fingerprint = Fingerprint::from_bytes([0; 32]);
        let row = |expires_in| Row { fingerprint, owner, status: Bytes::new(), due_in: lease, expires_in };
        let record = Some(Bytes::from_static(&[0; 200]));
        let complete = Change::Replace { owner, when: Condition::Unfinished, row: row(ttl), record };
        [Change::Insert { row: row(lease), input: Bytes::new() }, complete].map(|change| [Write::new(id, change)])
    };
    let record = |writes: &[[Write; 1]; 2]| {
        writes.iter().for_each(|write| assert!(matches!(now(store.write(write)).unwrap()[..], [Written::Applied])));
    };
    criterion.bench_function("store/claim, complete and expire", |bencher| {
        bencher.iter_batched_ref(|| writes(Duration::from_millis(100)), |writes| record(writes), BatchSize::SmallInput);
    });
    let stored = writes(Duration::from_secs(3600));
    record(&stored);
    criterion.bench_function("store/replay", |bencher| {
        bencher.iter(|| assert!(matches!(now(store.write(&stored[0])).unwrap()[..], [Written::Refused(Some(_))])));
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
