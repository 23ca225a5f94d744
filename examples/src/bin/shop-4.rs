//! cargo run -p once-examples --bin shop-4
//!
//! The program is in `docs/guide/4-steps.md`.

include!(concat!(env!("OUT_DIR"), "/4-steps/main.rs"));
