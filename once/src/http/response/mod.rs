//! What happens after the handler: recording its response, replaying it, or refusing in its place.

pub(super) mod record;
pub(crate) mod rejection;
pub(crate) mod replay;
mod tee;
