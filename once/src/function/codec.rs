//! How a function's result becomes bytes, and comes back.
//!
//! ```
//! use std::net::IpAddr;
//! use once::codec;
//!
//! #[once::idempotent(key = host, codec = codec::from_fns(
//!     |address: &IpAddr| Ok(address.to_string().into_bytes()),
//!     |bytes| Ok(str::from_utf8(bytes)?.parse()?),
//! ))]
//! async fn allocate(host: &str) -> Result<IpAddr, once::Error> {
//!     Ok(IpAddr::from([192, 0, 2, 7]))
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), once::Error> {
//! assert_eq!(allocate("web").await?, allocate("web").await?);
//! # Ok(()) }
//! ```

use std::fmt;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

pub use super::errors::{ErrorPolicy, KeepErrors, ReleaseErrors};
#[cfg(feature = "tonic")]
pub use super::protobuf::{Prost, ProstResponse};
use super::round_trip::Original;
use crate::error::BoxError;
use crate::format::explicit_some;

/// Encodes and decodes results of type `T`.
#[diagnostic::on_unimplemented(
    message = "`{T}` cannot be stored for a replay",
    label = "a retry gets this back from the store",
    note = "derive `Serialize` and `Deserialize` for it and let it own its data, or pass `codec = ...`",
    note = "in an axum handler whose key is in its arguments, write `key_from` in place of `key`"
)]
pub trait Codec<T> {
    /// Turns a result into bytes.
    ///
    /// # Errors
    /// The caller still gets its result; a retry gets [`Error::Codec`](crate::Error::Codec).
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError>;

    /// Turns stored bytes back into a result.
    ///
    /// # Errors
    /// The caller gets [`Error::Codec`](crate::Error::Codec), and the work does not run.
    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError>;
}

/// The default: MessagePack with named fields.
///
/// It keeps `NaN`, tuple keys, `Some(None)`, `flatten` and `untagged`. Encoding fails for a value that would
/// come back as another.
#[derive(Debug, Clone, Copy, Default)]
pub struct MessagePack;

/// Opens a value in serde's human-readable form. No MessagePack value starts with this byte.
const HUMAN_READABLE: u8 = 0xc1;
/// Opens a value in which each `Some` is marked. No JSON starts with this either.
const EXPLICIT_SOME: [u8; 2] = [HUMAN_READABLE; 2];

/// A value that nests deeper is decoded on a stack of its own. Unoptimised, a decoder takes kilobytes for each level.
const SHALLOW: usize = 64;
const LARGE_STACK: usize = 64 << 20;

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Codec<T> for MessagePack {
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        let original = Original::new(value)?;
        verified(self, &original, Form::Compact.encode(value)?)
            // Inside `untagged`, `tag` and `flatten`, serde reads only the human-readable form of a
            // type that has two, such as an IP address.
            .or_else(|_| verified(self, &original, Form::Readable.encode(value)?))
            .or_else(|error| with_explicit_some(&original, value, error))
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        let form = Form::of(bytes);
        let rest = &bytes[form.prefix().len()..];
        Ok(with_stack_for(bytes, || match form {
            Form::Compact => rmp_serde::from_slice(rest),
            Form::Readable => T::deserialize(&mut rmp_serde::Deserializer::from_read_ref(rest).with_human_readable()),
            Form::ExplicitSome => explicit_some::from_slice(rest),
        })?)
    }
}

/// The ways in which [`MessagePack`] stores a value.
#[derive(Clone, Copy)]
pub(crate) enum Form {
    Compact,
    Readable,
    ExplicitSome,
}

impl Form {
    pub(crate) fn of(bytes: &[u8]) -> Self {
        let marked = [Self::ExplicitSome, Self::Readable].into_iter().find(|form| bytes.starts_with(form.prefix()));
        marked.unwrap_or(Self::Compact)
    }

    pub(crate) fn prefix(self) -> &'static [u8] {
        match self {
            Self::Compact => &[],
            Self::Readable => &[HUMAN_READABLE],
            Self::ExplicitSome => &EXPLICIT_SOME,
        }
    }

    pub(crate) fn encode(self, value: &impl Serialize) -> Result<Vec<u8>, BoxError> {
        match self {
            Self::Compact => Ok(rmp_serde::to_vec_named(value)?),
            Self::Readable => encode_readable(value),
            Self::ExplicitSome => Ok(explicit_some::to_vec(&EXPLICIT_SOME, value)?),
        }
    }
}

/// Runs what recurses as deep as the value in `bytes` nests.
pub(crate) fn with_stack_for<R>(bytes: &[u8], run: impl FnOnce() -> R) -> R {
    if may_be_deep(bytes) { stacker::grow(LARGE_STACK, run) } else { run() }
}

fn may_be_deep(bytes: &[u8]) -> bool {
    // Each level starts with one of these bytes, and counting them is far quicker than parsing.
    let markers = bytes.iter().filter(|byte| matches!(byte, 0x80..=0x9f | 0xc1 | 0xdc..=0xdf));
    markers.count() > SHALLOW && {
        let mut parser = rmp_serde::Deserializer::from_read_ref(bytes.strip_prefix(&[HUMAN_READABLE]).unwrap_or(bytes));
        parser.set_max_depth(SHALLOW);
        IgnoredAny::deserialize(&mut parser).is_err()
    }
}

/// For a value that a codec's own form has changed, with `error`.
fn with_explicit_some<T>(original: &Original<T>, value: &T, error: BoxError) -> Result<Vec<u8>, BoxError>
where
    T: Serialize + DeserializeOwned,
{
    if !original.has_some_null {
        return Err(error);
    }
    verified(&MessagePack, original, Form::ExplicitSome.encode(value)?)
}

/// MessagePack of serde's human-readable form, in which an id or an address is text, as a person writes it.
pub(crate) fn encode_readable(value: &(impl Serialize + ?Sized)) -> Result<Vec<u8>, BoxError> {
    let mut bytes = vec![HUMAN_READABLE];
    value.serialize(&mut rmp_serde::Serializer::new(&mut bytes).with_struct_map().with_human_readable())?;
    Ok(bytes)
}

/// JSON. Encoding fails for `NaN`, infinity, and maps whose keys are tuples or structs.
///
/// JSON cannot tell `Some(None)` or `Some(())` from `None`, so a value that holds one is stored as [`MessagePack`] stores it.
#[cfg(feature = "json")]
#[derive(Debug, Clone, Copy, Default)]
pub struct Json;

#[cfg(feature = "json")]
#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Codec<T> for Json {
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        let original = Original::new(value)?;
        verified(self, &original, serde_json::to_vec(value)?)
            .or_else(|error| with_explicit_some(&original, value, error))
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        if bytes.starts_with(&EXPLICIT_SOME) { MessagePack.decode(bytes) } else { Ok(serde_json::from_slice(bytes)?) }
    }
}

/// Passes `bytes` on only if a retry would decode them to the original.
fn verified<T: Serialize>(codec: &impl Codec<T>, original: &Original<T>, bytes: Vec<u8>) -> Result<Vec<u8>, BoxError> {
    if original.is_same_as(&codec.decode(&bytes)?)? {
        Ok(bytes)
    } else {
        Err("the value would be decoded as another".into())
    }
}

/// A codec made of two closures.
pub fn from_fns<T, E, D>(encode: E, decode: D) -> FromFns<E, D>
where
    E: Fn(&T) -> Result<Vec<u8>, BoxError>,
    D: Fn(&[u8]) -> Result<T, BoxError>,
{
    FromFns { encode, decode }
}

/// The codec that [`from_fns`] makes.
#[derive(Clone, Copy)]
pub struct FromFns<E, D> {
    encode: E,
    decode: D,
}

impl<T, E, D> Codec<T> for FromFns<E, D>
where
    E: Fn(&T) -> Result<Vec<u8>, BoxError>,
    D: Fn(&[u8]) -> Result<T, BoxError>,
{
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        (self.encode)(value)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        (self.decode)(bytes)
    }
}

impl<E, D> fmt::Debug for FromFns<E, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFns").finish_non_exhaustive()
    }
}
