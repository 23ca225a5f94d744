//! cargo run -p once-examples --bin shop-3
//!
//! The program is in `docs/guide/3-transaction.md`.

include!(concat!(env!("OUT_DIR"), "/3-transaction/main.rs"));
