//! cargo run -p once-examples --bin webhooks
//!
//! The program is in `docs/recipes/webhook.md`.

include!(concat!(env!("OUT_DIR"), "/webhook/main.rs"));
