//! Functions that outlive their callers, and `drain`.

use futures_util::FutureExt;
use once::{Error, Once, idempotent, step_at_most_once};
use once_tests::{Events, Logs, Work};
use tracing::Instrument;

use crate::millis;

#[idempotent(key = order, name = "detach::bill", skip(work), detach)]
async fn bill(work: Work, order: u8) -> Result<usize, Error> {
    let run = step_at_most_once("charge", async |_| Ok::<_, Error>(work.run().await)).await?;
    tracing::info!("charged");
    receipt(order).await.map(|()| run)
}

#[idempotent(key = order, name = "detach::receipt")]
async fn receipt(order: u8) -> Result<(), Error> {
    Ok(())
}

#[tokio::test]
async fn a_detached_function_goes_on_with_its_instance_and_span() {
    let (events, work, logs) = (Events::default(), Work::held(), Logs::default());
    let once = Once::builder().observer(events.clone()).build().unwrap();
    let call = || once.task_scope(bill(work.clone(), 1));
    let _capture = logs.capture_thread();
    assert!(call().instrument(tracing::info_span!("request")).now_or_never().is_none());
    assert!(matches!(call().await, Err(Error::InProgress)));
    work.open();
    once.drain().await;
    assert_eq!((call().await.unwrap(), work.runs()), (1, 1));
    assert_eq!((events.count("acquired"), events.count("interrupted")), (2, 0));
    assert!(logs.text().lines().any(|line| line.contains("request") && line.contains("charged")), "{}", logs.text());
}

#[tokio::test(start_paused = true)]
async fn a_detached_function_is_cancelled_at_the_detached_limit() {
    let events = Events::default();
    let once = Once::builder().observer(events.clone()).detached_limit(millis(50)).build().unwrap();
    assert!(once.task_scope(bill(Work::held(), 1)).now_or_never().is_none());
    once.drain().await;
    assert_eq!(events.count("interrupted"), 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn drain_waits_for_a_function_in_a_spawned_task() {
    for blocks_its_thread in [false, true] {
        let (once, work) = (Once::builder().build().unwrap(), Work::held());
        let (operation, spawned) = (once.operation("op"), work.clone());
        let run = async move || match blocks_its_thread {
            true => Ok(tokio::task::block_in_place(|| tokio::runtime::Handle::current().block_on(spawned.run()))),
            false => Ok::<_, Error>(spawned.run().await),
        };
        tokio::spawn(async move { operation.execute("k", &(), run).await });
        work.started(1).await;
        assert!(once.drain().now_or_never().is_none());
        work.open();
        once.drain().await;
        assert_eq!(once.operation("op").execute("k", &(), async || Ok::<_, Error>(9)).await.unwrap(), 1);
    }
}
