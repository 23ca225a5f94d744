//! A key's saved arguments on their way into a recovered attempt.

use bytes::Bytes;

use super::matching::{self, Parameter};
use super::saved::{RECEIVER, Saved, digest, serde_message};
use super::strict::{self, Unread};
use crate::format::arguments::{self, SavedArgument};
use crate::format::input::Argument;
use crate::function::codec::{Codec, MessagePack};

pub struct Loading {
    receiver: Option<Bytes>,
    /// For each parameter that has not been loaded: its name, and its saved value if it has one.
    values: std::vec::IntoIter<(&'static str, Option<Bytes>)>,
}

impl Loading {
    /// Fails if the caller gave an argument that no parameter takes. Without it, the work could do something else
    /// than was asked.
    pub(crate) fn new(parameters: &[Parameter], saved: Bytes) -> Result<Self, Unloadable> {
        let mut saved = arguments::decode(saved).ok_or_else(|| Unloadable("its input is damaged".into()))?;
        let receiver = saved.iter().position(|argument| argument.name == RECEIVER).map(|at| saved.remove(at).value);
        let indexes = matching::assign(parameters, &saved);
        for (index, SavedArgument { name, value, .. }) in saved.iter().enumerate() {
            if !indexes.contains(&Some(index)) && !strict::is_none(value) {
                return Err(Unloadable::not_taken(name));
            }
        }
        let values = indexes.into_iter().map(|index| Some(saved[index?].value.clone()));
        let values: Vec<_> = parameters.iter().map(|parameter| parameter.name).zip(values).collect();
        Ok(Self { receiver, values: values.into_iter() })
    }

    /// The argument of the next parameter.
    pub fn load<T: Saved<M>, M>(&mut self) -> Result<T, Unloadable> {
        let (name, value) = self.values.next().unwrap_or_default();
        let Some(value) = value else { return T::absent().ok_or_else(|| Unloadable::missing(name)) };
        strict::decode(&value).map(T::from_content).map_err(|unread| {
            Unloadable(match unread {
                Unread::Undecodable(error) => {
                    let cause = serde_message(&error).map(|cause| format!(": {cause}")).unwrap_or_default();
                    format!("its argument `{name}` does not decode{cause}")
                }
                Unread::Dropped(Some(field)) => format!("this build would drop the field `{field}` of its `{name}`"),
                Unread::Dropped(None) => format!("this build would drop or change a part of its `{name}`"),
            })
        })
    }

    pub fn check_receiver(&mut self, receiver: &(impl Argument + ?Sized)) -> Result<(), Unloadable> {
        let saved = self.receiver.take().ok_or_else(|| Unloadable::missing(RECEIVER))?;
        let is_same = digest(receiver).is_ok_and(|digest| MessagePack.decode(&saved).ok() == Some(digest));
        is_same.then_some(()).ok_or_else(|| Unloadable("it was called on another `self` than the one provided".into()))
    }

    pub(crate) fn finish(self) -> Result<(), Unloadable> {
        self.receiver.map_or(Ok(()), |_| Err(Unloadable::not_taken(RECEIVER)))
    }
}

/// Why this build cannot finish a key. It never holds a saved value.
pub struct Unloadable(pub(crate) String);

impl Unloadable {
    pub(crate) fn unreadable() -> Self {
        Self("it is damaged, in a later format, or sealed with an unknown key".into())
    }

    fn missing(name: &str) -> Self {
        Self(format!("it has no argument `{name}`"))
    }

    fn not_taken(name: &str) -> Self {
        Self(format!("this build does not take its `{name}`"))
    }
}
