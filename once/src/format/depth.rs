//! How deep a value may nest. Serializers recurse, so without a limit a deep value overflows the stack.

/// The same as the MessagePack decoder's.
const MAX_DEPTH: u16 = 1024;

/// How a value sits inside its parent.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(crate) enum Nesting {
    /// In a struct, tuple, sequence or map.
    #[default]
    Member,
    Newtype,
    Some,
}

/// Counts levels as a reader would: `Some`, and a newtype around a container, add none of their own.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Depth {
    levels: u16,
    last: Nesting,
}

impl Depth {
    pub(crate) fn enter<E: serde::ser::Error>(self, nesting: Nesting) -> Result<Self, E> {
        let is_level = match nesting {
            Nesting::Member => self.last != Nesting::Newtype,
            Nesting::Newtype => true,
            Nesting::Some => self.last == Nesting::Some,
        };
        match self.levels + u16::from(is_level) {
            ..MAX_DEPTH => Ok(Self { levels: self.levels + u16::from(is_level), last: nesting }),
            _ => Err(E::custom(format_args!("the value nests {MAX_DEPTH} levels deep or more"))),
        }
    }
}
