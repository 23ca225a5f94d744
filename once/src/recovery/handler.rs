//! What `recover` and `background` on a handler expand to.

use axum::extract::{Path, Query, State};
use axum::http::HeaderValue;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Form, Json};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::arguments::saved::Saved;
use super::arguments::saving::Saving;
use super::observed::{Observed, recovery_span};
use super::recovered::Recovered;
use super::{failed_response, takeover};
use crate::engine::{ClaimRequest, Lease, Start};
use crate::format::arguments::Extractor;
use crate::http::axum::{Handler, HandlerOutput, KeySource, Reply, instance_of};
use crate::http::guard::Guard;
use crate::http::request::key::Key;
use crate::instance::detach::{Detachable, detach};
use crate::instance::{NotRun, Once, Runner};
use crate::observe::Outcome;

/// The marker of an extractor whose content is saved.
pub struct Content;

macro_rules! save_content {
    ($($extractor:ident as $kind:ident),*) => {$(
        #[diagnostic::do_not_recommend]
        impl<T: Serialize + DeserializeOwned> Saved<Content> for $extractor<T> {
            const EXTRACTOR: Extractor = Extractor::$kind;
            type Content = T;

            fn content(&self) -> Option<&T> {
                Some(&self.0)
            }

            fn from_content(content: T) -> Self {
                Self(content)
            }
        }

        #[diagnostic::do_not_recommend]
        impl<T: Serialize + DeserializeOwned> Saved<Content> for Option<$extractor<T>> {
            const EXTRACTOR: Extractor = Extractor::$kind;
            type Content = T;

            fn content(&self) -> Option<&T> {
                self.as_deref()
            }

            fn from_content(content: T) -> Self {
                Some($extractor(content))
            }

            fn absent() -> Option<Self> {
                Some(None)
            }
        }
    )*};
}

save_content!(Json as Json, Form as Form, Path as Path, Query as Query, Extension as Other);

/// An extractor whose content is provided.
pub trait Wrapper {
    type Content;
    fn wrap(content: Self::Content) -> Self;
}

macro_rules! provide_content {
    ($($extractor:ident),*) => {$(
        impl<T> Wrapper for $extractor<T> {
            type Content = T;

            fn wrap(content: T) -> Self {
                Self(content)
            }
        }
    )*};
}

provide_content!(State, Extension);

/// What a handler with head arguments `H` and last argument `T` adds for recovery.
pub struct RecoverableHandler<H, T> {
    pub name: &'static str,
    /// Returns the arguments as recovery would load them.
    pub save: fn(H, T, &mut Saving) -> (H, T),
}

/// Runs a handler with `recover`. `Err` is the answer that takes its place.
pub fn handle_recoverable<R, H, T, W, F>(
    handler: Handler<H, T>,
    RecoverableHandler { name, save }: RecoverableHandler<H, T>,
    work: W,
) -> impl Future<Output = Result<Reply<R>, Response>>
where
    R: HandlerOutput,
    H: Send + 'static,
    T: Send + 'static,
    W: FnOnce(H, T, ()) -> F + Send + 'static,
    F: Future<Output = R> + Send + 'static,
{
    let Handler { options, once, store_if, overridden, evaluate, key_from, heads, mut last, .. } = handler;
    let work = move |once: Once, has_span, heads, last| async move {
        let mut response = Observed { name, has_span }.over(async { work(heads, last, ()).await.respond() }).await;
        let guard = Guard { once: &once, options, store_if, is_grpc: false };
        // Even a final error is a failure while a step or a guarded call has to be made again.
        if response.status().as_u16() >= 400 || !guard.is_final(&response) {
            failed_response::note(&mut response);
        }
        Ok(response)
    };
    async move {
        let mut saving = Saving::for_handler(name);
        if let Some(Recovered { once, lease, .. }) = saving.take_recovered() {
            let guard = Guard { once: &once, options, store_if, is_grpc: false };
            let last = last.run().await?;
            return Ok(guard
                .run(Runner::recovered(&once, lease), |()| work(once.clone(), true, heads, last))
                .await
                .into());
        }
        let once = once.map_or_else(|| instance_of(&last.request), Ok)?;
        let guard = Guard { once: &once, options, store_if, is_grpc: false };
        let mut given_key = None;
        let source = KeySource::of(key_from, &guard, &last.request)?.unwrap_or_else(|| {
            let key = given_key.insert(uuid::Uuid::new_v4().to_string());
            KeySource::Header(Key { text: key.as_bytes().into(), folded: None })
        });
        let identity =
            guard.identity(&mut last.request, overridden).await.map_err(|rejection| guard.reject(rejection))?;
        let last = last.run().await?;
        let supplied = evaluate.over_all(&heads, &last, guard.compare());
        let request = source.key(&heads, &last, once.engine().max_key_len);
        let request = request.and_then(|(namespace, key)| identity.finish(&guard, namespace, &key, supplied));
        let mut request = request.map_err(|error| guard.reject(error))?;
        let (heads, last) = save(heads, last, &mut saving);

        // The claim itself says whether the work runs here or is queued, so the 202 follows that one write.
        let slot = options.background.then(|| once.registry().free_slot_for(name)).flatten();
        let start = match (options.background, &slot) {
            (false, _) => Start::Foreground,
            (true, Some(_)) => Start::Background,
            (true, None) => Start::Queued,
        };
        saving.attach(&once, &mut request, true, start).map_err(|error| guard.reject(error))?;
        if options.background {
            request.settings.wait = std::time::Duration::ZERO;
            request.origin.is_unattended = true;
        }
        // A caller that sent no key needs this one to ask for the answer.
        let given_key = given_key.and_then(|key| HeaderValue::try_from(key).ok());
        let given_key = given_key.map(|key| [(guard.key_header().clone(), key)]);

        let runner = match Runner::<Lease>::admit(&once, &request).await {
            Ok(runner) => runner,
            Err(NotRun::Accepted(id, outcome)) => {
                if outcome == Outcome::Acquired {
                    once.registry().note_queued(name, id);
                }
                return Err((given_key, guard.answer(NotRun::Accepted(id, outcome))).into_response());
            }
            Err(not_run) => return Err(guard.answer(not_run)),
        };
        let ClaimRequest { settings, .. } = { request };
        let limit = takeover::detached_limit(runner.attempt(), &settings);
        // Without a saved input, as in a key from before the handler had `background`, the caller has to wait.
        let slot = slot.filter(|_| runner.attempt().lock_run().claim().is_some_and(|claim| claim.status.recovers()));
        let slot = slot.map(|slot| (slot, recovery_span(name, runner.attempt())));
        let work = work(once.clone(), slot.is_some(), heads, last);
        let attempt = guard.run(runner, move |()| work);
        let Some((slot, span)) = slot else {
            return Ok(Detachable::new(&once, limit, None, Box::pin(attempt)).await.into());
        };
        detach(&once, span, limit, async { (attempt.await, slot) });
        Err((given_key, guard.accepted()).into_response())
    }
}
