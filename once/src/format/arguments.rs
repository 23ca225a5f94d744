//! The saved arguments of work with `recover`, as bytes.
//!
//! Each goes by its name. By position, a build that swaps two of one type would run with the wrong values.

use bytes::Bytes;

use super::journal::{take_bytes, take_text};

#[cfg(feature = "recovery")]
pub(crate) fn append(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    super::journal::put_bytes(out, name);
    super::journal::put_bytes(out, value);
}

/// `None` if they are damaged.
pub(crate) fn decode(mut bytes: Bytes) -> Option<Vec<(String, Bytes)>> {
    let mut arguments = Vec::new();
    while !bytes.is_empty() {
        arguments.push((take_text(&mut bytes)?, take_bytes(&mut bytes)?));
    }
    Some(arguments)
}
