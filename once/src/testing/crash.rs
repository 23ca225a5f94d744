//! Running a user's work once for each point at which it could die.

use std::fmt;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;

use futures_util::FutureExt;
use parking_lot::Mutex;

use crate::Once;
use crate::step::crash::Moment;

tokio::task_local! {
    static TRIAL: Trial;
}

/// Runs `test` once for each point at which work with steps could die, and once more with no death.
/// Returns the points, in words.
///
/// The points are before each step's effect, between its effect and its save, and after its save.
/// `test` sets up what it needs, with a new key or a new [`Once`], calls [`Trial::run`], and asserts.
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
/// assert_eq!(points.len(), 3);
/// # }
/// ```
pub async fn at_every_crash_point(mut test: impl AsyncFnMut(Trial)) -> Vec<String> {
    let mut points = Vec::new();
    loop {
        let trial = Trial(Arc::new(Mutex::new(Plan { points_to_pass: points.len(), death: None })));
        test(trial.clone()).await;
        let Some(death) = trial.0.lock().death.take() else { return points };
        points.push(death.point);
    }
}

/// One round of [`at_every_crash_point`]. It prints as the point at which the work died.
#[derive(Debug, Clone)]
pub struct Trial(Arc<Mutex<Plan>>);

#[derive(Debug)]
struct Plan {
    points_to_pass: usize,
    death: Option<Death>,
}

#[derive(Debug)]
struct Death {
    point: String,
    once: Once,
}

/// The payload of the unwinding that stands in for a death.
struct Died;

impl Trial {
    /// Calls `attempt`, which dies at this round's point, and then again as the retry. Returns what the retry gives.
    ///
    /// The work must run in this task: call a function, or a `Router` as a service, and not a server.
    /// It dies by unwinding, so destructors run, and its key is free at once.
    pub async fn run<T>(&self, mut attempt: impl AsyncFnMut() -> T) -> T {
        if let Err(panic) = AssertUnwindSafe(TRIAL.scope(self.clone(), attempt())).catch_unwind().await
            && !panic.is::<Died>()
        {
            resume_unwind(panic);
        }
        let once = self.0.lock().death.as_ref().map(|death| death.once.clone());
        if let Some(once) = once {
            once.drain().await;
        }
        attempt().await
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.lock().death.as_ref().map_or("no death", |death| &death.point))
    }
}

pub(crate) fn reach(once: &Once, step: &str, moment: Moment) {
    let Ok(Trial(plan)) = TRIAL.try_with(Trial::clone) else { return };
    let mut plan = plan.lock();
    if let Some(left) = plan.points_to_pass.checked_sub(1) {
        plan.points_to_pass = left;
        return;
    }
    let moment = match moment {
        Moment::BeforeEffect => "before the effect",
        Moment::BeforeSave => "between the effect and the save",
        Moment::AfterSave => "after the save",
    };
    plan.death.get_or_insert_with(|| Death { point: format!("{moment} of step {step:?}"), once: once.clone() });
    drop(plan);
    // Unlike `panic!`, this prints nothing.
    resume_unwind(Box::new(Died));
}
