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
