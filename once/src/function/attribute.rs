//! What `#[idempotent(key = ...)]` expands to.

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;

use super::call::{PreparedCall, run};
use super::caller::ReportOnDrop;
use super::codec::{Codec, ErrorPolicy, KeepErrors};
use super::errors::CarriesRefusal;
use crate::engine::{Options, Ticket, WorkName};
use crate::error::{ConfigError, Error};
use crate::format::input::Text;
use crate::format::{Compare, Fingerprints, RecordId};
use crate::instance::Once;
use crate::instance::detach::Detachable;

/// One annotated function, or one handler with `key_from`.
pub struct AnnotatedFunction {
    name: &'static str,
    location: &'static str,
    registered: OnceLock<Result<(), ConfigError>>,
}

impl AnnotatedFunction {
    /// `location` is the function's file and line.
    pub const fn new(name: &'static str, location: &'static str) -> Self {
        Self { name, location, registered: OnceLock::new() }
    }

    /// Finds the instance that serves this call, which decides how its arguments are compared.
    pub fn instance(options: &Options, once: Option<Once>) -> (Result<Once, ConfigError>, Compare) {
        let once = once.map_or_else(Once::current, Ok);
        let compare = once.as_ref().map_or(Compare::Bytes, |once| once.engine().defaults.with(options).compare);
        (once, compare)
    }

    /// Works out the call's id.
    pub fn prepare(
        &self,
        options: &Options,
        once: Result<Once, ConfigError>,
        key: Text,
        scope: Option<Text>,
        fingerprints: Result<Fingerprints, Error>,
    ) -> Result<PreparedCall, Error> {
        let once = once?;
        let name = self.name().map(|name| (name, WorkName::Function(name)));
        PreparedCall::new(once, name, options, &key, scope.as_ref(), fingerprints)
    }

    /// The name that its keys are under.
    pub fn name(&self) -> Result<&'static str, Error> {
        Ok(self.registered.get_or_init(|| self.register()).clone().map(|()| self.name)?)
    }

    /// Two functions with one name would answer with each other's results.
    fn register(&self) -> Result<(), ConfigError> {
        static LOCATIONS: Mutex<BTreeMap<&str, &str>> = Mutex::new(BTreeMap::new());
        let mut locations = LOCATIONS.lock();
        if let Some(other) = locations.get(self.name) {
            let Self { name, location, .. } = self;
            let problem = format!("the functions at {other} and {location} are both named {name:?}; give each its own");
            return Err(ConfigError::new("name", problem));
        }
        locations.insert(self.name, self.location);
        Ok(())
    }
}

/// The return type of a guarded function.
#[diagnostic::on_unimplemented(
    message = "an idempotent function must return a `Result`, not `{Self}`",
    label = "this cannot say that a call is in progress, or that its key was reused",
    note = "return `Result<{Self}, E>`, where `E` is `once::Error` or is `From<once::Error>`",
    note = "in an axum handler whose key is in its arguments, write `key_from` in place of `key`"
)]
pub trait Fallible {
    type Value;
    type Failure;
    fn into_result(self) -> Result<Self::Value, Self::Failure>;
    fn from_result(result: Result<Self::Value, Self::Failure>) -> Self;
}

#[diagnostic::do_not_recommend]
impl<T, E> Fallible for Result<T, E> {
    type Value = T;
    type Failure = E;

    fn into_result(self) -> Self {
        self
    }

    fn from_result(result: Self) -> Self {
        result
    }
}

/// Gives the closure of `store_err` the type of its argument.
pub fn error_filter<R: Fallible, P: Fn(&R::Failure) -> bool>(predicate: P) -> KeepErrors<P> {
    KeepErrors(predicate)
}

/// Runs or replays an annotated function.
pub async fn call<K, R, C, P, W, F>(
    call: Result<PreparedCall, Error>,
    recovered: Option<K>,
    codec: C,
    errors: P,
    work: W,
) -> R
where
    K: Ticket,
    R: Fallible<Failure: CarriesRefusal>,
    C: Codec<R::Value>,
    P: ErrorPolicy<R::Failure>,
    W: FnOnce(K::Connection) -> F,
    F: Future<Output = R>,
{
    let work = |connection| async { work(connection).await.into_result() };
    R::from_result(run::<K, _, _, _>(call, recovered, &codec, &errors, work).await.result)
}

/// Lets a call go on if its caller drops it.
pub struct Detach(Option<(Once, RecordId, Duration)>);

impl Detach {
    /// A recovered call has a task already, and must end with it.
    pub fn new<K>(call: &Result<PreparedCall, Error>, recovered: &Option<K>) -> Self {
        let call = call.as_ref().ok().filter(|_| recovered.is_none());
        Self(call.map(|PreparedCall { once, request }| (once.clone(), request.id, request.settings.detached_limit)))
    }

    pub async fn run<F: Future + Send + 'static>(self, call: F) -> F::Output {
        let call = Box::pin(call);
        let Some((once, id, limit)) = self.0 else { return call.await };
        // A call that moves to another task may still succeed, and cannot tell its caller that from there.
        let report = ReportOnDrop::new(id);
        let output = Detachable::new(&once, limit, None, call).await;
        report.dismiss();
        output
    }
}
