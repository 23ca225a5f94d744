//! Decodes a saved value only if the type takes all of it.
//!
//! serde skips a field that it does not know, and inside `flatten` and `untagged` it does so where no deserializer can
//! see. So the decoded value is encoded again, and must hold all that was saved. Where the two differ for a good reason,
//! such as an `alias`, a probe confirms that the part is read: with nonsense in its place, decoding must fail, or
//! give a value of another shape.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::tree::{Node, Value};
use crate::error::BoxError;
use crate::function::codec::{Codec, Form, MessagePack, with_stack_for};

/// Past either bound, the value counts as not read. Each probe decodes all of it.
const MAX_PROBES: usize = 256;
const MAX_STEPS_PER_BYTE: usize = 64;

/// In MessagePack: `[[[]]]`, and a string of one control character.
const OTHER_SHAPE: &[u8] = &[0x91, 0x91, 0x90];
const OTHER_TEXT: &[u8] = &[0xa1, 0x01];

pub(super) enum Unread {
    Undecodable(BoxError),
    /// The type would drop or change a part: this field, if it is one.
    Dropped(Option<String>),
}

pub(super) fn decode<T: Serialize + DeserializeOwned>(saved: &[u8]) -> Result<T, Unread> {
    let value: T = MessagePack.decode(saved).map_err(Unread::Undecodable)?;
    let form = Form::of(saved);
    with_stack_for(saved, || {
        let again = form.encode(&value).map_err(|_| Unread::Dropped(None))?;
        if again == saved {
            return Ok(());
        }
        let size = |bytes: &[u8]| Node::parse(bytes).map(|tree| tree.size());
        let size_again = LazyCell::new(|| size(&again));
        let is_noticed = |probe: &[u8]| {
            let probed = MessagePack.decode(probe).and_then(|value: T| form.encode(&value));
            probed.map_or(true, |probed| size(&probed) != *size_again)
        };
        compare(saved, &again, &is_noticed)
    })?;
    Ok(value)
}

/// Whether a saved value is `None`, which no build can lose anything of.
pub(super) fn is_none(saved: &[u8]) -> bool {
    saved == [rmp::Marker::Null.to_u8()]
}

/// Whether `other` holds all of `saved`, as it is.
pub(super) fn is_part_of(saved: &[u8], other: &[u8]) -> bool {
    saved == other || with_stack_for(saved, || with_stack_for(other, || compare(saved, other, &|_| false).is_ok()))
}

fn compare(saved: &[u8], again: &[u8], is_noticed: &dyn Fn(&[u8]) -> bool) -> Result<(), Unread> {
    let trees = Node::parse(saved).zip(Node::parse(again));
    let (saved_tree, tree_again) = trees.ok_or(Unread::Dropped(None))?;
    let steps_left = saved.len().saturating_mul(MAX_STEPS_PER_BYTE);
    let mut comparison = Comparison { saved, is_noticed, probes: HashMap::new(), steps_left };
    comparison.check(&saved_tree, &tree_again, Place::default()).map_err(|Lost(field)| Unread::Dropped(field))
}

type Entries<'a> = [(Node<'a>, Node<'a>)];

/// With the name of a field that is missing.
struct Lost(Option<String>);

/// Stands for one field of one type, so that the items of a long list share a probe. It is a hash of the field's name
/// and of the names beside it.
type Place = u64;

struct Comparison<'a> {
    saved: &'a [u8],
    is_noticed: &'a dyn Fn(&[u8]) -> bool,
    /// Whether this nonsense was noticed in this place.
    probes: HashMap<(Place, &'static [u8]), bool>,
    steps_left: usize,
}

impl Comparison<'_> {
    /// Checks that `again`, the same part of the decoded value, holds all of `saved`.
    fn check(&mut self, saved: &Node, again: &Node, place: Place) -> Result<(), Lost> {
        self.steps_left = self.steps_left.checked_sub(1 + saved.value.len() + again.value.len()).ok_or(Lost(None))?;
        let is_kept = match (&saved.value, &again.value) {
            (Value::Nil, _) => true,
            (Value::Map(saved), Value::Map(again)) => return self.check_fields(saved, again),
            (Value::List(saved), Value::List(again)) => return self.check_items(saved, again, place),
            (saved, again) if saved == again => true,
            // A variant's alias, or a string that is now parsed. With `serde(other)`, any text would decode.
            (Value::Text(_), Value::Text(_)) => self.is_read(saved, OTHER_TEXT, place),
            // A type that is written in another way, such as a `u128`.
            (Value::Text(_), Value::Integer(_) | Value::Float(_) | Value::List(_))
            | (Value::Integer(_) | Value::Float(_), Value::Text(_)) => self.is_read(saved, OTHER_SHAPE, place),
            _ => false,
        };
        is_kept.then_some(()).ok_or(Lost(None))
    }

    fn check_items(&mut self, saved: &[Node], again: &[Node], place: Place) -> Result<(), Lost> {
        if saved.len() > again.len() {
            return Err(Lost(None));
        }
        let in_order = saved.iter().zip(again).try_for_each(|(saved, again)| self.check(saved, again, place));
        // A set has no order.
        in_order.or_else(|lost| {
            let mut pairs = sorted(saved).zip(sorted(again));
            pairs.try_for_each(|(saved, again)| self.check(saved, again, place)).map_err(|_| lost)
        })
    }

    fn check_fields(&mut self, saved: &Entries, again: &Entries) -> Result<(), Lost> {
        let hash = |seed: Place, name: &Node| FixedState::default().hash_one((seed, name.value.text()));
        let names = saved.iter().chain(again).fold(0, |seed, (name, _)| hash(seed, name));
        let mut new_fields: Vec<_> = again.iter().filter(|(name, _)| field(saved, name).is_none()).collect();
        for (name, value) in saved.iter().filter(|(_, value)| value.value != Value::Nil) {
            let place = hash(names, name);
            if let Some(again) = field(again, name) {
                self.check(value, again, place)?;
                continue;
            }
            // A field with an `alias` has another name now, and `skip_serializing_if` leaves out an empty one.
            let renamed = new_fields.iter().position(|(_, again)| self.check(value, again, place).is_ok());
            let is_explained = renamed.map(|at| new_fields.swap_remove(at)).is_some() || is_empty(value);
            if !is_explained || !self.is_read(value, OTHER_SHAPE, place) {
                return Err(Lost(name.value.text().map(|name| String::from_utf8_lossy(name).into())));
            }
        }
        Ok(())
    }

    /// Whether the type notices `nonsense` in place of `part`.
    fn is_read(&mut self, part: &Node, nonsense: &'static [u8], place: Place) -> bool {
        let Self { saved, is_noticed, probes, .. } = self;
        let may_probe = probes.len() < MAX_PROBES;
        let probe =
            || may_probe && is_noticed(&[&saved[..part.span.start], nonsense, &saved[part.span.end..]].concat());
        *probes.entry((place, nonsense)).or_insert_with(probe)
    }
}

fn sorted<'a>(items: &'a [Node<'a>]) -> impl Iterator<Item = &'a Node<'a>> {
    let mut items: Vec<_> = items.iter().collect();
    items.sort_unstable();
    items.into_iter()
}

fn field<'a>(entries: &'a Entries<'a>, name: &Node<'a>) -> Option<&'a Node<'a>> {
    entries.binary_search_by(|(other, _)| other.cmp(name)).ok().map(|at| &entries[at].1)
}

fn is_empty(node: &Node) -> bool {
    let is_zero = matches!(node.value, Value::Bool(false) | Value::Integer(0) | Value::Text([]));
    is_zero || (matches!(node.value, Value::List(_) | Value::Map(_)) && node.value.len() == 0)
}
