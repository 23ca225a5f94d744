//! The extractors that stand in an annotated handler's signature.

use std::convert::Infallible;
use std::marker::PhantomData;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::{Form, Json};
use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::http::layer::handover::Handover;
use crate::http::request::BoxedRequest;
use crate::instance::{Context, Extent, Once};
use crate::observe::Outcome;

/// Runs before a guarded handler's own extractors, and takes the request over from the layer.
pub struct Annotated;

impl<S: Sync> FromRequestParts<S> for Annotated {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Handover::accept(head).await;
        Ok(Self)
    }
}

/// Does the same for a handler that opts out.
pub struct OptedOut(Option<Once>);

impl<S: Sync> FromRequestParts<S> for OptedOut {
    type Rejection = Infallible;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Result<Self, Infallible> {
        Handover::accept(head).await;
        let once = head.extensions.get().cloned().or_else(Once::configured);
        if let Some(once) = &once {
            once.engine().monitor.count(Outcome::Bypassed);
        }
        Ok(Self(once))
    }
}

impl OptedOut {
    /// Runs the handler, whose calls to guarded functions still use its router's instance.
    pub async fn run<F: Future>(self, handler: F) -> F::Output {
        match self.0 {
            Some(once) => Context::new(once, Extent::Outside).over(handler).await,
            None => handler.await,
        }
    }
}

type Extraction<T> = BoxFuture<'static, Result<T, Response>>;
type Extract<T> = Box<dyn FnOnce(Box<BoxedRequest>) -> Extraction<T> + Send + Sync>;

/// Stands in for a handler's last extractor: keeps the request, and runs `T` on it later.
pub struct Guarded<T> {
    pub(crate) request: Box<BoxedRequest>,
    extract: Extract<T>,
}

impl<T> Guarded<T> {
    /// An argument that recovery has loaded. There is no request.
    #[cfg(feature = "recovery")]
    pub fn loaded(value: T) -> Self
    where
        T: Send + 'static,
    {
        // `T` need not be `Sync`.
        let value = parking_lot::Mutex::new(value);
        let extract: Extract<T> = Box::new(|_| Box::pin(async { Ok(value.into_inner()) }));
        Self { request: BoxedRequest::new(Request::default()), extract }
    }

    pub(crate) fn run(self) -> Extraction<T> {
        (self.extract)(self.request)
    }
}

/// The marker type of `Guarded`'s `FromRequest` impl. With `M` itself, that would overlap axum's blanket impl.
pub struct Via<M>(PhantomData<M>);

impl<S, M, T> FromRequest<S, Via<M>> for Guarded<T>
where
    S: Clone + Send + Sync + 'static,
    T: FromRequest<S, M>,
{
    type Rejection = Infallible;

    fn from_request(request: Request, state: &S) -> impl Future<Output = Result<Self, Infallible>> {
        let (mut request, state) = (BoxedRequest::new(request), state.clone());
        async move {
            Handover::accept(&mut request.head).await;
            let extract: Extract<T> = Box::new(move |request| {
                Box::pin(async move {
                    T::from_request(request.into_request(), &state).await.map_err(IntoResponse::into_response)
                })
            });
            Ok(Self { request, extract })
        }
    }
}

/// A last extractor that `once = ...` reads. It runs first, since the instance says how to read the body.
pub struct ExtractedFirst<T>(pub T, pub Guarded<()>);

impl<S, T> FromRequest<S> for ExtractedFirst<T>
where
    S: Send + Sync,
    T: FromRequestParts<S>,
{
    type Rejection = T::Rejection;

    async fn from_request(request: Request, state: &S) -> Result<Self, T::Rejection> {
        let mut request = BoxedRequest::new(request);
        Handover::accept(&mut request.head).await;
        let value = T::from_request_parts(&mut request.head, state).await?;
        Ok(Self(value, Guarded { request, extract: Box::new(|_| Box::pin(async { Ok(()) })) }))
    }
}

/// Asks, by autoref specialisation, whether `T` only parses the body and so can be skipped on a replay.
pub struct Probe<T>(PhantomData<T>);

impl<T> Probe<T> {
    pub const NEW: Self = Self(PhantomData);
}

/// Answers for the extractors that check nothing about the caller.
pub trait OnlyParses {
    fn only_parses(&self) -> bool {
        true
    }
}

impl<T> OnlyParses for Probe<Json<T>> {}
impl<T> OnlyParses for Probe<Form<T>> {}
impl OnlyParses for Probe<Bytes> {}
impl OnlyParses for Probe<String> {}
impl OnlyParses for Probe<()> {}

/// Answers for every other extractor, which may check credentials or a signature.
pub trait MayCheck {
    fn only_parses(&self) -> bool {
        false
    }
}

impl<T> MayCheck for &Probe<T> {}
