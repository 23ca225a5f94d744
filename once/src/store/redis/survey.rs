//! Listing unfinished keys, and checking the servers' settings.

use redis::aio::ConnectionLike;
use redis::{RedisResult, Value, cmd};

use super::keys::{Keys, has_hash_tag};
use super::link::failure;
use super::{RedisStore, scripts, value};
use crate::store::{Finding, Page, StoreError, StoreResult};

/// The primaries that are left to scan, each as the number in the name of a key that it serves, and
/// `SCAN`'s cursor on the last.
type Cursor = (Vec<u32>, String);

/// A key's name, the start of its value, and the milliseconds that it has left.
type Found = (Vec<u8>, Vec<u8>, i64);

/// Ends the search for a key of each primary. One that has a single slot takes 16,384 tries on average.
const MAX_ROUTE_TRIES: u32 = 1 << 20;

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn scan(&self, cursor: &[u8]) -> StoreResult<Page> {
        let (mut routes, position): Cursor = match cursor {
            [] => (self.routes().await?, "0".into()),
            cursor => rmp_serde::from_slice(cursor).map_err(StoreError::new)?,
        };
        let route = Keys { record: self.route_key(routes.last().copied().unwrap_or_default()).into(), journal: None };
        let pattern: String = self.prefix.chars().flat_map(|letter| ['\\', letter]).chain(['?'; 64]).collect();
        let (position, found): (String, Vec<Found>) =
            scripts::SCAN.run(&self.link, &route, (position, pattern)).await?;
        let entries = found.into_iter().filter_map(|(key, value, millis_left)| {
            let id = str::from_utf8(key.get(self.prefix.len()..)?).ok()?.parse().ok()?;
            let damaged = |_: &_| tracing::warn!(%id, "an unreadable entry is left out of the list");
            Some((id, value::decode(value, millis_left).inspect_err(damaged).ok()?))
        });
        routes.pop_if(|_| position == "0");
        let next = (!routes.is_empty()).then(|| rmp_serde::to_vec(&(routes, position))).transpose();
        Ok(Page::new(entries.collect(), next.map_err(StoreError::new)?.map(Into::into)))
    }

    fn route_key(&self, number: u32) -> String {
        format!("{}{number}", self.prefix)
    }

    /// A connection sends a script to the server that has its key. So this finds a key for each primary.
    async fn routes(&self) -> StoreResult<Vec<u32>> {
        let ranges: Vec<Vec<Value>> = match self.link.send(cmd("CLUSTER").arg("SLOTS")).await {
            _ if has_hash_tag(&self.prefix) => return Ok(vec![0]),
            // Not a Cluster, or the server has no such command.
            Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => return Ok(vec![0]),
            ranges => ranges.map_err(failure)?,
        };
        let mut unreached = Vec::new();
        for range in &ranges {
            let [Value::Int(first), Value::Int(last), primary, ..] = &range[..] else {
                return Err(StoreError::new("`CLUSTER SLOTS` gave an unknown reply"));
            };
            unreached.push((*first..=*last, primary));
        }
        let mut routes = Vec::new();
        for number in 0..MAX_ROUTE_TRIES {
            if unreached.is_empty() {
                return Ok(routes);
            }
            let slot =
                self.link.send(cmd("CLUSTER").arg("KEYSLOT").arg(self.route_key(number))).await.map_err(failure)?;
            if let Some(&(_, reached)) = unreached.iter().find(|(slots, _)| slots.contains(&slot)) {
                unreached.retain(|(_, primary)| *primary != reached);
                routes.push(number);
            }
        }
        Err(StoreError::new("no key with this prefix leads to one of the Cluster's primaries"))
    }

    pub(super) async fn findings(&self) -> RedisResult<Vec<Finding>> {
        let info = lines(self.link.send(&cmd("INFO")).await?);
        let has = |line: &str| info.iter().any(|found| found == line);
        let mut findings = Vec::new();
        if let Some(policy) = values(&info, "maxmemory_policy:").find(|policy| *policy != "noeviction") {
            let message = format!("`maxmemory-policy` is `{policy}`, so a full server drops records; set `noeviction`");
            findings.push(Finding::new("eviction", message));
        }
        // Hosted servers often have no `CONFIG`.
        let config = self.link.send(cmd("CONFIG").arg("GET").arg("appendfsync")).await.map(lines).unwrap_or_default();
        if has("aof_enabled:0") {
            let message = "a restart loses the records since the last snapshot; set `appendonly yes`";
            findings.push(Finding::new("persistence", message));
        } else if config.iter().any(|value| value == "everysec" || value == "no") {
            let message = "a crash of the host loses the latest records; set `appendfsync always`";
            findings.push(Finding::new("persistence", message));
        }
        if has("role:slave") && !has("role:master") {
            findings.push(Finding::new("replica", "this server is a replica; connect to the primary"));
        }
        Ok(findings)
    }
}

fn values<'a>(info: &'a [String], field: &'a str) -> impl Iterator<Item = &'a str> {
    info.iter().filter_map(move |line| line.strip_prefix(field))
}

fn lines(reply: Value) -> Vec<String> {
    texts(reply).iter().flat_map(|text| text.lines()).map(Into::into).collect()
}

/// Every text in a reply. A Cluster gives a reply for each server.
pub(super) fn texts(reply: Value) -> Vec<String> {
    match reply {
        Value::Array(items) => items.into_iter().flat_map(texts).collect(),
        Value::Map(members) => members.into_iter().flat_map(|(_, value)| texts(value)).collect(),
        text => redis::from_redis_value(text).into_iter().collect(),
    }
}
