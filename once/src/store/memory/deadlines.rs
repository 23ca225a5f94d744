//! Ids in the order of their deadlines.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use crate::format::RecordId;

/// Nanoseconds on the store's clock.
pub(super) type Timestamp = u64;

pub(super) type Deadline = (Timestamp, RecordId);

/// Keys with one TTL arrive in order, and a queue takes them in constant time. Only the others need the heap.
#[derive(Default)]
pub(super) struct Deadlines {
    in_order: VecDeque<Deadline>,
    out_of_order: BinaryHeap<Reverse<Deadline>>,
}

impl Deadlines {
    pub(super) fn push(&mut self, deadline: Deadline) {
        if self.in_order.back().is_none_or(|last| last.0 <= deadline.0) {
            self.in_order.push_back(deadline);
        } else {
            self.out_of_order.push(Reverse(deadline));
        }
    }

    pub(super) fn earliest(&self) -> Option<Timestamp> {
        let heads = [self.in_order.front(), self.out_of_order.peek().map(|Reverse(deadline)| deadline)];
        heads.into_iter().flatten().map(|(time, _)| *time).min()
    }

    pub(super) fn pop(&mut self) -> Option<Deadline> {
        if self.in_order.front().map(|(time, _)| *time) == self.earliest() {
            self.in_order.pop_front()
        } else {
            self.out_of_order.pop().map(|Reverse(deadline)| deadline)
        }
    }

    pub(super) fn shrink(&mut self) {
        self.in_order.shrink_to(self.in_order.len() * 2);
        self.out_of_order.shrink_to(self.out_of_order.len() * 2);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::property_tests::seeded())]

        /// `None` is a pop.
        #[test]
        fn the_earliest_comes_first(changes in prop::collection::vec(prop::option::weighted(0.7, 0u64..9), 0..40)) {
            let mut deadlines = Deadlines::default();
            let mut model = BinaryHeap::new();
            for change in changes {
                if let Some(time) = change {
                    deadlines.push((time, RecordId::from_bytes([0; 32])));
                    model.push(Reverse(time));
                } else {
                    prop_assert_eq!(deadlines.pop().map(|(time, _)| Reverse(time)), model.pop());
                }
                prop_assert_eq!(deadlines.earliest().map(Reverse), model.peek().copied());
            }
        }
    }
}
