//! cargo run -p once-examples --bin shop-5
//!
//! The program is in `docs/guide/5-background.md`.

include!(concat!(env!("OUT_DIR"), "/5-background/main.rs"));
