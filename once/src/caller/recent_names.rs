//! The roles of the header names that a thread has seen lately. A service's requests share a few dozen names.

use std::cell::RefCell;
use std::hash::BuildHasher;

use foldhash::fast::FixedState;

use super::search::Role;

const SLOTS: usize = 128;
/// A longer name is searched each time.
const MAX_NAME_LEN: usize = 43;

#[derive(Clone, Copy)]
struct Slot {
    name: [u8; MAX_NAME_LEN],
    name_len: u8,
    role: Role,
}

thread_local! {
    /// A name has one slot, which the next name with that hash takes over. So clients cannot make this grow.
    static RECENT: RefCell<[Option<Slot>; SLOTS]> = const { RefCell::new([None; SLOTS]) };
}

/// What `search` gives for `name`. It must be the same function in every call.
pub(super) fn role_or(name: &str, search: impl FnOnce() -> Role) -> Role {
    let name = name.as_bytes();
    if name.len() > MAX_NAME_LEN {
        return search();
    }
    RECENT.with_borrow_mut(|slots| match &mut slots[FixedState::default().hash_one(name) as usize % SLOTS] {
        Some(slot) if slot.name[..slot.name_len.into()] == *name => slot.role,
        other => {
            let slot = other.insert(Slot { name: [0; MAX_NAME_LEN], name_len: name.len() as u8, role: search() });
            slot.name[..name.len()].copy_from_slice(name);
            slot.role
        }
    })
}
