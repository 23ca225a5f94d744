//! Which saved argument goes to which parameter of this build.

use std::panic::catch_unwind;

use bytes::Bytes;

use super::Saved;
use super::strict::{self, Unread};
use crate::format::arguments::{self, Extractor, SavedArgument};

/// A parameter whose argument is saved.
#[derive(Debug, Clone, Copy)]
pub struct Parameter {
    pub(super) name: &'static str,
    extractor: Extractor,
    is_optional: fn() -> bool,
    drops_part_of: fn(&[u8]) -> bool,
}

impl Parameter {
    pub fn of<T: Saved<M>, M>(name: &'static str) -> Self {
        Self {
            name,
            extractor: T::EXTRACTOR,
            is_optional: || T::absent().is_some(),
            drops_part_of: |saved| matches!(strict::decode::<T::Content>(saved), Err(Unread::Dropped(_))),
        }
    }

    /// Whether this is `saved` under a new name. Only an extractor of the request can be, since its type says what it is.
    fn is_renamed(&self, saved: &SavedArgument) -> bool {
        // The parts of a path go by position, so `(from, to)` is not `(to, from)`.
        let position = |names: &str, name| names.split(',').position(|other| other == name);
        let has_moved = |(at, name)| position(&saved.name, name).is_some_and(|saved_at| saved_at != at);
        let is_reordered = self.extractor == Extractor::Path && self.name.split(',').enumerate().any(has_moved);
        self.extractor != Extractor::Other && !is_reordered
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
/// The retry brings its own input, so it need not be able to decode the saved one.
pub(super) fn would_drop(parameters: &[Parameter], saved: &Bytes, own: &Bytes) -> bool {
    let (Some(saved), Some(own)) = (arguments::decode(saved.clone()), arguments::decode(own.clone())) else {
        return true;
    };
    let indexes = assign(parameters, &saved);
    saved.iter().enumerate().any(|(index, SavedArgument { value, .. })| {
        let value = &value[..];
        let is_kept = strict::is_none(value) || own.iter().any(|argument| argument.value == value);
        let parameter = indexes.iter().position(|assigned| *assigned == Some(index)).map(|at| parameters[at]);
        !is_kept && parameter.is_none_or(|it| catch_unwind(|| (it.drops_part_of)(value)).unwrap_or(false))
    })
}
