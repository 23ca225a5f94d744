//! The points in a step at which a test can make the work die, or the step fail.

use super::call::StepCall;
use crate::error::Error;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Moment {
    BeforeEffect,
    BeforeSave,
    AfterSave,
}

#[cfg(not(feature = "testing"))]
pub(super) fn point(_: &StepCall, _: Moment) -> Result<(), Error> {
    Ok(())
}

#[cfg(feature = "testing")]
pub(crate) type Hook =
    Box<dyn Fn(&crate::instance::Once, (&str, &super::Step), Moment) -> Result<(), Error> + Send + Sync>;

#[cfg(feature = "testing")]
tokio::task_local! {
    /// Called at each point of each step in this task.
    pub(crate) static HOOK: Hook;
}

#[cfg(feature = "testing")]
pub(super) fn point(call: &StepCall, moment: Moment) -> Result<(), Error> {
    HOOK.try_with(|hook| hook(&call.context.once, (&call.name.name, &call.step), moment)).unwrap_or(Ok(()))
}
