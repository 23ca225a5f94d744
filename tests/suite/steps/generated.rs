//! Generated work, with failures, undoing steps, loops and races, is retried until it can do no more.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::task::Poll;

use futures_util::future::{LocalBoxFuture, join_all, try_join_all};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{FutureExt, StreamExt};
use once::{Once, step};
use once_tests::{Fault, Faulty, seeded};
use proptest::collection::vec;
use proptest::prelude::*;

use super::{Failure, Key, Outcome};

#[derive(Debug, Clone)]
enum Part {
    Step,
    Sequence(Vec<Part>),
    /// One step, tried this often under its own name.
    Loop(usize),
    /// Tries a step this often, with a step of another name after each failure.
    LoopWithPauses(usize),
    Join(usize),
    TryJoin(usize),
    /// Books the first of its steps to end. The others are dropped at once, or else after the booking.
    Race {
        drops_losers: bool,
    },
    /// Goes on past failures, in steps that call `always_retry`.
    FanOut(usize),
    /// Runs an undoing step if its part fails, and passes the failure up.
    Undo(Box<Part>),
    /// Runs an undoing step if the work stops waiting for a step.
    Timeout,
}

/// With `undoes`, work may never finish. Without, it only passes failures up or uses `always_retry`.
fn parts(undoes: bool) -> impl Strategy<Value = Part> {
    let common = prop_oneof![
        Just(Part::Step),
        (1..4_usize).prop_map(Part::Loop),
        (2..4_usize).prop_map(Part::Join),
        (2..4_usize).prop_map(Part::TryJoin),
        any::<bool>().prop_map(|drops_losers| Part::Race { drops_losers }),
    ];
    let own = match undoes {
        true => prop_oneof![Just(Part::Timeout), (2..4_usize).prop_map(Part::LoopWithPauses)].boxed(),
        false => (3..6_usize).prop_map(Part::FanOut).boxed(),
    };
    prop_oneof![5 => common, 1 => own].prop_recursive(3, 10, 4, move |inner| {
        let undo = move |part| if undoes { Part::Undo(Box::new(part)) } else { part };
        prop_oneof![vec(inner.clone(), 1..4).prop_map(Part::Sequence), inner.prop_map(undo)]
    })
}

struct World {
    random: RefCell<fastrand::Rng>,
    /// Whether steps fail and dawdle.
    is_faulty: Cell<bool>,
    has_undone: Cell<bool>,
    winners: RefCell<HashMap<String, usize>>,
}

/// Returns `Pending` this often, with no timer, so that a seed gives one history.
async fn dawdle(mut polls: u8) {
    std::future::poll_fn(|cx| {
        let Some(left) = polls.checked_sub(1) else { return Poll::Ready(()) };
        polls = left;
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl World {
    fn draw(&self, below: u8) -> u8 {
        if self.is_faulty.get() { self.random.borrow_mut().u8(..below) } else { 0 }
    }

    async fn step(&self, name: String, first: impl FnOnce(once::Step)) -> Outcome {
        step(name, async |step| {
            first(step);
            dawdle(self.draw(6)).await;
            if self.draw(5) == 4 { Err(Failure::Own) } else { Ok(0) }
        })
        .await
    }

    async fn undo(&self, name: String, failure: Failure) -> Outcome {
        self.step(name + " undo", |_| self.has_undone.set(true)).await.and(Err(failure))
    }

    async fn race(&self, name: String, drops_losers: bool) -> Outcome {
        let quote = |at| self.step(format!("{name}.{at}"), drop).map(move |result| result.map(|_| at));
        let mut quotes: FuturesUnordered<_> = (0..3).map(quote).collect();
        let winner = quotes.next().await.unwrap()?;
        drops_losers.then(|| quotes.clear());
        let book = |_| assert_eq!(*self.winners.borrow_mut().entry(name.clone()).or_insert(winner), winner, "{name}");
        self.step(format!("{name} book {winner}"), book).await
    }

    fn run<'a>(&'a self, part: &'a Part, name: String) -> LocalBoxFuture<'a, Outcome> {
        Box::pin(async move {
            let member = |at: usize| self.step(format!("{name}.{at}"), drop);
            match part {
                Part::Step => member(0).await,
                Part::Sequence(parts) => {
                    for (at, part) in parts.iter().enumerate() {
                        self.run(part, format!("{name}.{at}")).await?;
                    }
                    Ok(0)
                }
                Part::Loop(tries) | Part::LoopWithPauses(tries) => {
                    for tried in 1..*tries {
                        if member(0).await.is_ok() {
                            return Ok(0);
                        } else if matches!(part, Part::LoopWithPauses(_)) {
                            member(tried).await?;
                        }
                    }
                    member(0).await
                }
                Part::Join(steps) => join_all((0..*steps).map(member)).await.into_iter().sum(),
                Part::TryJoin(steps) => try_join_all((0..*steps).map(member)).await.map(|_| 0),
                Part::Race { drops_losers } => self.race(name, *drops_losers).await,
                Part::FanOut(steps) => {
                    let member = |at| self.step(format!("{name}.{at}"), |step| step.always_retry());
                    stream::iter(0..*steps).map(member).buffered(2).collect::<Vec<_>>().await.into_iter().sum()
                }
                Part::Undo(part) => match self.run(part, format!("{name}.0")).await {
                    Err(failure) => self.undo(name, failure).await,
                    result => result,
                },
                Part::Timeout => {
                    let limit = if self.draw(2) == 1 { 3 } else { 200 };
                    let result =
                        tokio::select! { biased; result = member(0) => Some(result), () = dawdle(limit) => None };
                    match result {
                        Some(result) => result,
                        None => self.undo(name, Failure::Own).await,
                    }
                }
            }
        })
    }
}

/// Makes attempts that fail, die or meet a failing store, and then one that meets no fault. Returns whether one succeeded.
async fn retry_to_the_end(work: &Part, seed: u64, is_remote: bool) -> (bool, World) {
    let (store, mut random) = (Faulty::default(), fastrand::Rng::with_seed(seed));
    let key = Key::new(if is_remote { Once::builder().store(store.clone()) } else { Once::builder() }.build());
    let world = World {
        random: random.fork().into(),
        is_faulty: true.into(),
        has_undone: false.into(),
        winners: Default::default(),
    };
    for _ in 0..6 {
        let mut faults = random.fork();
        store.plan(move |call| {
            [Fault::Refuse, Fault::LoseReply, Fault::Repeat]
                .get(faults.usize(..40))
                .copied()
                .filter(|_| call == "append")
        });
        // The last failure is no step's, so it is never saved, and the next attempt must find its way back to it.
        let attempt = key.run(async {
            assert!(world.run(work, "0".into()).await.map(|_| !world.has_undone.get())?, "it succeeded after an undo");
            Err(Failure::Own)
        });
        tokio::select! { biased; _ = attempt => {}, () = dawdle(random.u8(5..)) => {} }
        store.heal();
        key.once.drain().await;
    }
    world.is_faulty.set(false);
    (key.run(world.run(work, "0".into())).await.is_ok(), world)
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(future)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]

    #[test]
    fn no_attempt_succeeds_after_an_undo_has_run(work in parts(true), seed: u64, is_remote: bool) {
        let (succeeded, world) = block_on(retry_to_the_end(&work, seed, is_remote));
        prop_assert!(!(succeeded && world.has_undone.get()));
    }

    #[test]
    fn work_that_passes_failures_up_or_always_retries_does_finish(work in parts(false), seed: u64, is_remote: bool) {
        prop_assert!(block_on(retry_to_the_end(&work, seed, is_remote)).0);
    }
}
