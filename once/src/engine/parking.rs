//! Keys that no attempt of their own has parked: the last one died, or time ran out between two.

use super::Engine;
use super::dispatch::Answer;
use super::key::StoredKey;
use crate::format::RecordId;
use crate::observe::Incident;
use crate::store::Write;

impl Engine {
    /// Reports a key that is parked and still due, and makes it no longer due. Returns whether this call did that.
    pub(crate) async fn park(&self, id: RecordId, key: &StoredKey) -> bool {
        let Some(change) = key.park().filter(|_| !self.renewals.runs_here(id)) else { return false };
        let answer = self.write(&Write::new(id, change)).await;
        // After a lost reply no instance would meet the key again, so a second report is the lesser fault.
        let may_have_applied = answer.as_ref().map_or_else(|error| error.may_have_applied(), Answer::is_applied);
        if may_have_applied && !key.status.says_parked() {
            self.monitor.incident(Incident::Parked, id);
        }
        answer.is_ok_and(|answer| answer.is_applied())
    }

    /// Notes that this instance cannot run a key that is due, for `once unfinished`. A failure is only logged.
    #[cfg(feature = "recovery")]
    pub(crate) async fn decline(&self, id: RecordId, key: &StoredKey) {
        if let Some(change) = key.decline().filter(|_| !self.renewals.runs_here(id)) {
            let _ = self.write(&Write::new(id, change)).await;
        }
    }
}
