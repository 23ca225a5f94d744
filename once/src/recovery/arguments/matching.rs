//! Which saved argument goes to which parameter of this build.

use std::panic::catch_unwind;

use bytes::Bytes;

use super::saved::Saved;
use super::strict;
use super::tree::{Node, Value};
use crate::format::arguments::{self, Extractor, SavedArgument};

/// A parameter whose argument is saved.
#[derive(Debug, Clone, Copy)]
pub struct Parameter {
    pub(super) name: &'static str,
    extractor: Extractor,
    is_optional: fn() -> bool,
    reads_all_of: fn(&[u8]) -> bool,
}

impl Parameter {
    pub fn of<T: Saved<M>, M>(name: &'static str) -> Self {
        Self {
            name,
            extractor: T::EXTRACTOR,
            is_optional: || T::absent().is_some(),
            reads_all_of: |saved| strict::decode::<T::Content>(saved).is_ok(),
        }
    }

    /// Whether this is `saved` under a new name. Only an extractor of the request can be, since its type says what it is.
    fn is_renamed(&self, saved: &SavedArgument) -> bool {
        self.extractor != Extractor::Other && !(self.extractor == Extractor::Path && self.is_reordered(saved))
    }

    /// The parts of a tuple go by position, so `(from, to)` is not `(to, from)`.
    fn is_reordered(&self, saved: &SavedArgument) -> bool {
        let [names, saved_names] = [self.name, &saved.name].map(|names| names.split(',').collect::<Vec<_>>());
        let has_moved = |(name, saved_name): (&&str, &&str)| name != saved_name && saved_names.contains(name);
        let is_tuple = || Node::parse(&saved.value).is_some_and(|tree| matches!(tree.value, Value::List(_)));
        // A `_` has no name, so only as many names as before can be compared by their places.
        names.len() == saved_names.len() && names.iter().zip(&saved_names).any(has_moved) && is_tuple()
    }
}

/// For each parameter, the index of its saved argument, if it has one.
pub(super) fn assign(parameters: &[Parameter], saved: &[SavedArgument]) -> Vec<Option<usize>> {
    let mut assignment = Assignment { parameters, saved, indexes: vec![None; parameters.len()] };
    assignment.pair(|parameter, saved| {
        saved.name == parameter.name && [parameter.extractor, Extractor::Unknown].contains(&saved.extractor)
    });
    assignment.pair(|parameter, saved| saved.extractor == parameter.extractor && parameter.is_renamed(saved));
    assignment.pair_by_position();
    assignment.pair(|parameter, saved| saved.name == parameter.name);
    assignment.indexes
}

struct Assignment<'a> {
    parameters: &'a [Parameter],
    saved: &'a [SavedArgument],
    indexes: Vec<Option<usize>>,
}

impl Assignment<'_> {
    /// Gives each parameter that has no argument yet the first free one that fits.
    fn pair(&mut self, fits: impl Fn(&Parameter, &SavedArgument) -> bool) {
        for (at, parameter) in self.parameters.iter().enumerate() {
            let is_free = |index: &usize| !self.indexes.contains(&Some(*index));
            let fitting = || (0..self.saved.len()).filter(is_free).find(|index| fits(parameter, &self.saved[*index]));
            self.indexes[at] = self.indexes[at].or_else(fitting);
        }
    }

    /// Format version 3 saved no extractors. A renamed one is known there by its place, if all else is as it was.
    fn pair_by_position(&mut self) {
        let is_not_new = |at: &usize| self.indexes[*at].is_some() || !(self.parameters[*at].is_optional)();
        let old: Vec<_> = (0..self.parameters.len()).filter(is_not_new).collect();
        let is_in_place = |(index, at): (usize, &usize)| match self.indexes[*at] {
            Some(assigned) => assigned == index,
            None => {
                self.saved[index].extractor == Extractor::Unknown && self.parameters[*at].is_renamed(&self.saved[index])
            }
        };
        if old.len() == self.saved.len() && old.iter().enumerate().all(is_in_place) {
            old.into_iter().enumerate().for_each(|(index, at)| self.indexes[at] = Some(index));
        }
    }
}

/// Whether a retry that has the arguments `own` would run without a part of what the first call gave.
///
/// It need not be able to decode a saved argument if its own holds all of that.
pub(super) fn would_drop(parameters: &[Parameter], saved: &Bytes, own: &Bytes) -> bool {
    let (Some(saved), Some(own)) = (arguments::decode(saved.clone()), arguments::decode(own.clone())) else {
        return true;
    };
    let indexes = assign(parameters, &saved);
    !saved.iter().enumerate().all(|(index, SavedArgument { value, .. })| {
        let value = &value[..];
        let parameter = indexes.iter().position(|assigned| *assigned == Some(index)).map(|at| parameters[at]);
        let holds_it = |argument: &SavedArgument| match parameter {
            Some(parameter) => argument.name == parameter.name && strict::is_part_of(value, &argument.value),
            None => argument.value == value,
        };
        strict::is_none(value)
            || own.iter().any(holds_it)
            || parameter.is_some_and(|it| catch_unwind(|| (it.reads_all_of)(value)).unwrap_or(false))
    })
}
