//! Parking a key on behalf of its owner, because its last attempt died or `resume_within` passed between two attempts.

use super::core::Engine;
use super::key::StoredKey;
use crate::format::RecordId;
use crate::observe::Incident;
use crate::store::Write;

impl Engine {
    /// Reports a key that is parked and still due, and makes it no longer due. Returns whether this call did that.
    pub(crate) async fn park(&self, id: RecordId, key: &StoredKey) -> bool {
        let Some(change) = key.park().filter(|_| !self.transport.is_renewing(id)) else { return false };
        // No search lists the key after this write, and its reply may never come. So the report goes first, at the risk of a repeat.
        if !key.status.says_parked() && !key.status.retries.is_cancelled {
            self.monitor.incident(Incident::Parked, id);
        }
        self.transport.write(&Write::new(id, change)).await.is_ok_and(|answer| answer.is_applied())
    }

    /// Notes that this instance cannot run a key that is due, for `once unfinished`. A failure is only logged.
    #[cfg(feature = "recovery")]
    pub(crate) async fn decline(&self, id: RecordId, key: &StoredKey) {
        if let Some(change) = key.decline().filter(|_| !self.transport.is_renewing(id)) {
            let _ = self.transport.write(&Write::new(id, change)).await;
        }
    }
}
