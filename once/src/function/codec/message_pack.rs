//! Results as MessagePack, in the first of its forms that decodes to the same value.

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::contract::Codec;
use crate::error::BoxError;
use crate::format::explicit_some;
use crate::function::round_trip::Original;

/// The default: MessagePack with named fields.
///
/// It keeps `NaN`, tuple keys, `Some(None)`, `flatten` and `untagged`. Encoding fails for a value that would
/// come back as another.
#[derive(Debug, Clone, Copy, Default)]
pub struct MessagePack;

/// Opens a value in serde's human-readable form. No MessagePack value starts with this byte.
const HUMAN_READABLE: u8 = 0xc1;
/// Opens a value in which each `Some` is marked. No JSON starts with this either.
pub(super) const EXPLICIT_SOME: [u8; 2] = [HUMAN_READABLE; 2];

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
pub(super) fn with_explicit_some<T>(original: &Original<T>, value: &T, error: BoxError) -> Result<Vec<u8>, BoxError>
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

/// Passes `bytes` on only if a retry would decode them to the original.
pub(super) fn verified<T: Serialize>(
    codec: &impl Codec<T>,
    original: &Original<T>,
    bytes: Vec<u8>,
) -> Result<Vec<u8>, BoxError> {
    if original.is_same_as(&codec.decode(&bytes)?)? {
        Ok(bytes)
    } else {
        Err("the value would be decoded as another".into())
    }
}
