//! cargo run -p once-examples --bin shop-2
//!
//! The program is in `docs/guide/2-callers.md`.

include!(concat!(env!("OUT_DIR"), "/2-callers/main.rs"));
