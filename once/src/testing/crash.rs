//! Running a user's work once for each point at which it could die, and for each step that could fail.

use std::collections::HashSet;
use std::fmt;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;

use crate::error::Error;
use crate::instance::Once;
use crate::step::Step;
use crate::step::crash::{HOOK, Hook, Moment};

/// Runs `test` once for each point at which work with steps could die, once with no fault, and once for each
/// step that could fail. Returns the faults, in words.
///
/// The points are before each step's effect, between its effect and its save, and after its save. A step that
/// is made to fail does not run, and gives [`Error::StepFailed`].
/// `test` sets up what it needs, with a new key or a new [`Once`], calls [`Trial::run`] or `Trial::recover`, and asserts.
///
/// ```
/// use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
///
/// # #[tokio::main] async fn main() {
/// let points = once::testing::at_every_crash_point(async |trial| {
///     let (once, mails) = (once::Once::builder().build().unwrap(), AtomicU32::new(0));
///     let send = async |_| Ok::<_, once::Error>(mails.fetch_add(1, SeqCst));
///     let notify = once.operation("notify");
///     let _ = trial.run(async || notify.execute("key", &(), || once::step_at_most_once("mail", send)).await).await;
///     assert!(mails.load(SeqCst) <= 1, "{trial}");
/// })
/// .await;
/// assert_eq!(points.len(), 4);
/// # }
/// ```
///
/// # Panics
/// If it sees no step, since it would then have tested nothing.
pub async fn at_every_crash_point(mut test: impl AsyncFnMut(Trial)) -> Vec<String> {
    let (mut faults, mut always_retried) = (Vec::new(), HashSet::new());
    for kind in [FaultKind::Death, FaultKind::Failure] {
        for points_to_pass in 0.. {
            let trial = Trial(Arc::new(Mutex::new(Plan { kind, points_to_pass, fault: None, always_retried })));
            test(trial.clone()).await;
            let mut plan = trial.0.lock();
            always_retried = std::mem::take(&mut plan.always_retried);
            let Some(fault) = plan.fault.take() else { break };
            faults.push(fault.description);
        }
        assert!(
            !faults.is_empty(),
            "`at_every_crash_point` saw no step. Call the work from `trial.run`, in the test's own task: \
             a function, or a `Router` as a service, and not a server or a spawned task"
        );
    }
    faults
}

/// One round of [`at_every_crash_point`]. It prints as its fault.
#[derive(Debug, Clone)]
pub struct Trial(Arc<Mutex<Plan>>);

#[derive(Debug, Clone, Copy, PartialEq)]
enum FaultKind {
    Death,
    Failure,
}

#[derive(Debug)]
struct Plan {
    kind: FaultKind,
    points_to_pass: usize,
    fault: Option<Fault>,
    /// The steps that called `always_retry` in earlier rounds. One that is made to fail does not get to.
    always_retried: HashSet<String>,
}

#[derive(Debug)]
struct Fault {
    description: String,
    once: Once,
}

/// The payload of the unwinding that stands in for a death.
struct Died;

impl Trial {
    /// Calls `attempt`, which meets this round's fault, and then again as the retry. Returns what the retry gives.
    ///
    /// The work must run in this task: call a function, or a `Router` as a service, and not a server.
    /// It dies by unwinding, so destructors run, and its key is free at once.
    pub async fn run<T>(&self, mut attempt: impl AsyncFnMut() -> T) -> T {
        self.with_fault(attempt()).await;
        let once = self.0.lock().fault.as_ref().map(|fault| fault.once.clone());
        if let Some(once) = once {
            once.drain().await;
        }
        attempt().await
    }

    /// Like [`run`](Self::run), but the caller never retries: `recovery` finishes the work, without waiting between
    /// attempts. `background` work meets the fault there. Assert on the work's effects afterwards.
    ///
    /// It recovers only the keys that `call` and its work use, so the store may hold others.
    ///
    /// # Panics
    /// If the store fails, or the work is neither finished nor parked after 100 attempts.
    #[cfg(feature = "recovery")]
    pub async fn recover(&self, recovery: &crate::recovery::ManualRecovery, call: impl Future) {
        use crate::step::crash::KEYS;
        let keys = Arc::<Mutex<HashSet<_>>>::default();
        KEYS.scope(keys.clone(), self.with_fault(call)).await;
        let is_own = |id: &_| keys.lock().contains(id);
        for _ in 0..100 {
            let attempts = self.with_fault(recovery.run_within(std::time::Duration::MAX, is_own));
            if KEYS.scope(keys.clone(), attempts).await.transpose().expect("the store lists its keys") == Some(0) {
                return;
            }
        }
        panic!("recovery has not finished the work after 100 attempts, with {self}");
    }

    /// `None` if it died.
    async fn with_fault<F: Future>(&self, work: F) -> Option<F::Output> {
        let plan = self.0.clone();
        let hook: Hook = Box::new(move |once, step, moment| reach(&plan, once, step, moment));
        match AssertUnwindSafe(HOOK.scope(hook, work)).catch_unwind().await {
            Err(panic) if !panic.is::<Died>() => resume_unwind(panic),
            output => output.ok(),
        }
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.lock().fault.as_ref().map_or("no fault", |fault| &fault.description))
    }
}

fn reach(plan: &Mutex<Plan>, once: &Once, (name, step): (&str, &Step), moment: Moment) -> Result<(), Error> {
    let mut plan = plan.lock();
    if step.always_retries() {
        plan.always_retried.insert(name.to_owned());
    }
    if plan.fault.is_some() || (plan.kind == FaultKind::Failure && moment != Moment::BeforeEffect) {
        return Ok(());
    }
    if let Some(left) = plan.points_to_pass.checked_sub(1) {
        plan.points_to_pass = left;
        return Ok(());
    }
    let fault = match (plan.kind, moment) {
        (FaultKind::Failure, _) => "a failure",
        (_, Moment::BeforeEffect) => "before the effect",
        (_, Moment::BeforeSave) => "between the effect and the save",
        (_, Moment::AfterSave) => "after the save",
    };
    plan.fault = Some(Fault { description: format!("{fault} of step {name:?}"), once: once.clone() });
    if plan.kind == FaultKind::Failure {
        step.allow_retry();
        if plan.always_retried.contains(name) {
            step.always_retry();
        }
        return Err(Error::StepFailed(name.into()));
    }
    drop(plan);
    // Unlike `panic!`, this prints nothing.
    resume_unwind(Box::new(Died));
}
