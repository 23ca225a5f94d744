//! `background` on functions: a call saves a job, and any instance runs it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use once::observe::Event;
use once::recovery::ManualRecovery;
use once::store::MemoryStore;
use once::{BoxError, Error, Job, Once, OnceBuilder, Status, idempotent, step};
use once_tests::{AnyStore, Events, Fault, on_every_store};
use serde::{Deserialize, Serialize};

use super::{Shop, on_a_manual_clock};
use crate::HOUR;

on_every_store! {
    a_job_runs_once_on_any_instance_and_its_result_is_awaited_on_any_other,
}

/// Its first `failures` attempts fail.
#[idempotent(name = "receipt", key = order, background, max_attempts = 3, skip(shop))]
async fn send_receipt(shop: &Shop, order: u32, failures: u32) -> Result<usize, BoxError> {
    let run = shop.gate.run().await;
    if once::attempt().number() > failures { Ok(run) } else { Err("the mail service is down".into()) }
}

fn manual(builder: OnceBuilder, shop: &Shop) -> (Once, ManualRecovery) {
    let once = builder.build().unwrap();
    let names = ["receipt", "large", "Mailer::send", "Mailer::sign", "declines", "bill all", "await receipt"];
    let recovery = once.recovery().only(names).provide(shop.clone()).provide(Mailer("ours".into()));
    (once, recovery.manual().unwrap())
}

async fn save(once: &Once, order: u32, failures: u32) -> Result<Job<usize>, Error> {
    once.task_scope(async { send_receipt(order, failures).await }).await
}

async fn a_job_runs_once_on_any_instance_and_its_result_is_awaited_on_any_other(store: &AnyStore) {
    let shop = Shop::default();
    let ((caller, _), (other, _)) = (manual(store.builder(), &shop), manual(store.builder(), &shop));
    let job = save(&caller, 1, 0).await.unwrap();
    assert!(matches!(save(&other, 1, 5).await, Err(Error::Mismatch)));
    assert_eq!((job.status().await.unwrap(), shop.gate.runs()), (Status::Unfinished, 0));

    shop.gate.hold();
    let worker = store.builder().build().unwrap();
    worker.recovery().only(["receipt"]).provide(shop.clone()).allow_loss().start().unwrap();
    shop.gate.started(1).await;
    let again = save(&other, 1, 0).await.unwrap();
    let (first, second, ()) = tokio::join!(job.result(), again.result(), async { shop.gate.open() });
    assert_eq!((first.unwrap(), second.unwrap(), again.id()), (1, 1, job.id()));
    assert_eq!(save(&worker, 1, 0).await.unwrap().status().await.unwrap(), Status::Complete(1));
    assert_eq!(save(&worker, 2, 0).await.unwrap().result().await.unwrap(), 2);
    worker.shutdown().await;
    assert_eq!(shop.gate.runs(), 2);
}

once_tests::on_stores! {
    a_backlog_is_read_in_batches: postgres, pgbouncer, other_drivers;
}

async fn a_backlog_is_read_in_batches(kind: once_tests::Kind) {
    let (store, shop, reads) = (AnyStore::start(Some(kind)).await, Shop::default(), Arc::new(AtomicUsize::new(0)));
    let (caller, _) = manual(store.builder(), &shop);
    for order in 0..640 {
        save(&caller, order, 0).await.unwrap();
    }
    let counted = reads.clone();
    let count = move |event: &Event| {
        counted.fetch_add(matches!(event, Event::StoreCall { operation: "read", .. }).into(), Relaxed);
    };
    let worker = store.builder().observer(count).build().unwrap();
    shop.gate.hold();
    worker.recovery().only(["receipt"]).provide(shop.clone()).start().unwrap();
    shop.gate.started(64).await;
    assert_eq!(reads.load(Relaxed), 1);
    shop.gate.open();
    shop.gate.started(640).await;
    worker.shutdown().await;
    assert_eq!(shop.gate.runs(), 640);
}

#[tokio::test]
async fn a_job_that_gets_a_slot_makes_two_writes_and_no_read() {
    let ((builder, _, store), shop) = (on_a_manual_clock(), Shop::default());
    let (once, (calls, called)) = (builder().build().unwrap(), std::sync::mpsc::channel());
    once.recovery().only(["receipt"]).provide(shop.clone()).start().unwrap();
    store.plan(move |call| calls.send(call.to_owned()).ok().and(None));
    save(&once, 1, 0).await.unwrap();
    once.drain().await;
    assert_eq!((called.try_iter().collect::<Vec<_>>(), shop.gate.runs()), (vec!["claim".into(), "complete".into()], 1));
}

#[tokio::test]
async fn every_failure_is_tried_again_and_a_parked_or_cancelled_job_has_an_error_for_its_result() {
    let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
    let (once, recovery) = manual(builder(), &shop);
    let mut jobs = Vec::new();
    for (order, failures) in [(0, 2), (1, 9), (2, 9)] {
        jobs.push(save(&once, order, failures).await.unwrap());
    }
    once.cancel(jobs[2].id()).await.unwrap();
    while recovery.run_due().await.unwrap() > 0 {
        clock.advance(HOUR);
    }
    assert!(jobs[0].result().await.is_ok());
    assert!(matches!(save(&once, 1, 9).await.unwrap().result().await, Err(Error::OutcomeUnknown)));
    assert!(matches!(save(&once, 2, 9).await.unwrap().result().await, Err(Error::Cancelled)));
    let failure = once.describe(jobs[1].id()).await.unwrap().unwrap().failure.unwrap();
    assert_eq!((failure.text.as_str(), recovery.run_due().await.unwrap()), ("the mail service is down", 0));
    assert_eq!(shop.gate.runs(), 6);
    once.forget(jobs[1].id()).await.unwrap();
    assert!(matches!(jobs[1].result().await, Err(Error::NotFound("job"))));
}

#[idempotent(name = "large", key = number, background, skip(shop))]
async fn large(shop: &Shop, number: u32, text: &str) -> Result<usize, Error> {
    shop.gate.run().await;
    Ok(text.len())
}

#[tokio::test]
async fn an_input_over_the_limit_and_a_full_store_are_refused_and_lose_no_job_that_was_saved() {
    let (shop, store) = (Shop::default(), MemoryStore::builder().max_bytes(2 << 20).build());
    let (once, recovery) = manual(Once::builder().store(store), &shop);
    let save = async |number, size| once.task_scope(async { large(number, &"x".repeat(size)).await }).await;
    assert!(matches!(save(0, 1 << 20).await, Err(Error::InputTooLarge)));
    let mut saved = Vec::new();
    let refusal = loop {
        match save(saved.len() as u32, 100_000).await {
            Ok(job) => saved.push(job),
            Err(error) => break error,
        }
    };
    assert!(refusal.is_retryable() && format!("{refusal:?}").contains("is full"), "{refusal:?}");
    assert!(saved.len() > 10 && recovery.run_due().await.unwrap() == saved.len());
    for job in &saved {
        assert_eq!(job.status().await.unwrap(), Status::Complete(100_000));
    }
    assert_eq!(shop.gate.runs(), saved.len());
}

#[tokio::test]
async fn after_a_lost_reply_the_same_call_gives_one_job() {
    for (fault, slots) in [(Fault::Refuse, 0), (Fault::LoseReply, 0), (Fault::LoseReply, 1), (Fault::Refuse, 1)] {
        let ((builder, _, store), shop) = (on_a_manual_clock(), Shop::default());
        let once = builder().fail_open(true).build().unwrap();
        once.recovery().only(["receipt"]).provide(shop.clone()).concurrency(slots).start().unwrap();
        store.fail("claim", fault);
        assert!(matches!(save(&once, 1, 0).await, Err(Error::Store(_))));
        once.drain().await;
        store.heal();
        let job = save(&once, 1, 0).await.unwrap();
        manual(builder(), &shop).1.run_due().await.unwrap();
        assert_eq!((job.result().await.unwrap(), shop.gate.runs()), (1, 1));
    }
}

#[tokio::test]
async fn a_job_that_nothing_would_run_or_that_would_be_lost_is_a_configuration_error() {
    let once = Once::builder().build().unwrap();
    assert!(matches!(save(&once, 1, 0).await, Err(Error::Config(error)) if error.to_string().contains("start()")));
    let refusal = once.recovery().only(["receipt"]).provide(Shop::default()).start().unwrap_err();
    assert!(refusal.to_string().contains("SqliteStore"), "{refusal}");

    let register = |name| once.operation(name).background(async |(): ()| Ok::<_, Error>(()));
    let _early = register("early").unwrap();
    assert_eq!(once.recovery().only(["early"]).start().unwrap_err().setting(), "background");
}

#[tokio::test]
async fn a_job_saved_during_a_shutdown_is_left_to_another_instance_and_its_caller_does_not_wait() {
    let ((builder, ..), shop) = (on_a_manual_clock(), Shop::default());
    let stopping = builder().build().unwrap();
    stopping.recovery().only(["receipt"]).provide(shop.clone()).start().unwrap();
    stopping.shutdown().await;
    let job = save(&stopping, 1, 0).await.unwrap();
    assert!(job.result().await.unwrap_err().is_retryable() && shop.gate.runs() == 0);
    assert_eq!((manual(builder(), &shop).1.run_due().await.unwrap(), job.result().await.unwrap()), (1, 1));
}

#[tokio::test]
async fn a_key_that_the_function_left_before_it_had_background_is_not_acknowledged() {
    let ((builder, ..), shop) = (on_a_manual_clock(), Shop::default());
    let (once, recovery) = manual(builder(), &shop);
    let fails = || step("one", async |_| Err::<(), _>(Error::InvalidScope));
    once.operation("closure").execute("k", &7, fails).await.unwrap_err();
    let new = builder().build().unwrap();
    let job = new.operation("closure").background(async |_: u8| Ok::<_, Error>(())).unwrap();
    new.recovery().only(["closure"]).start().unwrap();
    assert!(matches!(job.job("k", 7).await, Err(Error::OutcomeUnknown)));
    assert_eq!(recovery.run_due().await.unwrap(), 0);
}

#[derive(Serialize)]
pub(super) struct Mailer(pub(super) String);

#[derive(Serialize, Deserialize, Debug, PartialEq)]
struct Letter {
    id: u32,
    text: String,
}

impl Mailer {
    /// Its callers have no `Mailer`.
    #[idempotent(name = "Mailer::send", key = id, scope = user, background, skip(self))]
    #[tracing::instrument(skip_all)]
    async fn send(&self, user: u32, Letter { id, mut text }: Letter) -> Result<String, Error> {
        text.push_str(&self.0);
        Ok(text)
    }

    #[idempotent(name = "Mailer::sign", key = letter.id, background, codec = once::codec::Json)]
    async fn sign(&self, letter: &Letter) -> Result<String, Error> {
        Ok(format!("{} {}", letter.text, self.0))
    }
}

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
enum PayError {
    #[error("declined")]
    Declined,
    #[error(transparent)]
    Once(#[from] Error),
}

#[idempotent(name = "declines", key = order, background, store_err = |error| matches!(error, PayError::Declined))]
async fn declines(order: u32) -> Result<(), PayError> {
    Err(PayError::Declined)
}

#[tokio::test]
async fn methods_scopes_codecs_and_stored_errors_work_as_without_background() {
    let (once, recovery) = manual(Once::builder(), &Shop::default());
    let letter = |text: &str| Letter { id: 1, text: text.into() };
    let jobs = async {
        let sent = [Mailer::send(1, letter("to one ")).await?, Mailer::send(2, letter("to two ")).await?];
        let signed = Mailer("ours".into()).sign(&letter("hello")).await?;
        let by_another = Mailer("theirs".into()).sign(&Letter { id: 2, ..letter("hello") }).await?;
        Ok::<_, Error>((sent, signed, by_another, declines(1).await?))
    };
    let ([one, two], signed, by_another, declined) = once.task_scope(jobs).await.unwrap();
    assert_eq!(recovery.run_due().await.unwrap(), 4);
    assert_eq!([one.result().await.unwrap(), two.result().await.unwrap()], ["to one ours", "to two ours"]);
    assert_eq!(
        (&*signed.result().await.unwrap(), by_another.status().await.unwrap()),
        ("hello ours", Status::Unfinished)
    );
    assert!(matches!(declined.result().await, Err(PayError::Declined)));

    let (other, is_final) = (Once::builder().build().unwrap(), |error: &PayError| matches!(error, PayError::Declined));
    let pay =
        other.operation("pay later").store_err(is_final).background(async |(): ()| Err::<(), _>(PayError::Declined));
    other.recovery().only(["pay later"]).allow_loss().start().unwrap();
    assert!(matches!(pay.unwrap().scope(7).job("k", ()).await.unwrap().result().await, Err(PayError::Declined)));
}

#[idempotent(name = "bill all", key = month, recover, skip(shop))]
async fn bill_all(shop: &Shop, month: u32) -> Result<usize, BoxError> {
    for customer in 0..3 {
        // A job that could not be saved is made up for by a later attempt.
        let _ = send_receipt(customer, 9).await;
    }
    if month == once::attempt().number() {
        return Err("failed after its jobs were saved".into());
    }
    Ok(shop.effects.step("close the month").await?)
}

#[tokio::test]
async fn saving_a_job_is_a_finished_call_once_it_is_saved_and_not_before() {
    for (month, fails_to_save) in [(0, false), (1, false), (0, true)] {
        let ((builder, _, store), shop, events) = (on_a_manual_clock(), Shop::default(), Events::default());
        let (once, _) = manual(builder().observer(events.clone()), &shop);
        let mut claims = 0;
        store.plan(move |call| {
            claims += usize::from(call == "claim");
            (fails_to_save && call == "claim" && claims == 3).then_some(Fault::Refuse)
        });
        let first = once.task_scope(bill_all(&shop, month)).await;
        assert_eq!(
            (first.is_ok(), shop.effects.all().len()),
            if month == 0 && !fails_to_save { (true, 1) } else { (false, 0) }
        );
        let status = once.operation("bill all").status::<usize, Error>(&month).await.unwrap();
        assert_eq!(status == Status::Unfinished, first.is_err(), "work that has saved a job is not freed");
        once.task_scope(bill_all(&shop, month)).await.unwrap();
        assert_eq!((once.backlog().await.unwrap().due, shop.gate.runs()), (3, 0));
    }
}

#[idempotent(name = "await receipt", key = order, recover, skip(shop))]
async fn await_receipt(shop: &Shop, order: u32) -> Result<usize, BoxError> {
    let job = send_receipt(order, 0).await?;
    match tokio::time::timeout(Duration::from_millis(5), job.result()).await {
        Ok(Ok(run)) => Ok(run),
        _ => Ok(shop.effects.step("undo").await?),
    }
}

#[tokio::test]
async fn work_that_stops_waiting_for_a_job_undoes_nothing_while_the_job_may_succeed() {
    let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
    let (once, recovery) = manual(builder(), &shop);
    once.task_scope(await_receipt(&shop, 1)).await.unwrap_err();
    for _ in 0..2 {
        recovery.run_due().await.unwrap();
        clock.advance(HOUR);
    }
    assert_eq!((once.task_scope(await_receipt(&shop, 1)).await.unwrap(), shop.effects.all().len()), (1, 0));
}

#[tokio::test]
async fn a_trial_recovers_its_own_keys_and_no_others() {
    let (builder, ..) = on_a_manual_clock();
    let others = Shop::default();
    let (once, recovery) = manual(builder().max_attempts(u32::MAX), &others);
    let foreign = save(&once, 99, 99).await.unwrap();
    let mut month = 100;
    once::testing::at_every_crash_point(async |trial| {
        month += 1;
        trial.recover(&recovery, once.task_scope(bill_all(&others, month))).await;
        let status = once.operation("bill all").status::<usize, Error>(&month).await.unwrap();
        assert_ne!(status, Status::Unfinished, "{trial}");
    })
    .await;
    assert_eq!(once.describe(foreign.id()).await.unwrap().unwrap().attempts, Some(0));
    assert_eq!(others.gate.runs(), 9, "the three jobs that the work saved ran until they were parked");
}

#[tokio::test]
async fn a_job_never_gives_the_result_of_other_input_that_took_its_key() {
    let (once, recovery) = manual(Once::builder(), &Shop::default());
    let first = save(&once, 1, 5).await.unwrap();
    once.forget(first.id()).await.unwrap();
    let second = save(&once, 1, 0).await.unwrap();
    recovery.run_due().await.unwrap();
    assert_eq!(second.result().await.unwrap(), 1);
    assert!(matches!((first.result().await, first.status().await), (Err(Error::Mismatch), Err(Error::Mismatch))));
}

#[tokio::test(start_paused = true)]
async fn work_that_waits_for_a_job_in_the_only_slot_makes_way_for_it() {
    let ((builder, clock, _), shop) = (on_a_manual_clock(), Shop::default());
    let once = builder().runtime(tokio::runtime::Handle::current()).build().unwrap();
    let parent =
        once.operation("parent").background(async |order| send_receipt(order, 0).await?.result().await).unwrap();
    once.recovery().only(["parent", "receipt"]).provide(shop.clone()).concurrency(1).start().unwrap();
    let job = parent.job("k", 1).await.unwrap();
    for _ in 0..10 {
        tokio::time::sleep(Duration::from_secs(1)).await;
        clock.advance(Duration::from_secs(1));
    }
    assert_eq!((job.status().await.unwrap(), shop.gate.runs()), (Status::Complete(1), 1));
}
