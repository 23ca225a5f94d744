//! Which record a request belongs to: its key, its caller and its fingerprint.

mod content;
pub(super) mod credentials;
pub(super) mod fingerprint;
pub(super) mod key;
