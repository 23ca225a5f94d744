//! cargo run -p once-examples --bin exports
//!
//! The program is in `docs/recipes/status.md`.

include!(concat!(env!("OUT_DIR"), "/status/main.rs"));
