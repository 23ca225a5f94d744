//! A call's arguments on their way into its claim.

use super::difference::Pair;
use super::matching::{self, Parameter};
use super::saved::{RECEIVER, Saved, digest, serde_message};
use crate::engine::{ClaimRequest, Lease, RecoveryRequest, Start};
use crate::error::{BoxError, ConfigError, Error};
use crate::format::arguments::{self, Extractor};
use crate::format::input::Argument;
use crate::format::journal::Header;
use crate::function::call::PreparedCall;
use crate::function::codec::{Codec, MessagePack};
use crate::instance::Once;
use crate::recovery::recovered::Recovered;
use crate::recovery::registry::check_not_held;

const MAX_FUNCTION_INPUT: usize = 1 << 20;
const CHANGED: &str = "it comes back from its own serde as another value, as one with a skipped or masked field does";

/// The arguments of one call.
pub struct Saving<'a> {
    name: &'a str,
    /// With this, the arguments come from the store, and are not saved again.
    recovered: Option<Recovered>,
    saved: Result<Vec<u8>, Error>,
    parameters: Vec<Parameter>,
    room: usize,
}

impl<'a> Saving<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { recovered: Recovered::take(name), ..Self::for_job(name) }
    }

    /// Recovery never makes this call: it calls the job's work.
    pub fn for_job(name: &'a str) -> Self {
        Self { name, recovered: None, saved: Ok(Vec::new()), parameters: Vec::new(), room: MAX_FUNCTION_INPUT }
    }

    /// A request's limit is `max_body`, however much larger its saved form is.
    #[cfg(feature = "axum")]
    pub(crate) fn for_handler(name: &'a str) -> Self {
        Self { room: usize::MAX, ..Self::new(name) }
    }

    /// Whether recovery is making this call. Its key and scope are then known, and must not be evaluated again.
    pub fn is_recovered(&self) -> bool {
        self.recovered.is_some()
    }

    /// Returns the value as recovery would load it, so that every attempt sees the same one.
    pub fn save<T: Saved<M>, M>(
        &mut self,
        name: &'static str,
        value: &T,
        differs: impl Fn(Pair<T, M>) -> bool,
    ) -> Option<T> {
        if self.is_recovered() {
            return None;
        }
        self.parameters.push(Parameter::of::<T, M>(name));
        let content = value.content()?;
        let bytes = self.add(name, T::EXTRACTOR, || MessagePack.encode(content))?;
        let decode = || MessagePack.decode(&bytes).map(T::from_content);
        let copy = decode().and_then(|copy| {
            // A comparison says nothing if two copies differ too, as with `NaN` or a default that is the time.
            let is_changed = differs(Pair::new(value, &copy)) && !differs(Pair::new(&copy, &decode()?));
            if is_changed { Err(CHANGED.into()) } else { Ok(copy) }
        });
        copy.map_err(|cause| self.saved = Err(not_saved(name, cause))).ok()
    }

    /// Notes a `self` that is part of the fingerprint. Recovery must not finish the work on one that differs.
    pub fn note_receiver(&mut self, receiver: &(impl Argument + ?Sized)) {
        if !self.is_recovered() {
            self.add(RECEIVER, Extractor::Other, || MessagePack.encode(&digest(receiver)?));
        }
    }

    fn add(
        &mut self,
        name: &'static str,
        extractor: Extractor,
        encode: impl FnOnce() -> Result<Vec<u8>, BoxError>,
    ) -> Option<Vec<u8>> {
        let saved = self.saved.as_mut().ok()?;
        self.saved = Err(match encode() {
            Ok(bytes) if bytes.len() <= self.room => {
                self.room -= bytes.len();
                arguments::append(saved, name, extractor, &bytes);
                return Some(bytes);
            }
            Ok(_) => Error::InputTooLarge,
            Err(cause) => not_saved(name, cause),
        });
        None
    }

    /// A function's call with its input. In place of `None`, the one that recovery has claimed, with its lease.
    pub fn finish(mut self, call: Option<Result<PreparedCall, Error>>) -> (Result<PreparedCall, Error>, Option<Lease>) {
        if let Some(Recovered { once, request, lease }) = self.take_recovered() {
            return (Ok(PreparedCall { once, request }), Some(lease));
        }
        let call = call.unwrap_or(Err(Error::InProgress)).and_then(|PreparedCall { once, mut request }| {
            let attached = self.attach(&once, &mut request, false, Start::Foreground);
            attached.inspect_err(|error| once.engine().monitor.count(error.outcome()))?;
            Ok(PreparedCall { once, request })
        });
        (call, None)
    }

    pub(crate) fn take_recovered(&mut self) -> Option<Recovered> {
        self.recovered.take()
    }

    pub(crate) fn attach(
        self,
        once: &Once,
        request: &mut ClaimRequest,
        is_http: bool,
        start: Start,
    ) -> Result<(), Error> {
        check_not_held(self.name, request.settings.on_interrupt)?;
        check_will_be_finished(once, self.name, start)?;
        once.registry().note_saved_input();
        #[cfg(feature = "testing")]
        crate::step::crash::note_key(request.id);
        // A claim that timed out may still land, and recovery would then run the work a second time.
        request.settings.fail_open = false;
        let header = Header::first(is_http, self.name.to_owned());
        let arguments = self.saved?.into();
        let parameters = self.parameters;
        let would_drop = Box::new(move |saved: &_, own: &_| matching::would_drop(&parameters, saved, own));
        request.recovery = Some(Box::new(RecoveryRequest { header, arguments, start, would_drop }));
        Ok(())
    }
}

fn check_will_be_finished(once: &Once, name: &str, start: Start) -> Result<(), ConfigError> {
    let registry = once.registry();
    let is_shared = once.engine().is_shared();
    let fix = match registry.started() {
        _ if start == Start::Foreground && !is_shared => return Ok(()),
        None => "call `once.recovery().start()` at start-up, on the instance that serves it",
        Some(_) if !is_shared && registry.leaves_out(name) => "no other process has this store, so add it to `only`",
        Some(_) => return Ok(()),
    };
    Err(ConfigError::new("recover", format!("nothing would finish {name:?}; {fix}")))
}

/// The error is logged, so the value is taken out of serde's own messages. The type's own message is left as it is.
fn not_saved(name: &'static str, cause: BoxError) -> Error {
    Error::InputNotSaved(name, serde_message(&cause).map_or(cause, Into::into))
}
