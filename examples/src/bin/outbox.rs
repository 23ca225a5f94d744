//! cargo run -p once-examples --bin outbox
//!
//! The program is in `docs/recipes/outbox.md`.

include!(concat!(env!("OUT_DIR"), "/outbox/main.rs"));
