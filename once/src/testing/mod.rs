//! Tests that you can run on your own code: [`at_every_crash_point`] for work with steps, and
//! [`check_store`] for the contract that every [`Store`] must keep.
//!
//! ```
//! # #[tokio::main] async fn main() {
//! let store = once::store::MemoryStore::new();
//! once::testing::check_store(store).await.unwrap();
//! # }
//! ```

mod cases;
mod crash;
mod subject;

use std::fmt;
use std::sync::Arc;

pub use self::crash::{Trial, at_every_crash_point};
use crate::store::Store;

/// The cases that a store failed.
#[derive(Clone, PartialEq, Eq)]
pub struct Violations(Vec<(&'static str, String)>);

impl Violations {
    /// The name of each failed case.
    pub fn cases(&self) -> impl Iterator<Item = &'static str> {
        self.0.iter().map(|(case, _)| *case)
    }
}

impl fmt::Display for Violations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the store breaks its contract:")?;
        self.0.iter().try_for_each(|(case, problem)| write!(f, "\n- {case}: {problem}"))
    }
}

// `unwrap` prints this.
impl fmt::Debug for Violations {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Violations {}

/// Runs every case of the contract against `store`, in a few seconds of real time.
///
/// It uses random ids, and its keys expire within minutes. It also sweeps. Call it on a
/// multi-threaded Tokio runtime, so that its races are real.
///
/// # Errors
/// Names each case that failed, with what was expected and what was found.
pub async fn check_store(store: impl Store) -> Result<(), Violations> {
    let store = Arc::new(store);
    let mut violations = Vec::new();
    for (name, case) in cases::all(&store) {
        if let Err(problem) = case.await {
            violations.push((name, problem.to_string()));
        }
    }
    if violations.is_empty() { Ok(()) } else { Err(Violations(violations)) }
}
