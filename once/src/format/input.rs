//! The values of `key`, `scope` and `fingerprint`, and what the compiler says when one has the wrong type.

use std::fmt::{Display, Write};

use serde::Serialize;

use super::value::ValueHasher;
use super::{Compare, Fingerprints};
use crate::error::Error;

/// A key or a scope as text, or nothing if its `Display` failed.
#[derive(Debug, Clone)]
pub struct Text(Option<String>);

/// Formats a key or a scope.
pub fn text<T: Display + ?Sized>(value: &T) -> Text {
    let mut text = String::new();
    Text(write!(text, "{value}").ok().map(|()| text))
}

impl Text {
    pub(crate) fn as_key(&self) -> Result<&str, Error> {
        self.0.as_deref().ok_or(Error::InvalidKey("could not be formatted"))
    }

    pub(crate) fn as_scope(&self) -> Result<&str, Error> {
        self.0.as_deref().filter(|scope| !scope.is_empty()).ok_or(Error::InvalidScope)
    }
}

#[cfg(feature = "axum")]
impl From<String> for Text {
    fn from(text: String) -> Self {
        Self(Some(text))
    }
}

/// A value that can be part of a fingerprint.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not `Serialize`, so a retry cannot be compared with the first call",
    label = "this is part of the fingerprint",
    note = "derive `Serialize` for it, or leave the argument out with `skip(..)` if it does not change the result",
    note = "in an axum handler whose key is in its arguments, write `key_from` in place of `key`"
)]
pub trait Argument {
    /// Adds this value.
    fn add_to(&self, inputs: &mut ValueHasher);
}

#[diagnostic::do_not_recommend]
impl<T: Serialize + ?Sized> Argument for T {
    fn add_to(&self, inputs: &mut ValueHasher) {
        inputs.and(self);
    }
}

/// The fingerprint of a call, one argument at a time.
#[derive(Debug)]
pub struct Arguments {
    bytes: ValueHasher,
    content: Option<Box<ValueHasher>>,
}

impl Arguments {
    /// Starts with no arguments.
    pub fn new(compare: Compare) -> Self {
        Self {
            bytes: ValueHasher::new(Compare::Bytes),
            content: (compare == Compare::Content).then(|| Box::new(ValueHasher::new(compare))),
        }
    }

    /// Adds an argument.
    pub fn and<T: Argument + ?Sized>(&mut self, argument: &T) -> &mut Self {
        argument.add_to(&mut self.bytes);
        if let Some(content) = &mut self.content {
            argument.add_to(content);
        }
        self
    }

    /// The fingerprint.
    pub fn finish(&mut self) -> Result<Fingerprints, Error> {
        let bytes = self.bytes.finish()?;
        let Some(content) = &mut self.content else { return Ok(bytes) };
        let content = content.finish()?;
        Ok(Fingerprints::new(content.current, content.all().chain(bytes.all())))
    }
}
