//! Helpers for the contract's cases.

use std::error::Error;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::format::FramedHash;
use crate::store::{Claim, ClaimOutcome, Owner, State, Store, StoreError};
use crate::{Fingerprint, OnInterrupt, RecordId};

/// A time that never runs out within a case.
pub(super) const LONG: Duration = Duration::from_secs(120);
/// A time that runs out within a case, perhaps before the very next call.
pub(super) const SHORT: Duration = Duration::from_millis(40);
/// Long enough for a slow store to take a second call before it passes.
pub(super) const MEDIUM: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("{0}")]
    Wrong(String),
    #[error("{0}: {cause}", cause = .0.source().map(ToString::to_string).unwrap_or_default())]
    Store(#[from] StoreError),
    #[error(transparent)]
    Panic(#[from] tokio::task::JoinError),
}

pub(super) type Checked<T = ()> = Result<T, Problem>;

pub(super) fn expect<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Checked {
    if found == expected {
        Ok(())
    } else {
        Err(Problem::Wrong(format!("{what}: expected {expected:?}, found {found:?}")))
    }
}

fn random_digest() -> [u8; 32] {
    FramedHash::default().fixed(*Owner::random().as_bytes()).finish()
}

pub(super) fn fresh(lease: Duration, ttl: Duration) -> Claim {
    Claim::new(RecordId::from_bytes(random_digest()), Fingerprint::from_bytes(random_digest()), lease, ttl)
}

/// A retry of `claim`.
pub(super) fn retry(claim: &Claim) -> Claim {
    Claim::new(claim.id, claim.fingerprint, LONG, LONG)
}

/// A retry that does not take over.
pub(super) fn holding_retry(claim: &Claim) -> Claim {
    Claim { on_interrupt: OnInterrupt::Hold, ..retry(claim) }
}

/// Another request under the same key.
pub(super) fn other_input(claim: &Claim) -> Claim {
    Claim { fingerprint: Fingerprint::from_bytes(random_digest()), ..retry(claim) }
}

pub(super) fn replay(record: &[u8]) -> ClaimOutcome {
    ClaimOutcome::Completed(record.to_vec().into())
}

pub(super) struct StoreUnderTest<S>(pub(super) Arc<S>);

impl<S: Store> StoreUnderTest<S> {
    pub(super) async fn acquired(&self, lease: Duration, ttl: Duration) -> Checked<Claim> {
        let claim = fresh(lease, ttl);
        self.answers("a claim on a free key", &claim, ClaimOutcome::Acquired).await.map(|()| claim)
    }

    pub(super) async fn completed(&self, ttl: Duration, record: &[u8]) -> Checked<Claim> {
        let claim = self.acquired(LONG, ttl).await?;
        expect("the owner's complete", self.0.complete(&claim, record).await?, true).map(|()| claim)
    }

    pub(super) async fn interrupted(&self) -> Checked<Claim> {
        let claim = self.acquired(SHORT, LONG).await?;
        self.reaches(&claim, Some(State::Interrupted(claim.owner))).await.map(|()| claim)
    }

    pub(super) async fn answers(&self, what: &str, claim: &Claim, expected: ClaimOutcome) -> Checked {
        expect(what, self.0.claim(claim).await?, expected)
    }

    pub(super) async fn state(&self, claim: &Claim) -> Checked<Option<State>> {
        Ok(self.0.lookup(&claim.id).await?.map(|entry| entry.state))
    }

    /// Polls, since a shared store's clock cannot be set.
    pub(super) async fn reaches(&self, claim: &Claim, expected: Option<State>) -> Checked {
        let started = Instant::now();
        loop {
            let state = self.state(claim).await?;
            if state == expected || started.elapsed() > PATIENCE {
                return expect("the entry, given time", state, expected);
            }
            tokio::time::sleep(SHORT / 4).await;
        }
    }

    /// Sends many retries of `claim` at once, and checks that one wins and the rest are told to wait.
    pub(super) async fn one_wins(&self, claim: &Claim, win: ClaimOutcome) -> Checked {
        const RETRIES: usize = 32;
        let send = |_| {
            let (store, claim) = (self.0.clone(), retry(claim));
            tokio::spawn(async move { store.claim(&claim).await })
        };
        let mut unrefused = Vec::new();
        for task in (0..RETRIES).map(send).collect::<Vec<_>>() {
            unrefused.extend(Some(task.await??).filter(|outcome| *outcome != ClaimOutcome::InProgress));
        }
        expect("the answers other than InProgress", unrefused, vec![win])
    }
}
