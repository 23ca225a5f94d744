//! Saving a call's arguments with its claim, and loading them for recovery.

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::registry::Registry;
use super::takeover::Recovered;
use crate::engine::{ClaimRequest, Lease, OnInterrupt, RecoveryRequest, Start};
use crate::error::{BoxError, ConfigError, Error};
use crate::format::input::{Argument, Arguments};
use crate::format::journal::Header;
use crate::format::{Compare, arguments};
use crate::function::call::PreparedCall;
use crate::function::codec::{Codec, MessagePack};
use crate::instance::Once;

const MAX_INPUT: usize = 1 << 20;
const RECEIVER: &str = "self";

/// An argument that can be saved. `M` only keeps the implementations for serde's types and for extractors apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be saved, so recovery could not pass it again",
    label = "with `recover`, this is saved with the key",
    note = "if it is the call's own data, derive `Serialize` and `Deserialize` for it and let it own its data",
    note = "if it is a pool, a client or the like, name it in `skip(..)` and give it to `once.recovery().provide(..)`",
    note = "in place of headers or a request, take an extractor that keeps only what the work needs"
)]
pub trait Saved<M>: Sized {
    fn encode(&self) -> Result<Vec<u8>, BoxError>;
    fn decode(bytes: &[u8]) -> Result<Self, BoxError>;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Saved<()> for T {
    fn encode(&self) -> Result<Vec<u8>, BoxError> {
        MessagePack.encode(self)
    }

    fn decode(bytes: &[u8]) -> Result<Self, BoxError> {
        MessagePack.decode(bytes)
    }
}

/// The arguments of one call, on their way into its claim.
pub struct Saving<'a> {
    name: &'a str,
    /// With this, the arguments come from the store, and are not saved again.
    recovered: Option<Recovered>,
    saved: Result<Vec<u8>, Error>,
    room: usize,
}

impl<'a> Saving<'a> {
    pub fn new(name: &'a str) -> Self {
        Self { name, recovered: Recovered::take(name), saved: Ok(Vec::new()), room: MAX_INPUT }
    }

    /// Whether recovery is making this call. Its key and scope are then known, and must not be evaluated again.
    pub fn is_recovered(&self) -> bool {
        self.recovered.is_some()
    }

    /// Returns the value as recovery would load it, so that every attempt sees the same one.
    pub fn save<T: Saved<M>, M>(&mut self, name: &'static str, value: &T) -> Option<T> {
        let bytes = self.add(name, || value.encode())?;
        T::decode(&bytes).map_err(|cause| self.saved = Err(Error::InputNotSaved(name, cause))).ok()
    }

    /// Notes a `self` that is part of the fingerprint. Recovery must not finish the work on one that differs.
    pub fn note_receiver(&mut self, receiver: &(impl Argument + ?Sized)) {
        self.add(RECEIVER, || digest(receiver)?.encode());
    }

    fn add(&mut self, name: &'static str, encode: impl FnOnce() -> Result<Vec<u8>, BoxError>) -> Option<Vec<u8>> {
        let saved = self.saved.as_mut().ok().filter(|_| self.recovered.is_none())?;
        self.saved = Err(match encode() {
            Ok(bytes) if bytes.len() <= self.room => {
                self.room -= bytes.len();
                arguments::append(saved, name, &bytes);
                return Some(bytes);
            }
            Ok(_) => Error::InputTooLarge,
            Err(cause) => Error::InputNotSaved(name, cause),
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

    pub(super) fn take_recovered(&mut self) -> Option<Recovered> {
        self.recovered.take()
    }

    pub(super) fn attach(
        self,
        once: &Once,
        request: &mut ClaimRequest,
        is_http: bool,
        start: Start,
    ) -> Result<(), Error> {
        check_not_held(self.name, request.settings.on_interrupt)?;
        check_will_be_finished(once, self.name, start)?;
        // A claim that timed out may still land, and recovery would then run the work a second time.
        request.settings.fail_open = false;
        let header = Header::first(is_http, self.name.to_owned());
        request.recovery = Some(Box::new(RecoveryRequest { header, arguments: self.saved?.into(), start }));
        Ok(())
    }
}

fn check_will_be_finished(once: &Once, name: &str, start: Start) -> Result<(), ConfigError> {
    let registry = Registry::of(once);
    let is_shared = once.engine().is_shared();
    let fix = match registry.started() {
        _ if start == Start::Foreground && !is_shared => return Ok(()),
        None => "call `once.recovery().start()` at start-up, on the instance that serves it",
        Some(_) if !is_shared && registry.leaves_out(name) => "no other process has this store, so add it to `only`",
        Some(_) => return Ok(()),
    };
    Err(ConfigError::new("recover", format!("nothing would finish {name:?}; {fix}")))
}

pub(super) fn check_not_held(name: &str, on_interrupt: OnInterrupt) -> Result<(), ConfigError> {
    if on_interrupt == OnInterrupt::Hold {
        let problem = format!(r#"recovery would run {name:?} again, which "hold" forbids; set it to "retry" there"#);
        return Err(ConfigError::new("on_interrupt", problem));
    }
    Ok(())
}

fn digest(receiver: &(impl Argument + ?Sized)) -> Result<String, Error> {
    Ok(hex::encode(Arguments::new(Compare::Bytes).and(receiver).finish()?.current.as_bytes()))
}

/// A key's saved arguments, until each has been taken.
pub struct Loading(Vec<(String, Bytes)>);

impl Loading {
    pub(super) fn new(saved: Bytes) -> Result<Self, Unloadable> {
        arguments::decode(saved).map(Self).ok_or_else(|| Unloadable("its input is damaged".into()))
    }

    pub fn load<T: Saved<M>, M>(&mut self, name: &str) -> Result<T, Unloadable> {
        let at = self.0.iter().position(|(saved, _)| saved == name);
        let (_, bytes) = self.0.swap_remove(at.ok_or_else(|| Unloadable(format!("it has no argument `{name}`")))?);
        // The codec's message may quote the value.
        T::decode(&bytes).map_err(|_| Unloadable(format!("its argument `{name}` does not decode")))
    }

    pub fn check_receiver(&mut self, receiver: &(impl Argument + ?Sized)) -> Result<(), Unloadable> {
        let is_same = digest(receiver).ok() == Some(self.load::<String, ()>(RECEIVER)?);
        is_same.then_some(()).ok_or_else(|| Unloadable("it was called on another `self` than the one provided".into()))
    }

    /// Running without an argument that the caller gave could do something else than was asked.
    pub(super) fn finish(self) -> Result<(), Unloadable> {
        self.0.first().map_or(Ok(()), |(name, _)| Err(Unloadable(format!("this build does not take its `{name}`"))))
    }
}

/// Why this build cannot finish a key. It never holds a saved value.
pub struct Unloadable(pub(super) String);

impl Unloadable {
    pub(super) fn unreadable() -> Self {
        Self("it is damaged, in a later format, or sealed with an unknown key".into())
    }
}
