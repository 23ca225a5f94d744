//! An argument that is a `tonic::Request` says who is calling, as a request to a handler does.

use crate::error::{ConfigError, Error};
use crate::format::Fingerprints;
use crate::instance::Once;

/// A call's fingerprints, on their way past each argument.
pub struct CallInput<'a> {
    pub once: &'a Result<Once, ConfigError>,
    pub has_scope: bool,
    pub fingerprints: Result<Fingerprints, Error>,
}

/// Asks, by autoref specialisation, whether an argument is a request.
pub struct MaybeRequest<'a, T: ?Sized>(pub &'a T);

/// Answers for every other argument.
pub trait NoCaller {
    fn add_caller(&self, _: &mut CallInput) {}
}

impl<T: ?Sized> NoCaller for &MaybeRequest<'_, T> {}

/// Answers for a request.
pub trait HasCaller {
    fn add_caller(&self, input: &mut CallInput);
}

#[cfg(feature = "tonic")]
mod tonic_requests {
    use std::mem::replace;

    use tonic::Request;
    use tonic::metadata::MetadataMap;

    use super::{CallInput, HasCaller, MaybeRequest};
    use crate::caller::Caller;
    use crate::error::Error;
    use crate::format::{Fingerprint, Fingerprints, FramedHash, MismatchDetails};

    macro_rules! requests {
        ($($request:ty),*) => {$(
            impl<M> HasCaller for MaybeRequest<'_, $request> {
                fn add_caller(&self, input: &mut CallInput) {
                    add_metadata(self.0.metadata(), input);
                }
            }
        )*};
    }

    requests!(Request<M>, &Request<M>, &mut Request<M>);

    fn add_metadata(metadata: &MetadataMap, CallInput { once, has_scope, fingerprints }: &mut CallInput) {
        let Ok(once) = once else { return };
        let mut caller = Caller::new(once.caller_headers(), None, *has_scope);
        caller.read(metadata.as_ref(), None);
        *fingerprints = replace(fingerprints, Err(Error::Mismatch)).map(|input| with_caller(input, caller));
    }

    fn with_caller(input: Fingerprints, caller: Caller) -> Fingerprints {
        let current = version_4(input.current, &caller);
        let details = move || {
            let in_every_format = |input| [input, version_3(input, &caller), version_4(input, &caller)];
            MismatchDetails {
                older: input.all().flat_map(in_every_format).collect(),
                headers: Some(caller.header_names()),
            }
        };
        Fingerprints::with_details(current, Box::new(details))
    }

    fn version_4(input: Fingerprint, caller: &Caller) -> Fingerprint {
        let mut hash = FramedHash::default();
        caller.add_to(hash.tag(b'4').tag(b'G').fixed(*input.as_bytes()), false);
        Fingerprint::from_bytes(hash.finish())
    }

    fn version_3(input: Fingerprint, caller: &Caller) -> Fingerprint {
        let mut hash = FramedHash::default();
        caller.add_named_credentials(hash.tag(b'G').fixed(*input.as_bytes()), false);
        caller.version_3(Fingerprint::from_bytes(hash.finish()))
    }
}
