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
    use tonic::Request;
    use tonic::metadata::MetadataMap;

    use super::{CallInput, HasCaller, MaybeRequest};
    use crate::caller::Caller;
    use crate::format::{Fingerprint, FramedHash};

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
        let (Ok(once), Ok(fingerprints)) = (once, fingerprints) else { return };
        let caller = Caller { headers: metadata.as_ref(), target_host: None, key_header: None, has_scope: *has_scope };
        *fingerprints = fingerprints.upgraded(|fingerprint| {
            let mut hash = FramedHash::default();
            once.caller_headers().add_credentials(hash.tag(b'G').fixed(*fingerprint.as_bytes()), &caller, false);
            once.caller_headers().bind(Fingerprint::from_bytes(hash.finish()), &caller)
        });
    }
}
