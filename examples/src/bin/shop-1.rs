//! cargo run -p once-examples --bin shop-1
//!
//! The program is in `docs/guide/1-endpoint.md`.

include!(concat!(env!("OUT_DIR"), "/1-endpoint/main.rs"));
