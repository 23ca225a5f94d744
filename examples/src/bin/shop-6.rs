//! cargo run -p once-examples --bin shop-6
//!
//! The program is in `docs/guide/6-production.md`.

include!(concat!(env!("OUT_DIR"), "/6-production/main.rs"));
