//! What `#[idempotent]` on a handler expands to.

use std::fmt;
use std::marker::PhantomData;

use axum::extract::Request;
pub use axum::http::HeaderName;
use axum::response::{IntoResponse, Response};

use super::detach::Detachable;
pub use super::extract::{Annotated, Early, Guarded, MayCheck, OnlyParses, OptedOut, Probe};
use super::guard::Guard;
pub use super::guard::{HandlerOptions, Own, Supplied};
use crate::engine::{Tally, Ticket, Verdict};
use crate::instance::Context;
use crate::observe::Outcome;
use crate::{Error, Namespace, Once};

/// A guarded handler's response. A replay is no `R`, but OpenAPI tools can still read `R` here.
pub struct Reply<R>(Response, PhantomData<fn() -> R>);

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
    /// `IntoResponse::into_response`.
    fn respond(self) -> Response;
}

#[diagnostic::do_not_recommend]
impl<R: IntoResponse> HandlerOutput for R {
    fn respond(self) -> Response {
        self.into_response()
    }
}

/// Evaluates `scope` and `fingerprint` over the head arguments `H` and, if they read it, the last.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Supply<H, T> {
    FromHeads(fn(&H) -> Supplied),
    FromAll(fn(&H, &T) -> Supplied),
}

/// One call of an annotated handler, with head arguments `H` and last argument `T`.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Handler<H, T> {
    pub options: &'static HandlerOptions,
    pub once: Option<Once>,
    pub store_if: Option<fn(&Response) -> bool>,
    pub own: Own,
    pub supply: Supply<H, T>,
    pub last_only_parses: bool,
    pub heads: H,
    pub last: Guarded<T>,
}

/// The last argument, or what is needed to extract it once the key is won.
#[expect(clippy::large_enum_variant, reason = "the large one is the common one")]
enum Last<T> {
    Extracted(T),
    Deferred(Guarded<T>),
}

impl<T> Guarded<T> {
    fn run(self) -> impl Future<Output = Result<T, Response>> {
        (self.extract)(Request::from_parts(self.head, self.body))
    }
}

/// Runs, replays or refuses an annotated handler.
pub fn handle<K, R, H, T, W, F>(handler: Handler<H, T>, work: W) -> impl Future<Output = Reply<R>>
where
    K: Ticket,
    R: HandlerOutput,
    H: Send + 'static,
    T: Send + 'static,
    W: FnOnce(H, T, K::Loan) -> F + Send + 'static,
    F: Future<Output = R> + Send + 'static,
{
    let work = |heads, last, loan| futures_util::FutureExt::map(work(heads, last, loan), R::respond);
    futures_util::FutureExt::map(respond::<K, _, _, _, _>(handler, work), |(Ok(response) | Err(response))| {
        Reply(response, PhantomData)
    })
}

async fn respond<K, H, T, W, F>(handler: Handler<H, T>, work: W) -> Result<Response, Response>
where
    K: Ticket,
    H: Send + 'static,
    T: Send + 'static,
    W: FnOnce(H, T, K::Loan) -> F + Send + 'static,
    F: Future<Output = Response> + Send,
{
    let Handler { options, once, store_if, own, supply, last_only_parses, heads, mut last } = handler;
    let once = match once.or_else(|| last.head.extensions.get().cloned()) {
        Some(once) => once,
        None => Once::current().map_err(|error| Error::from(error).into_response())?,
    };
    let guard = Guard { once: once.clone(), options, store_if };
    let engine = once.engine();

    let Some(key) = guard.key(&last.head).map_err(|rejection| guard.reject(rejection))? else {
        let last = last.run().await?;
        let ticket = K::keyless(engine, &guard.terms()).await.map_err(|error| guard.reject(error))?;
        let mut tally = Tally::new(&engine.monitor, Some(Outcome::Bypassed));
        let loan = ticket.lend().await;
        let response = Context { once: once.clone(), id: None }.over(work(heads, last, loan)).await;
        return Ok(if K::ATOMIC { guard.record(ticket, response, &mut tally).await } else { response });
    };

    let body = guard.read_body(&last.head, last.body).await.map_err(|rejection| guard.reject(rejection))?;
    let draft = guard.draft(key, &last.head, &body, own);
    last.body = body.into_body();
    let (supplied, last) = match supply {
        Supply::FromHeads(supply) if last_only_parses => (supply(&heads), Last::Deferred(last)),
        // Any other extractor may check who is calling, so it runs before a replay is served.
        Supply::FromHeads(supply) => {
            let last = last.run().await?;
            (supply(&heads), Last::Extracted(last))
        }
        Supply::FromAll(supply) => {
            let last = last.run().await?;
            (supply(&heads, &last), Last::Extracted(last))
        }
    };
    let (id, fingerprint) = draft.finish(Namespace::Handlers, supplied).map_err(|error| guard.reject(error))?;
    let (ticket, outcome) = guard.ticket_or_response(engine.admit::<K>(id, fingerprint, &guard.terms()).await)?;

    let work = async move {
        let mut tally = Tally::new(&guard.once.engine().monitor, Some(outcome));
        let last = match last {
            Last::Extracted(last) => Ok(last),
            Last::Deferred(last) => last.run().await,
        };
        let response = match last {
            Ok(last) => {
                let loan = ticket.lend().await;
                work(heads, last, loan).await
            }
            Err(rejection) => {
                tally.outcome = None;
                let _ = ticket.settle(Verdict::Failed).await;
                return rejection;
            }
        };
        guard.record(ticket, response, &mut tally).await
    };
    let work = Box::pin(Context { once: once.clone(), id: Some(id) }.over(work));
    Ok(Detachable::new(&once, None, work).await)
}
