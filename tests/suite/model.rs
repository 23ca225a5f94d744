//! The engine beside a simple model, while any store call may fail.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::future::join_all;
use once::store::{ManualClock, MemoryStore};
use once::{Error, Namespace, OnInterrupt, Once, RecordId};
use once_tests::{Fault, Faulty, Work, seeded};
use proptest::prelude::*;
use tokio::sync::Notify;

use crate::{HOUR, millis};

#[derive(Debug, Clone, Copy)]
enum Ending {
    Succeed,
    Fail,
    Cancel,
}

#[derive(Debug, Clone)]
enum Step {
    /// `faults` go to this call's store calls, one each, in the background too.
    Call {
        key: u8,
        input: u8,
        ending: Ending,
        faults: Vec<Option<Fault>>,
    },
    Forget(u8),
    ExpireAll,
}

fn faults() -> impl Strategy<Value = Option<Fault>> {
    prop::option::weighted(0.4, prop::sample::select(&[Fault::Refuse, Fault::LoseReply, Fault::Repeat]))
}

fn endings() -> impl Strategy<Value = Ending> {
    prop::sample::select(&[Ending::Succeed, Ending::Fail, Ending::Cancel])
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let call = (0..2_u8, 0..2_u8, endings(), prop::collection::vec(faults(), 0..4))
        .prop_map(|(key, input, ending, faults)| Step::Call { key, input, ending, faults });
    prop::collection::vec(
        prop_oneof![8 => call, 1 => (0..2_u8).prop_map(Step::Forget), 1 => Just(Step::ExpireAll)],
        1..16,
    )
}

async fn check(steps: Vec<Step>, hold: bool) -> Result<(), TestCaseError> {
    let (clock, work) = (ManualClock::new(), Work::default());
    let store = Faulty::over(MemoryStore::builder().clock(clock.clone()).build());
    let on_interrupt = if hold { OnInterrupt::Hold } else { OnInterrupt::Retry };
    let once = Once::builder().store(store.clone()).ttl(HOUR).on_interrupt(on_interrupt).build().unwrap();
    let operation = once.operation("op");
    // Each key's input, and its result unless it is held.
    let mut model: HashMap<u8, (u8, Option<usize>)> = HashMap::new();

    for step in steps {
        let (key, input, ending, faults) = match step {
            Step::Call { key, input, ending, faults } => (key, input, ending, faults),
            Step::Forget(key) => {
                let existed =
                    once.forget(RecordId::new(Namespace::Function("op"), None, &key.to_string())).await.unwrap();
                prop_assert_eq!(existed, model.remove(&key).is_some());
                continue;
            }
            Step::ExpireAll => {
                clock.advance(HOUR * 2);
                model.clear();
                continue;
            }
        };
        let (claim_fails, before) =
            (matches!(faults.first(), Some(Some(Fault::Refuse | Fault::LoseReply))), work.runs());
        let mut faults = faults.into_iter();
        store.plan(move |_| faults.next().flatten());

        let cancelled = AtomicBool::new(false);
        let call = operation.execute(&key, &input, async || {
            let run = work.run().await;
            match ending {
                Ending::Succeed => Ok(run),
                Ending::Fail => Err(Error::InvalidScope),
                Ending::Cancel => {
                    cancelled.store(true, Ordering::SeqCst);
                    std::future::pending().await
                }
            }
        });
        let cancel =
            std::future::poll_fn(
                |_| if cancelled.load(Ordering::SeqCst) { ().into() } else { std::task::Poll::Pending },
            );
        let answer = tokio::select! { biased; result = call => Some(result), () = cancel => None };
        once.drain().await;
        store.heal();

        let known = model.get(&key).copied();
        prop_assert_eq!(work.runs() - before, usize::from(known.is_none() && !claim_fails));
        match (known, ending, answer) {
            (.., answer) if claim_fails => prop_assert!(matches!(answer, Some(Err(Error::Store(_))))),
            (Some((first, _)), _, answer) if first != input => {
                prop_assert!(matches!(answer, Some(Err(Error::Mismatch))))
            }
            (Some((_, Some(result))), _, Some(Ok(replayed))) => prop_assert_eq!(replayed, result),
            (Some((_, None)), _, Some(Err(Error::OutcomeUnknown)))
            | (None, Ending::Fail, Some(Err(Error::InvalidScope))) => {}
            (None, Ending::Succeed, Some(Ok(result))) => model.extend([(key, (input, Some(result)))]),
            (None, Ending::Cancel, None) => model.extend(hold.then_some((key, (input, None)))),
            unexpected => prop_assert!(false, "{unexpected:?}"),
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, ..seeded() })]

    #[test]
    fn no_store_fault_gives_a_second_run_a_wrong_replay_or_a_stuck_key(steps in steps(), hold: bool) {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(check(steps, hold))?;
    }
}

/// Calls that overlap, on two instances, while any store call may fail. Time passes only in Tokio's paused clock.
async fn check_overlapping(
    calls: Vec<(u8, u8, Ending, u64)>,
    faults: Vec<Option<Fault>>,
    hold: bool,
) -> Result<(), TestCaseError> {
    let (store, mut faults) = (Faulty::default(), faults.into_iter());
    store.plan(move |_| faults.next().flatten());
    let on_interrupt = if hold { OnInterrupt::Hold } else { OnInterrupt::Retry };
    let instances = [(); 2].map(|()| Once::builder().store(store.clone()).on_interrupt(on_interrupt).build().unwrap());
    // For each key, the calls whose work began, and whether that work is still running.
    let runs: [RefCell<Vec<usize>>; 2] = Default::default();
    let (running, overlaps) = ([const { Cell::new(false) }; 2], Cell::new(0));

    let call = async |(index, &(key, input, ending, start)): (usize, &(u8, u8, Ending, u64))| {
        tokio::time::sleep(millis(start)).await;
        let (operation, cancel, key) = (instances[index % 2].operation("op"), Notify::new(), usize::from(key));
        let work = async || {
            runs[key].borrow_mut().push(index);
            overlaps.set(overlaps.get() + u32::from(running[key].replace(true)));
            tokio::time::sleep(millis(3)).await;
            running[key].set(false);
            match ending {
                Ending::Succeed => Ok(index),
                Ending::Fail => Err(Error::InvalidScope),
                Ending::Cancel => (cancel.notify_one(), std::future::pending().await).1,
            }
        };
        tokio::select! { result = operation.execute(&key, &input, work) => result.ok(), () = cancel.notified() => None }
    };
    let answers = join_all(calls.iter().enumerate().map(call)).await;

    prop_assert_eq!(overlaps.get(), 0);
    for runs in runs.map(RefCell::into_inner) {
        for &earlier in runs.iter().rev().skip(1) {
            prop_assert!(matches!((calls[earlier].2, hold), (Ending::Fail, _) | (Ending::Cancel, false)), "{runs:?}");
        }
    }
    for (&(key, input, ..), answer) in calls.iter().zip(answers) {
        if let Some((ran_key, ran_input, ending, _)) = answer.map(|index| calls[index]) {
            prop_assert!((ran_key, ran_input) == (key, input) && matches!(ending, Ending::Succeed));
        }
    }
    Ok(())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn overlapping_calls_never_run_side_by_side_or_after_a_result(
        calls in prop::collection::vec((0..2_u8, 0..2_u8, endings(), 0..12_u64), 2..16),
        faults in prop::collection::vec(faults(), 0..24),
        hold: bool,
    ) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
        runtime.block_on(check_overlapping(calls, faults, hold))?;
    }
}
