//! What surrounds each attempt at work with `recover`: its span, and the note of how it failed.

use std::panic::{AssertUnwindSafe, resume_unwind};

use futures_util::FutureExt;
use tracing::{Instrument, Span};

use super::error_text;
use crate::engine::run::WorkError;
use crate::engine::{ActiveAttempt, detached_limit};
use crate::function::attribute::Fallible;
use crate::instance::Context;

/// The span of an attempt that has no caller.
pub(super) fn recovery_span(name: &str, attempt: &ActiveAttempt) -> Span {
    let number = attempt.number();
    tracing::info_span!("recovery", name, id = %attempt.id, attempt = number)
}

/// One attempt's observer. Its methods must be polled in the work's context.
#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub name: &'a str,
    /// Whether the attempt runs in a `recovery_span`.
    pub has_span: bool,
}

impl Observed<'_> {
    pub async fn function<R: Fallible>(self, work: impl Future<Output = R>, text: fn(&R::Failure) -> String) -> R {
        let result = self.over(work).await.into_result();
        R::from_result(result.inspect_err(|error| note_error(text(error), String::new())))
    }

    /// Notes a panic's message, and lets the panic go on.
    pub(super) async fn over<F: Future>(self, work: F) -> F::Output {
        let span = |context: &Context| {
            let number = context.attempt().number();
            tracing::info_span!("attempt", name = self.name, id = %context.attempt().id, attempt = number)
        };
        let span = (!self.has_span).then(|| Context::with_work(span)).flatten().unwrap_or_else(Span::none);
        AssertUnwindSafe(work).catch_unwind().instrument(span).await.unwrap_or_else(|panic| {
            note_error(error_text::of_panic(&*panic), String::new());
            resume_unwind(panic)
        })
    }
}

pub(super) fn note_error(message: String, body: String) {
    // Work gets a `detached_limit` when its caller leaves.
    let error = WorkError { message, body, has_caller: detached_limit::time_left().is_none() };
    Context::with_work(|context| context.attempt().lock_run().note_error(error));
}
