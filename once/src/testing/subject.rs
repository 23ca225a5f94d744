//! Helpers for the contract's cases.

use std::error::Error;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;

use crate::error::StoreError;
use crate::format::{Fingerprint, FramedHash, RecordId};
use crate::store::{Change, Condition, Found, Listed, Listing, Owner, Row, Store, Stored, Write, Written};

/// A time that never runs out within a case.
pub(super) const LONG: Duration = Duration::from_secs(120);
/// A time that runs out within a case, perhaps before the very next call.
pub(super) const SHORT: Duration = Duration::from_millis(40);
/// Long enough for a slow store to take a few more calls before it passes.
pub(super) const MEDIUM: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(10);
pub(super) const INPUT: Bytes = Bytes::from_static(b"input");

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

/// One owner's view of a key, which makes that owner's writes.
#[derive(Clone)]
pub(super) struct Key {
    pub(super) id: RecordId,
    pub(super) row: Row,
}

impl Key {
    pub(super) fn new(due_in: Duration, expires_in: Duration) -> Self {
        let (fingerprint, owner) = (Fingerprint::from_bytes(random_digest()), Owner::random());
        let status = [&[0, 255][..], owner.as_bytes()].concat().into();
        Self { id: RecordId::from_bytes(random_digest()), row: Row { fingerprint, owner, status, due_in, expires_in } }
    }

    /// The same key, as another owner would have it.
    pub(super) fn rival(&self) -> Self {
        Self { id: self.id, row: Row { fingerprint: self.row.fingerprint, ..Self::new(LONG, LONG).row } }
    }

    pub(super) fn insert(&self) -> Write {
        Write::new(self.id, Change::Insert { row: self.row.clone(), input: INPUT })
    }

    pub(super) fn replace(&self, when: Condition, with: &Self, record: Option<&[u8]>) -> Write {
        let (owner, row, record) = (self.row.owner, with.row.clone(), record.map(Bytes::copy_from_slice));
        Write::new(self.id, Change::Replace { owner, when, row, record })
    }

    pub(super) fn complete(&self, record: &[u8], expires_in: Duration) -> Write {
        let row = Row { status: Bytes::new(), due_in: Duration::ZERO, expires_in, ..self.row };
        self.replace(Condition::Unfinished, &Self { row, ..*self }, Some(record))
    }

    pub(super) fn renew(&self, due_in: Duration, expires_in: Duration) -> Write {
        Write::new(self.id, Change::Renew { owner: self.row.owner, due_in, expires_in })
    }

    pub(super) fn append(&self, number: u32, entry: &[u8]) -> Write {
        Write::new(self.id, Change::Append { owner: self.row.owner, number, entry: Bytes::copy_from_slice(entry) })
    }

    pub(super) fn delete(&self, when: Condition) -> Write {
        Write::new(self.id, Change::Delete { owner: self.row.owner, when })
    }
}

/// What a key holds, apart from its times.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Content {
    pub(super) fingerprint: Fingerprint,
    pub(super) owner: Owner,
    pub(super) status: Bytes,
    pub(super) is_due: bool,
    pub(super) record: Option<Bytes>,
    pub(super) input: Bytes,
    pub(super) journal: Vec<(u32, Bytes)>,
}

impl Content {
    pub(super) fn of(Stored { found, input, mut journal }: Stored) -> Self {
        journal.sort_unstable_by_key(|(number, _)| *number);
        let (is_due, Found { row, record, .. }) = (found.record.is_none() && found.is_due(), found);
        Self { fingerprint: row.fingerprint, owner: row.owner, status: row.status, is_due, record, input, journal }
    }
}

pub(super) struct StoreUnderTest<S>(pub(super) Arc<S>);

impl<S: Store> StoreUnderTest<S> {
    /// Sends a slice, and then each write that was busy alone, as the engine does. `Err` is a refusal.
    pub(super) async fn send_all(&self, writes: &[Write]) -> Checked<Vec<Result<(), Option<Found>>>> {
        let (written, started, mut answers) = (self.0.write(writes).await?, Instant::now(), Vec::new());
        expect("the number of answers", written.len(), writes.len())?;
        for (write, mut written) in writes.iter().zip(written) {
            answers.push(loop {
                match written {
                    Written::Applied => break Ok(()),
                    Written::Refused(found) => break Err(found),
                    Written::Failed(error) => return Err(error.into()),
                    Written::Busy => expect("still busy", started.elapsed() > PATIENCE, false)?,
                }
                tokio::time::sleep(SHORT / 10).await;
                written = self.0.write(std::slice::from_ref(write)).await?.pop().unwrap_or(Written::Busy);
            });
        }
        Ok(answers)
    }

    /// Returns how many were applied.
    pub(super) async fn count(&self, writes: &[Write]) -> Checked<usize> {
        Ok(self.send_all(writes).await?.iter().flatten().count())
    }

    pub(super) async fn apply(&self, writes: impl IntoIterator<Item = Write>) -> Checked {
        for write in writes {
            expect(&format!("a {} that was applied", write.name()), self.count(&[write]).await?, 1)?;
        }
        Ok(())
    }

    /// Those of `ids` that a listing has, in its order.
    pub(super) async fn list(&self, mut listing: Listing, ids: &[RecordId]) -> Checked<Vec<Listed>> {
        let mut listed = Vec::<Listed>::new();
        loop {
            let page = self.0.unfinished(&listing).await?;
            for key in page.keys {
                if ids.contains(&key.id) && listed.iter().all(|other| other.id != key.id) {
                    listed.push(key);
                }
            }
            let Some(next) = page.next else { return Ok(listed) };
            listing.cursor = next;
        }
    }

    pub(super) async fn inserted(&self, due_in: Duration, expires_in: Duration) -> Checked<Key> {
        let key = Key::new(due_in, expires_in);
        self.apply([key.insert()]).await.map(|()| key)
    }

    pub(super) async fn content(&self, key: &Key) -> Checked<Option<Content>> {
        Ok(self.0.read(&key.id).await?.map(Content::of))
    }

    pub(super) async fn found(&self, key: &Key) -> Checked<Found> {
        Ok(self.0.read(&key.id).await?.ok_or_else(|| Problem::Wrong("a key has gone too soon".into()))?.found)
    }

    /// Polls, since a shared store's clock cannot be set.
    pub(super) async fn wait_until(&self, what: &str, key: &Key, holds: impl Fn(Option<Content>) -> bool) -> Checked {
        let started = Instant::now();
        while !holds(self.content(key).await?) {
            expect(what, started.elapsed() < PATIENCE, true)?;
            tokio::time::sleep(SHORT / 4).await;
        }
        Ok(())
    }

    /// Sends the writes at once, each from a task of its own. Returns how many were applied.
    pub(super) async fn race(&self, writes: impl Iterator<Item = Write>) -> Checked<usize> {
        let send = |write| {
            let store = Self(self.0.clone());
            tokio::spawn(async move { store.count(&[write]).await })
        };
        let mut applied = 0;
        for task in writes.map(send).collect::<Vec<_>>() {
            applied += task.await??;
        }
        Ok(applied)
    }
}
