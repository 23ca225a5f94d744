//! Recovery beside a store that fails, and beside other instances.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::TryStreamExt;
use once::Status;
use once_tests::{AnyStore, Events, Fault, eventually, on_every_store};
use tokio::runtime::Handle;

use super::{Job, Shop, on_a_manual_clock};
use crate::HOUR;
use crate::steps::Failure;

on_every_store! {
    two_instances_share_a_backlog_within_their_limits,
}

async fn two_instances_share_a_backlog_within_their_limits(store: &AnyStore) {
    const KEYS: u32 = 600;
    let (running, most) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (counted, seen) = (running.clone(), most.clone());
    let job = Job::new(move |Shop { effects, gate }, input| {
        let (running, most) = (counted.clone(), seen.clone());
        async move {
            if once::attempt().number() == 1 {
                return once::step("charge", async |_| Err(Failure::Own)).await;
            }
            most.fetch_max(running.fetch_add(1, SeqCst) + 1, SeqCst);
            gate.pass().await;
            let charged = once::step("charge", async |_| effects.add(input)).await;
            running.fetch_sub(1, SeqCst);
            charged
        }
    });
    let (web, events) = (job.on(store.builder()), Events::default());
    for key in 0..KEYS {
        web.job.execute(&key, key).await.unwrap_err();
    }
    job.shop.gate.hold();
    let workers = [(); 2].map(|()| {
        let (worker, recovery) = job.register(store.builder().observer(events.clone()));
        recovery.concurrency(4).start().unwrap();
        worker
    });
    eventually("both are at their limit", async || (running.load(SeqCst) == 8).then_some(())).await;
    assert_eq!(workers[0].once.operation("live").execute("k", &(), async || Ok::<_, Failure>(1)).await.unwrap(), 1);
    job.shop.gate.open();
    events.seen("recovered", KEYS as usize).await;
    for worker in workers {
        worker.once.shutdown().await;
    }
    let mut charged: Vec<u32> = job.effects().iter().map(|input| input.parse().unwrap()).collect();
    charged.sort_unstable();
    assert!(charged.into_iter().eq(0..KEYS) && most.load(SeqCst) == 8);
    assert!(web.once.unfinished().try_collect::<Vec<_>>().await.unwrap().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_fault_at_any_call_of_a_recovered_attempt_repeats_no_step() {
    for fault in [Fault::Refuse, Fault::LoseReply, Fault::Repeat, Fault::Stall, Fault::StallReply] {
        for mut calls_to_pass in 0..8 {
            let ((builder, clock, store), job) = (on_a_manual_clock(), Job::checkout());
            let builder = || builder().runtime(Handle::current());
            job.die_on(builder()).await;
            clock.advance(HOUR);
            let case = format!("{fault:?} after {calls_to_pass} calls");
            store.plan(move |_| {
                calls_to_pass -= 1;
                (calls_to_pass == -1).then_some(fault)
            });
            let heir = job.started_on(builder());
            for _ in 0..3 {
                tokio::time::sleep(Duration::from_secs(5)).await;
                store.heal();
                clock.advance(Duration::from_secs(5));
            }
            assert_eq!((heir.status().await, job.effects().len()), (Status::Complete(2), 2), "{case}");
            heir.once.shutdown().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_instance_with_no_concurrency_leaves_the_work_to_others() {
    let ((builder, clock, _), job) = (on_a_manual_clock(), Job::checkout());
    let builder = || builder().runtime(Handle::current());
    job.die_on(builder()).await;
    clock.advance(HOUR);
    let (web, recovery) = job.register(builder());
    recovery.concurrency(0).start().unwrap();
    tokio::time::sleep(Duration::from_secs(10)).await;
    assert_eq!((web.status().await, job.on(builder()).run_due().await), (Status::Unfinished, 1));
}
