//! Replays come in runs, as when a consumer reads its messages again. A plain read then answers them, which
//! takes the server a third of a script's time.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use redis::aio::ConnectionLike;

use super::link::Reconnecting;
use super::value::{self, StoredKey};

/// After this many replays in a row, a claim reads first. The first call that ends the run pays one more round trip.
const RUN_LENGTH: u8 = 8;

/// How many of the latest claims met a finished key.
#[derive(Default)]
pub(super) struct Replays(AtomicU8);

impl Replays {
    pub(super) fn note(&self, is_replay: bool) {
        let count = if is_replay { RUN_LENGTH.min(self.0.load(Relaxed) + 1) } else { 0 };
        self.0.store(count, Relaxed);
    }

    /// The key, if a replay is likely and it is finished. Every other case is left to the script.
    pub(super) async fn read_if_expected(
        &self,
        link: &Reconnecting<impl ConnectionLike + Clone>,
        name: &str,
    ) -> Option<StoredKey> {
        if self.0.load(Relaxed) < RUN_LENGTH {
            return None;
        }
        // Without options `GETEX` writes nothing. Unlike `GET`, it is refused by a replica, whose data may be stale.
        let value = link.send::<Option<_>>(redis::cmd("GETEX").arg(name)).await.ok()??;
        // A finished key's times are not used.
        StoredKey::decode(value, value::NO_TTL, 0).ok().filter(|key| !key.is_unfinished())
    }
}
