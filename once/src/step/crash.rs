//! The points in a step at which a test can make the work die, or the step fail.

use super::call::StepCall;
use crate::Error;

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
pub(super) fn point(call: &StepCall, moment: Moment) -> Result<(), Error> {
    crate::testing::crash::reach(&call.context.once, (&call.name.name, &call.step), moment)
}
