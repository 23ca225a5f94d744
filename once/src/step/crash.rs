//! The points in a step at which a test can make the work die.

use super::run::StepCall;

#[derive(Debug, Clone, Copy)]
pub(crate) enum Moment {
    BeforeEffect,
    BeforeSave,
    AfterSave,
}

#[cfg(not(feature = "testing"))]
pub(super) fn point(_: &StepCall, _: Moment) {}

#[cfg(feature = "testing")]
pub(super) fn point(call: &StepCall, moment: Moment) {
    crate::testing::crash::reach(&call.context.once, &call.name.name, moment);
}
