//! The points in a step at which a test can make the work die, or the step fail.

use super::handle::Step;
use crate::error::Error;
use crate::instance::Once;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Moment {
    BeforeEffect,
    BeforeSave,
    AfterSave,
}

#[cfg(not(feature = "testing"))]
pub(super) fn point(_: &Once, _: (&str, &Step), _: Moment) -> Result<(), Error> {
    Ok(())
}

#[cfg(feature = "testing")]
pub(crate) type Hook = Box<dyn Fn(&Once, (&str, &Step), Moment) -> Result<(), Error> + Send + Sync>;

#[cfg(feature = "testing")]
tokio::task_local! {
    /// Called at each point of each step in this task.
    pub(crate) static HOOK: Hook;
}

#[cfg(feature = "testing")]
pub(super) fn point(once: &Once, step: (&str, &Step), moment: Moment) -> Result<(), Error> {
    HOOK.try_with(|hook| hook(once, step, moment)).unwrap_or(Ok(()))
}

#[cfg(all(feature = "testing", feature = "recovery"))]
tokio::task_local! {
    /// The keys with `recover` that this task has made calls on.
    pub(crate) static KEYS: std::sync::Arc<parking_lot::Mutex<std::collections::HashSet<crate::format::RecordId>>>;
}

#[cfg(all(feature = "testing", feature = "recovery"))]
pub(crate) fn note_key(id: crate::format::RecordId) {
    let _ = KEYS.try_with(|keys| keys.lock().insert(id));
}
