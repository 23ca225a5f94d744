//! What the attributes' output calls. Not public API: it may change in any release.

#[cfg(feature = "recovery")]
pub use inventory;

pub use crate::engine::{Lease, Options, Transaction, checked};
pub use crate::error::ConfigError;
pub use crate::format::Fingerprints;
#[cfg(feature = "testing")]
pub use crate::format::digests_on_this_thread;
pub use crate::format::input::{Arguments, Text, text};
pub use crate::function::attribute::{AnnotatedFunction, Detach, Fallible, call, error_filter};
pub use crate::function::request_argument::{CallInput, HasCaller, MaybeRequest, NoCaller};
#[cfg(feature = "axum")]
pub use crate::http::axum::*;
#[cfg(all(feature = "recovery", feature = "axum"))]
pub use crate::recovery::handler::{RecoverableHandler, Wrapper, handle_recoverable};
#[cfg(feature = "recovery")]
pub use crate::recovery::{
    arguments::{difference, loading::Loading, matching::Parameter, saving::Saving},
    error_text::{ErrorOf, TextByDebug, TextByDisplay, TextOfBoxedError, TextOfError, TextOfType},
    item::{Item, Loader, Needs, loader},
    observed::Observed,
};
pub use crate::transaction::Lend;

/// Passes a handler through, or says which feature it needs.
#[cfg(feature = "axum")]
#[doc(hidden)]
#[macro_export]
macro_rules! __once_handler {
    ($($item:tt)*) => { $($item)* };
}

/// Passes a handler through, or says which feature it needs.
#[cfg(not(feature = "axum"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __once_handler {
    ($($item:tt)*) => {
        ::core::compile_error!(
            "without `key = ...` this is an axum handler, which needs the `axum` feature of once-idempotency"
        );
    };
}
pub use __once_handler as handler;

/// Passes an item with `recover` through, or says which feature it needs.
#[cfg(feature = "recovery")]
#[doc(hidden)]
#[macro_export]
macro_rules! __once_recoverable {
    ($($item:tt)*) => { $($item)* };
}

/// Passes an item with `recover` through, or says which feature it needs.
#[cfg(not(feature = "recovery"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __once_recoverable {
    ($($item:tt)*) => {
        ::core::compile_error!("`recover` and `background` need the `recovery` feature of once-idempotency");
    };
}
pub use __once_recoverable as recoverable;
