//! The manual, as doctests.
