//! Keys that a test writes to a store by itself. They have no status, like those of formats 1 and 2.

use std::time::Duration;

use once::store::{Bytes, Change, Condition, Owner, Row, Store, Write, Written};
use once::{Fingerprint, RecordId};

const HOUR: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy)]
pub struct Planted {
    pub id: RecordId,
    pub fingerprint: Fingerprint,
    pub owner: Owner,
}

impl Planted {
    pub fn new(id: RecordId, fingerprint: Fingerprint) -> Self {
        Self { id, fingerprint, owner: Owner::random() }
    }

    pub async fn write(&self, store: &impl Store, change: Change) {
        let written = store.write(&[Write::new(self.id, change)]).await.unwrap();
        assert!(matches!(written[..], [Written::Applied]), "{written:?}");
    }

    fn row(&self, due_in: Duration) -> Row {
        Row {
            fingerprint: self.fingerprint,
            owner: self.owner,
            status: Bytes::new(),
            due_in,
            expires_in: due_in + HOUR,
        }
    }

    /// Replaces whatever the store has for the key. With no lease, it is interrupted.
    pub async fn running(self, store: &impl Store, lease: Duration) -> Self {
        store.write(&[Write::new(self.id, Change::Remove)]).await.unwrap();
        self.write(store, Change::Insert { row: self.row(lease), input: Bytes::new() }).await;
        self
    }

    /// Running for an hour more, after a renewal, so that every store lists it.
    pub async fn renewed(self, store: &impl Store) -> Self {
        let renew = Change::Renew { owner: self.owner, due_in: HOUR, expires_in: HOUR * 2 };
        self.running(store, HOUR).await.write(store, renew).await;
        self
    }

    pub async fn completed(self, store: &impl Store, record: &[u8]) -> Self {
        let (owner, row, record) = (self.owner, self.row(Duration::ZERO), Some(Bytes::copy_from_slice(record)));
        let complete = Change::Replace { owner, when: Condition::Unfinished, row, record };
        self.running(store, HOUR).await.write(store, complete).await;
        self
    }

    pub async fn suspended(self, store: &impl Store, entries: &[(u32, impl AsRef<[u8]>)]) -> Self {
        let owner = Owner::from_bytes(*b"suspend123456789");
        let key = Self { owner, ..self }.running(store, Duration::ZERO).await;
        for (number, entry) in entries {
            key.write(store, Change::Append { owner, number: *number, entry: Bytes::copy_from_slice(entry.as_ref()) })
                .await;
        }
        key
    }
}

/// Deletes a key behind the engine's back.
pub async fn lose(store: &impl Store, id: RecordId) {
    store.write(&[Write::new(id, Change::Remove)]).await.unwrap();
}
