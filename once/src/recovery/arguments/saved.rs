//! What saving and loading an argument share.

use serde::Serialize;
use serde::de::value::Error as ValueError;
use serde::de::{DeserializeOwned, Deserializer, Error as _, Visitor};

use crate::error::{BoxError, Error};
use crate::format::Compare;
use crate::format::arguments::Extractor;
use crate::format::input::{Argument, Arguments};

/// The name under which a method's `self` is noted.
pub(super) const RECEIVER: &str = "self";

/// An argument that can be saved. `M` only keeps the implementations for serde's types and for extractors apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be saved, so recovery could not pass it again",
    label = "with `recover`, this is saved with the key",
    note = "if it is the call's own data, derive `Serialize` and `Deserialize` for it and let it own its data",
    note = "if it is a pool, a client or the like, name it in `skip(..)` and give it to `once.recovery().provide(..)`",
    note = "in place of headers or a request, take an extractor that keeps only what the work needs"
)]
pub trait Saved<M>: Sized {
    const EXTRACTOR: Extractor = Extractor::Other;

    /// What is stored of it.
    type Content: Serialize + DeserializeOwned;

    /// `None` if nothing need be stored, since `absent` gives the same.
    fn content(&self) -> Option<&Self::Content>;

    fn from_content(content: Self::Content) -> Self;

    /// Its value for a key that has no such argument. Only an `Option` has one.
    fn absent() -> Option<Self> {
        None
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + DeserializeOwned> Saved<()> for T {
    type Content = T;

    fn content(&self) -> Option<&T> {
        Some(self)
    }

    fn from_content(content: T) -> T {
        content
    }

    fn absent() -> Option<T> {
        T::deserialize(Absent).ok()
    }
}

/// Gives `None` to an `Option`, and an error to every other type.
struct Absent;

impl<'de> Deserializer<'de> for Absent {
    type Error = ValueError;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, ValueError> {
        Err(ValueError::custom("it is not optional"))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, ValueError> {
        visitor.visit_none()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier ignored_any
    }
}

/// One of serde's own messages, less the value that it quotes. `None` for any other message, which could hold anything.
pub(super) fn serde_message(error: &BoxError) -> Option<String> {
    let message = error.to_string();
    let starts_with = |starts: &[&str]| starts.iter().any(|start| message.starts_with(start));
    if starts_with(&["missing field", "unknown field", "duplicate field", "invalid length", "data did not match"]) {
        return Some(message);
    }
    // `rmp-serde` has its own words for that, and a small number is its own marker.
    if starts_with(&["wrong msgpack marker"]) {
        return Some("invalid type".into());
    }
    let is_quoting = starts_with(&["invalid type", "invalid value", "unknown variant"]);
    let (found, expected) = message.rsplit_once(", expected ").filter(|_| is_quoting)?;
    let kind = found.split(['"', '`']).next()?.trim_end();
    Some(format!("{kind}, expected {expected}"))
}

pub(super) fn digest(receiver: &(impl Argument + ?Sized)) -> Result<String, Error> {
    Ok(hex::encode(Arguments::new(Compare::Bytes).and(receiver).finish()?.current.as_bytes()))
}
