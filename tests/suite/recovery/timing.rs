//! When work is due, on a manual clock.

use std::time::Duration;

use futures_util::TryStreamExt;
use once::{Error, Status};
use once_tests::{Events, Logs};
use tokio::runtime::Handle;

use super::fronts::provide_all;
use super::{Job, Shop, on_a_manual_clock};
use crate::{HOUR, millis};

const SECOND: Duration = Duration::from_secs(1);

fn always_fails() -> Job {
    Job::new(async |Shop { effects, .. }, _| once::step("ship", async |_| effects.fail("ship")).await)
}

#[tokio::test]
async fn the_delay_doubles_from_a_second_to_five_minutes_with_jitter() {
    let ((builder, clock, _), job) = (on_a_manual_clock(), always_fails());
    let instance = job.on(builder());
    instance.call().await.unwrap_err();
    for seconds in [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300] {
        let (delay, longest) = (instance.report().await.due_in.unwrap(), SECOND * seconds);
        assert!(delay <= longest && delay >= longest * 3 / 4, "{delay:?} for {longest:?}");
        clock.advance(delay - millis(1));
        assert_eq!(instance.run_due().await, 0);
        clock.advance(millis(1));
        assert_eq!(instance.run_due().await, 1);
    }
    assert_eq!(job.effects().len(), 12);
}

#[tokio::test]
async fn the_last_attempt_begins_before_resume_within_ends_and_can_undo() {
    for undoes in [true, false] {
        let job = Job::new(move |Shop { effects, .. }, _| async move {
            effects.step("charge").await?;
            let shipped = once::step("ship", async |_| Err(Error::InvalidScope.into())).await;
            if undoes && once::attempt().is_last() { effects.step("refund").await } else { shipped }
        });
        let (builder, clock, _) = on_a_manual_clock();
        let (instance, mut elapsed) = (job.on(builder().resume_within(HOUR)), Duration::ZERO);
        instance.call().await.unwrap_err();
        while let Some(delay) = instance.report().await.due_in {
            clock.advance(delay);
            elapsed += delay;
            assert_eq!(instance.run_due().await, 1);
        }
        assert_eq!(elapsed.as_secs_f64().round(), 50.0 * 60.0);
        if undoes {
            assert_eq!(
                (instance.status().await, job.effects().join(" ").as_str()),
                (Status::Complete(2), "charge refund")
            );
        } else {
            instance.assert_parked("resume_within", instance.report().await.attempts.unwrap()).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn work_is_resumed_within_two_seconds_of_its_leases_end() {
    let ((builder, clock, _), job, events) = (on_a_manual_clock(), Job::checkout(), Events::default());
    let builder = || builder().runtime(Handle::current());
    job.die_on(builder()).await;
    let _heir = job.started_on(builder().observer(events.clone()));
    tokio::time::sleep(millis(100_001)).await;
    assert_eq!(job.effects(), ["charge 7"]);
    clock.advance(HOUR);
    tokio::time::sleep(SECOND * 2).await;
    assert_eq!((job.effects().len(), events.count("recovered")), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn work_that_this_build_lacks_is_logged_once_and_parked_in_the_end() {
    let ((builder, clock, _), job, logs) = (on_a_manual_clock(), always_fails(), Logs::default());
    let (builder, _capture) = (|| builder().runtime(Handle::current()), logs.capture_thread());
    let (old, new) = (job.on(builder()), builder().build().unwrap());
    old.call().await.unwrap_err();
    provide_all(&new).start().unwrap();
    clock.advance(HOUR);
    tokio::time::sleep(SECOND * 200).await;
    assert_eq!((logs.count("no work of that name"), logs.count("use shop as _"), job.effects().len()), (1, 1, 1));
    let backlog = new.backlog().await.unwrap();
    assert_eq!((backlog.due, backlog.parked, backlog.oldest_age), (1, 0, HOUR));

    clock.advance(HOUR * 23);
    old.assert_parked("resume_within", 1).await;
    let backlog = new.backlog().await.unwrap();
    assert_eq!((backlog.due, backlog.parked, backlog.oldest_age), (0, 1, HOUR * 24));
}

#[tokio::test(start_paused = true)]
async fn recovery_adds_no_call_to_a_first_attempt_and_one_a_second_when_idle() {
    let ((builder, ..), job) = (on_a_manual_clock(), Job::checkout());
    let calls = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let observed = calls.clone();
    let instance =
        job.started_on(builder().runtime(Handle::current()).observer(move |event: &once::observe::Event| {
            if let once::observe::Event::StoreCall { operation, .. } = event {
                observed.lock().unwrap().push(*operation);
            }
        }));
    let take = || std::mem::take(&mut *calls.lock().unwrap());
    tokio::time::sleep(millis(9500)).await;
    // One of them counts the backlog for the observer.
    assert_eq!(take().len(), 11);

    instance.call().await.unwrap();
    let with_recovery = take();
    instance.once.operation("plain").execute("key", &7, || (job.work)(Shop::default(), 7)).await.unwrap();
    assert_eq!(with_recovery, take());

    instance.once.shutdown().await;
    tokio::time::sleep(SECOND * 20).await;
    assert_eq!(take(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn every_key_that_no_build_takes_is_reported_as_declined_until_one_does() {
    let ((builder, clock, _), job) = (on_a_manual_clock(), always_fails());
    let builder = || builder().runtime(Handle::current());
    let old = job.on(builder());
    for key in 0..3 {
        old.job.execute(&key, 7).await.unwrap_err();
    }
    let new = builder().build().unwrap();
    provide_all(&new).start().unwrap();
    let declined = async || {
        let keys: Vec<_> = new.unfinished().try_collect().await.unwrap();
        keys.iter().filter(|key| key.is_declined).count()
    };
    for _ in 0..8 {
        clock.advance(SECOND);
        tokio::time::sleep(SECOND).await;
    }
    assert_eq!((declined().await, job.effects().len()), (3, 3));
    assert_eq!((old.run_due().await, declined().await), (3, 0));
}
