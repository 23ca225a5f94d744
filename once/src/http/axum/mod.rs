//! What `#[idempotent]` on a handler expands to.

mod extract;

use std::fmt;
use std::marker::PhantomData;
use std::pin::pin;

pub use axum::http::HeaderName;
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;

pub use self::extract::{Annotated, ExtractedFirst, Guarded, MayCheck, OnlyParses, OptedOut, Probe};
use crate::engine::Ticket;
use crate::error::Error;
use crate::format::input::Text;
use crate::format::{Compare, Namespace};
use crate::http::guard::Guard;
pub use crate::http::guard::HandlerOptions;
use crate::http::request::BoxedRequest;
pub use crate::http::request::identity::{OverriddenParts, ScopeAndFingerprint};
use crate::http::request::key::Key;
use crate::http::response::record::unless_incomplete;
use crate::instance::detach::Detachable;
use crate::instance::{Context, Extent, Once, Runner};
use crate::observe::Outcome;

/// A guarded handler's response. A replay is no `R`, but OpenAPI tools can still read `R` here.
pub struct Reply<R>(Response, PhantomData<fn() -> R>);

impl<R> From<Response> for Reply<R> {
    fn from(response: Response) -> Self {
        Self(response, PhantomData)
    }
}

impl<R> IntoResponse for Reply<R> {
    fn into_response(self) -> Response {
        self.0
    }
}

impl<R> fmt::Debug for Reply<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The return type of a handler.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an axum response",
    label = "without `key`, `#[idempotent]` takes this for a handler",
    note = "for a plain function, name its key: `#[idempotent(key = order.id)]`",
    note = "for a handler, return a type that implements `IntoResponse`"
)]
pub trait HandlerOutput {
    fn respond(self) -> Response;
}

#[diagnostic::do_not_recommend]
impl<R: IntoResponse> HandlerOutput for R {
    fn respond(self) -> Response {
        self.into_response()
    }
}

/// Evaluates `scope` and `fingerprint` over the head arguments `H` and, if they read it, the last.
pub enum Evaluate<H, T> {
    FromHeads(fn(&H, Compare) -> ScopeAndFingerprint),
    FromAll(fn(&H, &T, Compare) -> ScopeAndFingerprint),
}

/// Evaluates `key_from` over all arguments. It also gives the name that the handler's keys are under.
pub type KeyFrom<H, T> = fn(&H, &T) -> (Result<&'static str, Error>, Text);

/// One call of an annotated handler, with head arguments `H` and last argument `T`.
pub struct Handler<H, T> {
    pub options: &'static HandlerOptions,
    pub once: Option<Once>,
    pub store_if: Option<fn(&Response) -> bool>,
    pub overridden: OverriddenParts,
    pub evaluate: Evaluate<H, T>,
    pub key_from: Option<KeyFrom<H, T>>,
    pub last_only_parses: bool,
    pub heads: H,
    pub last: Guarded<T>,
}

impl<H, T> Evaluate<H, T> {
    pub(crate) fn over_all(self, heads: &H, last: &T, compare: Compare) -> ScopeAndFingerprint {
        match self {
            Self::FromHeads(evaluate) => evaluate(heads, compare),
            Self::FromAll(evaluate) => evaluate(heads, last, compare),
        }
    }
}

/// The instance that serves a request, if its handler names none.
pub(crate) fn instance_of(request: &BoxedRequest) -> Result<Once, Response> {
    let once = request.head.extensions.get().cloned();
    once.map_or_else(Once::current, Ok).map_err(|error| Error::from(error).into_response())
}

pub(crate) enum KeySource<H, T> {
    Header(Key),
    Arguments(KeyFrom<H, T>),
}

impl<H, T> KeySource<H, T> {
    /// `None` for a request without a key.
    pub(crate) fn of(
        key_from: Option<KeyFrom<H, T>>,
        guard: &Guard,
        request: &BoxedRequest,
    ) -> Result<Option<Self>, Response> {
        match key_from {
            Some(key_from) => Ok(Some(Self::Arguments(key_from))),
            None => Ok(guard.key(&request.head).map_err(|rejection| guard.reject(rejection))?.map(Self::Header)),
        }
    }

    pub(crate) fn key(self, heads: &H, last: &T, max_len: usize) -> Result<(Namespace<'static>, Key), Error> {
        match self {
            Self::Header(key) => Ok((Namespace::Handlers, key)),
            Self::Arguments(key_from) => {
                let (name, text) = key_from(heads, last);
                Ok((Namespace::Function(name?), Key::of_argument(&text, max_len)?))
            }
        }
    }
}

/// The last argument, or what is needed to extract it once the key is won.
enum Last<T> {
    Extracted(T),
    Deferred(Guarded<T>),
}

/// Runs an annotated handler. `Err` is the answer that takes its place: a replay or a refusal.
pub fn handle<K, R, H, T, W, F>(handler: Handler<H, T>, work: W) -> impl Future<Output = Result<Reply<R>, Response>>
where
    K: Ticket,
    R: HandlerOutput,
    H: Send + 'static,
    T: Send + 'static,
    W: FnOnce(H, T, K::Connection) -> F + Send + 'static,
    F: Future<Output = R> + Send + 'static,
{
    let Handler { options, once, store_if, overridden, evaluate, key_from, last_only_parses, heads, mut last } =
        handler;
    async move {
        let once = once.map_or_else(|| instance_of(&last.request), Ok)?;
        let guard = Guard { once: &once, options, store_if, is_grpc: false };
        let engine = once.engine();

        let Some(source) = KeySource::of(key_from, &guard, &last.request)? else {
            let last = last.run().await?;
            let Some(connection) = K::connection_without_ticket() else {
                let runner = Box::pin(async { Runner::<K>::without_key(&once, &guard.settings()).await }).await;
                let work = |connection| work(heads, last, connection).map(|output| Ok(output.respond()));
                return Ok(Box::pin(guard.run(runner.map_err(|error| guard.reject(error))?, work)).await.into());
            };
            engine.monitor.count(Outcome::Bypassed);
            let work = pin!(work(heads, last, connection));
            let mut work = pin!(Context::new(once.clone(), Extent::WholeWork).over(work.map(R::respond)));
            let response = work.as_mut().await;
            return Ok(unless_incomplete(work.take_value(), response).into());
        };

        // In blocks, so that what each needs takes no room in this future afterwards. The claim also holds the request's
        // body, which the work may not need for long.
        let (runner, limit, last) = {
            let (claim, last) = {
                let identity =
                    guard.identity(&mut last.request, overridden).await.map_err(|rejection| guard.reject(rejection))?;
                let compare = guard.compare();
                let (claim, last) = match (source, evaluate) {
                    (KeySource::Header(key), Evaluate::FromHeads(evaluate)) if last_only_parses => (
                        identity.finish(&guard, Namespace::Handlers, &key, evaluate(&heads, compare)),
                        Last::Deferred(last),
                    ),
                    // Any other extractor may check who is calling, so it runs before a replay is served.
                    (source, evaluate) => {
                        let last = last.run().await?;
                        let supplied = evaluate.over_all(&heads, &last, compare);
                        let key = source.key(&heads, &last, engine.max_key_len);
                        let claim = key.and_then(|(namespace, key)| identity.finish(&guard, namespace, &key, supplied));
                        (claim, Last::Extracted(last))
                    }
                };
                (claim.map_err(|error| guard.reject(error))?, last)
            };
            let runner = Runner::<K>::admit(&once, &claim).await.map_err(|not_run| guard.answer(not_run))?;
            (runner, claim.settings.detached_limit, last)
        };

        let work = move |connection| async move {
            let last = match last {
                Last::Extracted(last) => last,
                Last::Deferred(last) => last.run().await?,
            };
            Ok(work(heads, last, connection).await.respond())
        };
        Ok(Detachable::new(&once, limit, None, Box::pin(guard.run(runner, work))).await.into())
    }
}

impl Guard<'_> {
    /// Runs a handler in its context, and records its response. `Err` from `work` is an extractor's rejection.
    pub(crate) fn run<K, W, F>(&self, runner: Runner<K>, work: W) -> impl Future<Output = Response> + use<K, W, F>
    where
        K: Ticket,
        W: FnOnce(K::Connection) -> F,
        F: Future<Output = Result<Response, Response>>,
    {
        let Self { options, store_if, .. } = *self;
        runner.context().over(async move {
            let connection = runner.lend_connection().await;
            let response = match work(connection).await {
                Ok(response) => response,
                Err(rejection) => {
                    Box::pin(runner.withdraw()).await;
                    return rejection;
                }
            };
            let once = runner.once().clone();
            Guard { once: &once, options, store_if, is_grpc: false }.record(runner, response).await
        })
    }
}
