//! Renewals that need no write lock.
//!
//! SQLite has one writer, so a long transaction, even the work's own, can block a renewal until
//! the lease lapses. So a renewal also touches a file beside the database, and sets its
//! modification time to the lease's end. A lease has lapsed only if that time has passed too.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::store::{Owner, StoreError, StoreResult};

const TOUCHES_PER_LEASE: u32 = 3;
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
/// Caps the wait for the write lock. Renewals that are queued behind this one have not touched their files yet, and
/// their leases may be shorter.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(super) struct Heartbeats {
    directory: PathBuf,
}

impl Heartbeats {
    pub(super) fn beside(database_file: &str) -> Self {
        Self { directory: format!("{database_file}-once").into() }
    }

    pub(super) fn is_alive(&self, owner: Owner) -> bool {
        is_in_the_future(fs::metadata(self.file(owner)))
    }

    /// Extends each owner's heartbeat file, and then runs `renewal` with a timeout of a part of the shortest lease.
    /// After a timeout the engine tries again soon, with every lease that needs renewing by then.
    pub(super) async fn extend_during<T>(
        &self,
        leases: impl IntoIterator<Item = (Owner, Duration)>,
        renewal: impl Future<Output = StoreResult<T>>,
    ) -> StoreResult<T> {
        let mut shortest = Duration::MAX;
        for (owner, lease) in leases {
            if lease.is_zero() {
                self.clear(owner);
            } else if let Err(error) = self.touch(owner, lease) {
                tracing::warn!(%error, "cannot write beside the database; a long write transaction may cost a lease");
                break;
            } else {
                shortest = shortest.min(lease);
            }
        }
        tokio::time::timeout((shortest / TOUCHES_PER_LEASE).clamp(SHORTEST_WAIT, LONGEST_WAIT), renewal)
            .await
            .map_err(StoreError::new)?
    }

    pub(super) fn clear(&self, owner: Owner) {
        let _ = fs::remove_file(self.file(owner));
    }

    /// Deletes the files whose time has passed, which owners that died have left behind.
    pub(super) fn sweep(&self) {
        for file in fs::read_dir(&self.directory).into_iter().flatten().flatten() {
            if !is_in_the_future(file.metadata()) {
                let _ = fs::remove_file(file.path());
            }
        }
    }

    fn touch(&self, owner: Owner, lease: Duration) -> std::io::Result<()> {
        fs::create_dir_all(&self.directory)?;
        // Truncating would set the modification time to now, and for a moment the lease would look lapsed.
        let file = File::options().append(true).create(true).open(self.file(owner))?;
        file.set_modified(SystemTime::now().checked_add(lease).ok_or(std::io::ErrorKind::InvalidInput)?)
    }

    fn file(&self, owner: Owner) -> PathBuf {
        self.directory.join(hex::encode(owner.as_bytes()))
    }
}

fn is_in_the_future(file: std::io::Result<fs::Metadata>) -> bool {
    file.and_then(|file| file.modified()).is_ok_and(|time| time > SystemTime::now())
}
