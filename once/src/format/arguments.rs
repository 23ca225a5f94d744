//! The saved arguments of work with `recover`, as bytes.
//!
//! Each goes by its name. By position, a build that swaps two of one type would run with the wrong values.

use bytes::{Buf, Bytes};

use super::journal::{put_bytes, take_bytes, take_text};

/// The part of a request that an argument came from. It still identifies one whose binding has been renamed.
#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "recovery"), allow(unreachable_pub))]
pub enum Extractor {
    /// Format version 3 did not say.
    Unknown = 0,
    /// A function's argument, or any extractor that is not listed here.
    Other = 1,
    Json = 2,
    Form = 3,
    Path = 4,
    Query = 5,
}

impl Extractor {
    const ALL: [Self; 6] = [Self::Unknown, Self::Other, Self::Json, Self::Form, Self::Path, Self::Query];
}

#[derive(Debug)]
pub(crate) struct SavedArgument {
    pub(crate) name: String,
    #[cfg_attr(not(feature = "recovery"), allow(dead_code))]
    pub(crate) extractor: Extractor,
    pub(crate) value: Bytes,
}

pub(crate) fn append(out: &mut Vec<u8>, name: &str, extractor: Extractor, value: &[u8]) {
    put_bytes(out, name);
    out.push(extractor as u8);
    put_bytes(out, value);
}

/// `None` if they are damaged.
pub(crate) fn decode(mut bytes: Bytes) -> Option<Vec<SavedArgument>> {
    let mut arguments = Vec::new();
    while !bytes.is_empty() {
        let name = take_text(&mut bytes)?;
        let extractor = *Extractor::ALL.get(usize::from(bytes.try_get_u8().ok()?))?;
        arguments.push(SavedArgument { name, extractor, value: take_bytes(&mut bytes)? });
    }
    Some(arguments)
}

/// Puts the arguments of format version 3, which had only names and values, in today's form.
pub(super) fn from_version_3(mut bytes: Bytes) -> Option<Bytes> {
    let mut out = Vec::new();
    while !bytes.is_empty() {
        append(&mut out, &take_text(&mut bytes)?, Extractor::Unknown, &take_bytes(&mut bytes)?);
    }
    Some(out.into())
}
