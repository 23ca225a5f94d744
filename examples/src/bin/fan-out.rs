//! cargo run -p once-examples --bin fan-out
//!
//! The program is in `docs/recipes/fan-out.md`.

include!(concat!(env!("OUT_DIR"), "/fan-out/main.rs"));
