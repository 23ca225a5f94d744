//! MessagePack with one addition: a byte that marks each `Some`.
//!
//! MessagePack and JSON write `Some(x)` as `x`, so `Some(None)` and `Some(())` come back as `None`.
//! Only a value that holds such a `Some` is stored in this form.

mod read;
mod write;

pub(crate) use self::read::from_slice;
pub(crate) use self::write::to_vec;

/// No MessagePack value starts with this byte.
const SOME: u8 = 0xc1;
const NIL: u8 = 0xc0;
/// Each is followed by a count in four bytes. The shorter forms are not used, so a count can be filled in last.
const ARRAY: u8 = 0xdd;
const MAP: u8 = 0xdf;
