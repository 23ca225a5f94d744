//! How a claim gets from recovery to the annotated item that it calls.

use std::cell::Cell;

use crate::engine::{ClaimRequest, Lease};
use crate::instance::Once;

tokio::task_local! {
    /// Recovery calls the annotated item itself, so that its other attributes apply. The item takes its claim from here.
    pub(super) static RECOVERED: Cell<Option<Recovered>>;
}

/// A key that recovery has claimed.
pub(crate) struct Recovered {
    pub(super) once: Once,
    pub(super) request: ClaimRequest,
    pub(super) lease: Lease,
}

impl Recovered {
    /// The claim that the call of `name` in this task is to use, if recovery is making it.
    pub(super) fn take(name: &str) -> Option<Self> {
        let take = |slot: &Cell<Option<Self>>| {
            let mut recovered = slot.take();
            let is_own = |it: &mut Self| it.request.recovery.as_ref().is_some_and(|it| it.header.operation == name);
            let own = recovered.take_if(is_own);
            slot.set(recovered);
            own
        };
        RECOVERED.try_with(take).ok().flatten()
    }
}
