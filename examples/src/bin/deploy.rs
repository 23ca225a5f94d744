//! cargo run -p once-examples --bin deploy
//!
//! The program is in `docs/recipes/deploy.md`.

include!(concat!(env!("OUT_DIR"), "/deploy/main.rs"));
