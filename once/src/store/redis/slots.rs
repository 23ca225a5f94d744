//! Which primary of a Cluster has a key.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::aio::ConnectionLike;
use redis::{ErrorKind, RedisResult, Value, cmd};

use super::keys::hash_tag;
use super::link::{Reconnecting, is_refusal};

const SLOT_COUNT: u16 = 16384;
/// Ends the search for a key of each primary. One that has a single slot takes 16,384 tries on average.
const MAX_ROUTE_TRIES: u32 = 1 << 20;
const RECENT_FOR: Duration = Duration::from_secs(10);

/// Ranges of slots in order, each with a number that stands for its primary. It is empty for one server.
#[derive(Default)]
pub(super) struct Slots(Vec<(RangeInclusive<i64>, usize)>);

impl Slots {
    pub(super) async fn ask(link: &Reconnecting<impl ConnectionLike + Clone + Send + 'static>) -> RedisResult<Self> {
        if link.is_one_server() {
            return Ok(Self::default());
        }
        let reply: Vec<Vec<Value>> = match link.send(cmd("CLUSTER").arg("SLOTS")).await {
            // Not a Cluster, whose client could not work without this command.
            Err(error) if is_refusal(&error) => return Ok(Self::default()),
            reply => reply?,
        };
        let mut primaries = Vec::new();
        let mut ranges = Vec::new();
        for range in &reply {
            let [Value::Int(first), Value::Int(last), primary, ..] = &range[..] else {
                return Err((ErrorKind::Parse, "`CLUSTER SLOTS` gave an unknown reply").into());
            };
            let number = primaries.iter().position(|known| *known == primary).unwrap_or(primaries.len());
            if number == primaries.len() {
                primaries.push(primary);
            }
            ranges.push((*first..=*last, number));
        }
        ranges.sort_by_key(|(slots, _)| *slots.start());
        Ok(Self(ranges))
    }

    pub(super) fn has_many_primaries(&self) -> bool {
        self.0.iter().any(|(_, primary)| *primary > 0)
    }

    fn is_cluster(&self) -> bool {
        !self.0.is_empty()
    }

    pub(super) fn primary_of(&self, key: &str) -> Option<usize> {
        if !self.is_cluster() {
            return None;
        }
        let slot = slot_of(key).into();
        let (slots, primary) = self.0.get(self.0.partition_point(|(slots, _)| *slots.end() < slot))?;
        slots.contains(&slot).then_some(*primary)
    }

    /// One for each primary that keys with this prefix can be on. A connection sends a script or a pipeline to the
    /// server that has its key, and offers no other way to choose.
    pub(super) fn key_of_each_primary(&self, prefix: &str) -> RedisResult<Vec<String>> {
        let key = |number: u32| format!("{prefix}{number}");
        if !self.is_cluster() || hash_tag(prefix).is_some() {
            return Ok(vec![key(0)]);
        }
        let mut unreached: Vec<_> = self.0.iter().map(|(_, primary)| *primary).collect();
        let mut keys = Vec::new();
        for key in (0..MAX_ROUTE_TRIES).map(key) {
            if let Some(reached) = self.primary_of(&key).filter(|primary| unreached.contains(primary)) {
                unreached.retain(|primary| *primary != reached);
                keys.push(key);
            }
            if unreached.is_empty() {
                return Ok(keys);
            }
        }
        Err((ErrorKind::Client, "no key with this prefix leads to one of the Cluster's primaries").into())
    }
}

/// The last answer, for a caller to whom a wrong one costs only time.
#[derive(Default)]
pub(super) struct RecentSlots(Mutex<Option<(Arc<Slots>, Instant)>>);

impl RecentSlots {
    pub(super) async fn get(&self, link: &Reconnecting<impl ConnectionLike + Clone + Send + 'static>) -> Arc<Slots> {
        let recent = self.0.lock().clone().filter(|(_, asked)| asked.elapsed() < RECENT_FOR);
        if let Some((slots, _)) = recent {
            return slots;
        }
        let slots = Arc::new(Slots::ask(link).await.unwrap_or_default());
        *self.0.lock() = Some((slots.clone(), Instant::now()));
        slots
    }
}

/// CRC-16/XMODEM of the hash tag, or else of the key. redis-rs has this only with its Cluster feature.
fn slot_of(key: &str) -> u16 {
    let add = |crc: u16, byte: u8| {
        let high = (crc >> 8) ^ u16::from(byte);
        let high = high ^ (high >> 4);
        (crc << 8) ^ (high << 12) ^ (high << 5) ^ high
    };
    hash_tag(key).unwrap_or(key).bytes().fold(0, add) % SLOT_COUNT
}
