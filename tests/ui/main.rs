//! What the compiler says to mistakes, and that unusual shapes compile without a warning.
//!
//! After a change to a message: `TRYBUILD=overwrite cargo test --test ui`, and read the diff.

// Compiled here too, so that clippy sees the expansions.
#[allow(dead_code)]
#[path = "pass/functions.rs"]
mod functions;
#[allow(dead_code)]
#[path = "pass/handlers.rs"]
mod handlers;
#[allow(dead_code)]
#[path = "pass/recovery.rs"]
mod recovery;

#[test]
fn ui() {
    let cases = trybuild::TestCases::new();
    cases.compile_fail("ui/fail/*.rs");
    cases.pass("ui/pass/*.rs");
}
