//! What happens to abandoned work, on every store.

use futures_util::FutureExt;
use once::{Error, Resolution, Status};
use once_tests::{AnyStore, Events, Logs, on_every_store};

use super::{INPUT, Instance, Job, KEY, Shop};
use crate::steps::{Failure, refusal};

on_every_store! {
    another_instance_finishes_the_work_of_one_that_died,
    work_that_panics_is_cancelled_or_fails_after_a_step_is_tried_again,
    a_first_failure_before_any_step_frees_the_key,
    a_recovered_attempt_that_fails_without_a_step_is_tried_again,
    a_retry_resumes_at_once_or_finds_recovery_at_work,
    the_last_attempt_knows_it_and_its_key_is_then_parked,
    ten_panics_in_a_row_that_save_no_step_park_the_key,
    an_unknown_step_parks_the_key_at_once,
    an_input_that_does_not_decode_is_left_for_a_build_that_can,
    a_shutdown_interrupts_no_step,
}

/// Makes the key due, and runs it.
async fn run_next(store: &AnyStore, instance: &Instance) -> usize {
    instance.once.drain().await;
    store.lapse(instance.id).await;
    instance.run_due().await
}

async fn another_instance_finishes_the_work_of_one_that_died(store: &AnyStore) {
    let (job, events) = (Job::checkout(), Events::default());
    job.die_on(store.builder()).await;
    let heir = job.started_on(store.builder().observer(events.clone()));
    let saved = heir.once.saved_values(heir.id).await.unwrap();
    assert_eq!((&*saved.input[0].0, &saved.input[0].1[..], &*saved.steps[0].0), ("input", &[7][..], "charge 7"));
    assert_eq!(heir.status().await, Status::Unfinished);

    store.lapse(heir.id).await;
    events.seen("recovered", 1).await;
    heir.once.drain().await;
    assert_eq!((heir.status().await, events.count("takeover")), (Status::Complete(2), 1));
    assert!(
        heir.job.attempt(KEY, INPUT).await.replayed && heir.once.saved_values(heir.id).await.unwrap().input.is_empty()
    );
    assert_eq!(job.effects(), ["charge 7", "mail"]);
    heir.once.shutdown().await;
}

async fn work_that_panics_is_cancelled_or_fails_after_a_step_is_tried_again(store: &AnyStore) {
    for ending in ["panic", "cancel", "fail"] {
        let job = Job::new(move |Shop { effects, gate }, _| async move {
            if ending == "fail" {
                effects.step("charge").await?;
            }
            match (gate.run().await, ending) {
                (1, "panic") => std::panic::resume_unwind(Box::new(())),
                (1, "cancel") => std::future::pending().await,
                (1, _) => Err(Failure::Own),
                (_, "fail") => Ok(1),
                _ => effects.step("charge").await,
            }
        });
        let instance = job.on(store.builder());
        tokio::select! {
            result = std::panic::AssertUnwindSafe(instance.call()).catch_unwind() => assert!(!matches!(result, Ok(Ok(_)))),
            () = job.shop.gate.started(1), if ending == "cancel" => {}
        }
        assert_eq!((run_next(store, &instance).await, instance.status().await), (1, Status::Complete(1)), "{ending}");
        assert_eq!((job.effects().len(), job.shop.gate.runs()), (1, 2));
    }
}

async fn a_first_failure_before_any_step_frees_the_key(store: &AnyStore) {
    let job = Job::new(async |shop, _| shop.effects.fail("check"));
    let instance = job.on(store.builder());
    assert!(matches!(instance.call().await, Err(Failure::Own)));
    assert_eq!((instance.run_due().await, instance.status().await, job.effects().len()), (0, Status::Unknown, 1));
}

async fn a_recovered_attempt_that_fails_without_a_step_is_tried_again(store: &AnyStore) {
    let job = Job::new(async |Shop { effects, gate }, _| match gate.run().await {
        1 | 2 => Err(Failure::Own),
        _ => effects.add(once::attempt().number()),
    });
    job.die_on(store.builder()).await;
    let heir = job.on(store.builder());
    for status in [Status::Unfinished, Status::Unfinished, Status::Complete(1)] {
        assert_eq!((run_next(store, &heir).await, heir.status().await), (1, status));
    }
    assert_eq!(job.effects(), ["4"]);
}

async fn a_retry_resumes_at_once_or_finds_recovery_at_work(store: &AnyStore) {
    let job = Job::new(async |Shop { effects, gate }, _| {
        effects.step("charge").await?;
        if gate.run().await < 3 { Err(Failure::Own) } else { effects.step("ship").await }
    });
    let (web, worker) = (job.on(store.builder()), job.on(store.builder()));
    for attempt in [1, 2] {
        assert!(matches!(web.call().await, Err(Failure::Own)) && job.shop.gate.runs() == attempt);
    }
    assert!(matches!(refusal(web.job.execute(KEY, INPUT + 1).await), Error::Mismatch));
    job.shop.gate.hold();
    let retry = async {
        job.shop.gate.started(3).await;
        assert!(matches!(refusal(web.call().await), Error::InProgress));
        job.shop.gate.open();
    };
    assert_eq!(tokio::join!(run_next(store, &worker), retry).0, 1);
    assert_eq!((web.call().await.unwrap(), job.effects().len(), job.shop.gate.runs()), (2, 2, 3));
}

async fn the_last_attempt_knows_it_and_its_key_is_then_parked(store: &AnyStore) {
    let job = Job::new(async |Shop { effects, .. }, _| {
        once::step("ship", async |_| effects.fail(&once::attempt().is_last().to_string())).await
    });
    let events = Events::default();
    let instance = job.on(store.builder().max_attempts(2).observer(events.clone()));
    instance.call().await.unwrap_err();
    assert_eq!(run_next(store, &instance).await, 1);
    instance.assert_parked("max_attempts", 2).await;
    assert!(matches!(refusal(instance.call().await), Error::OutcomeUnknown));

    instance.once.retry(instance.id).await.unwrap();
    assert_eq!((instance.run_due().await, run_next(store, &instance).await), (1, 1));
    instance.assert_parked("max_attempts", 4).await;
    assert_eq!((job.effects().join(" ").as_str(), events.count("parked")), ("false true false true", 2));
}

async fn ten_panics_in_a_row_that_save_no_step_park_the_key(store: &AnyStore) {
    let job = Job::new(async |Shop { effects, gate }, _| {
        if gate.run().await >= 3 {
            effects.step("progress").await?;
        }
        std::panic::resume_unwind(Box::new(()))
    });
    job.die_on(store.builder()).await;
    let heir = job.on(store.builder());
    // The death and two panics, the attempt that saves a step, and ten more.
    for _ in 0..13 {
        assert_eq!(run_next(store, &heir).await, 1);
    }
    store.lapse(heir.id).await;
    heir.assert_parked("keeps_dying", 14).await;
    heir.once.retry(heir.id).await.unwrap();
    assert_eq!((heir.run_due().await, heir.status().await), (1, Status::Unfinished));
}

async fn an_unknown_step_parks_the_key_at_once(store: &AnyStore) {
    let job = Job::new(async |Shop { effects, gate }, _| {
        once::step_at_most_once("mail", async |_| effects.add("mail").and(Ok(gate.run().await))).await
    });
    job.die_on(store.builder()).await;
    let heir = job.on(store.builder());
    assert_eq!(run_next(store, &heir).await, 1);
    heir.assert_parked("unsettled_step", 2).await;
    heir.once.resolve_step(heir.id, "mail", Resolution::value(&9)).await.unwrap();
    assert_eq!((heir.run_due().await, heir.status().await, job.effects().len()), (1, Status::Complete(9), 1));
}

async fn an_input_that_does_not_decode_is_left_for_a_build_that_can(store: &AnyStore) {
    let (job, logs) = (Job::checkout(), Logs::default());
    job.die_on(store.builder()).await;
    let (heir, other_build) = (job.on(store.builder()), store.builder().build().unwrap());
    let _job = other_build.operation(&job.name).recover(async |_: String| Ok::<_, Error>(0)).unwrap();
    let recovery = other_build.recovery().only([&job.name]).manual().unwrap();
    store.lapse(heir.id).await;
    assert_eq!((logs.capture(recovery.run_due()).await.unwrap(), logs.count("`input` does not decode")), (0, 1));
    let report = heir.report().await;
    assert_eq!((report.attempts, report.is_declined, heir.run_due().await), (Some(1), true, 1));
    assert_eq!(job.effects(), ["charge 7", "mail"]);
}

async fn a_shutdown_interrupts_no_step(store: &AnyStore) {
    for ignores_error in [false, true] {
        deploy_during_a_charge(store, ignores_error).await;
    }
}

async fn deploy_during_a_charge(store: &AnyStore, ignores_error: bool) {
    let job = Job::new(move |Shop { effects, gate }, _| async move {
        once::step_at_most_once("charge", async |_| effects.add("charge").and(Ok(gate.run().await))).await?;
        effects.at_most_once("mail").await.or_else(|error| if ignores_error { Ok(0) } else { Err(error) })
    });
    let [old, new] = [(); 2].map(|()| job.on(store.builder().max_attempts(1)));
    job.shop.gate.hold();
    let deploy = async {
        job.shop.gate.started(1).await;
        let mut shutdown = Box::pin(old.once.shutdown());
        assert!((&mut shutdown).now_or_never().is_none());
        assert!(refusal(old.job.execute("new key", INPUT).await).is_retryable());
        job.shop.gate.open();
        shutdown.await;
    };
    let (result, ()) = tokio::join!(old.call(), deploy);
    // On the memory store no other process could finish the work, so it goes on.
    if store.shared.is_some() {
        assert!(refusal(result).is_retryable() && job.effects() == ["charge"]);
        assert_eq!((old.run_due().await, new.run_due().await), (0, 1));
    }
    assert_eq!((new.status().await, job.effects().join(" ").as_str()), (Status::Complete(2), "charge mail"));
}
