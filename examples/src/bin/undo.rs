//! cargo run -p once-examples --bin undo
//!
//! The program is in `docs/recipes/undo.md`.

include!(concat!(env!("OUT_DIR"), "/undo/main.rs"));
