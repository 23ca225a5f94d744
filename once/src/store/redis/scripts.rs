//! The steps that need a read and a write in one, as Lua. Each touches one slot, so Cluster works.
//!
//! `KEYS[2]`, if given, is the journal: a hash of entries by number. Its field `owner` names the record's
//! owner. Where it names another, the journal was left by an earlier use of the key, and does not count.

use std::sync::LazyLock;

use redis::aio::ConnectionLike;
use redis::{ErrorKind, FromRedisValue, ServerErrorKind, ToRedisArgs};

use super::keys::Keys;
use super::link::{Reconnecting, failure};
use crate::store::StoreError;

pub(super) struct Script {
    source: &'static str,
    hash: LazyLock<String>,
}

/// With a `#!lua` line, a replica refuses the script instead of answering from stale data.
/// `allow-oom` lets work that is already running be renewed and recorded on a full server.
macro_rules! script {
    ($body:literal $(, $flag:literal)?) => {{
        const SOURCE: &str = concat!("#!lua flags=allow-oom", $(",", $flag,)? "\n", $body);
        Script { source: SOURCE, hash: LazyLock::new(|| redis::Script::new(SOURCE).get_hash().to_owned()) }
    }};
}

/// Arguments: the running value, its retention, whether to take over a lapsed key, whether a suspended
/// one, the journal's retention. Returns what it found.
pub(super) static CLAIM: Script = script!(
    "local value, left = redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])
    local takes_over = value and value:sub(1, 34) == ARGV[1]:sub(1, 34) and (value:sub(35, 41) == 'suspend' and ARGV[4] == '1'
        or ARGV[3] == '1' and left <= (tonumber(value:sub(51)) or -2))
    if takes_over and KEYS[2] and redis.call('HGET', KEYS[2], 'owner') == value:sub(35, 50) then
        redis.call('HSET', KEYS[2], 'owner', ARGV[1]:sub(35, 50))
        redis.call('PEXPIRE', KEYS[2], ARGV[5])
    end
    if not value or takes_over then redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2]) end
    return {value, left}"
);

/// Arguments: the running head, the retention, the journal's retention.
pub(super) static RENEW: Script = script!(
    "if redis.call('GETRANGE', KEYS[1], 0, 49) ~= ARGV[1] then return 0 end
    if KEYS[2] then redis.call('PEXPIRE', KEYS[2], ARGV[3]) end
    return redis.call('PEXPIRE', KEYS[1], ARGV[2])"
);

/// Arguments: the running head, the completed value, the TTL.
pub(super) static COMPLETE: Script = script!(
    "local head = redis.call('GETRANGE', KEYS[1], '0', '49')
    if head ~= ARGV[1] then return head == ARGV[2]:sub(1, 50) and 1 or 0 end
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
    if KEYS[2] then redis.call('DEL', KEYS[2]) end
    return 1"
);

/// Arguments: an operator's completed value, the TTL. The first 41 bytes end with the mark of an operator's token.
pub(super) static REPLACE_RESOLUTION: Script = script!(
    "if redis.call('GETRANGE', KEYS[1], 0, 40) ~= ARGV[1]:sub(1, 41) then return 0 end
    redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
    return 1"
);

/// Argument: the running head.
pub(super) static RELEASE: Script =
    script!("if redis.call('GETRANGE', KEYS[1], 0, 49) == ARGV[1] then redis.call('DEL', unpack(KEYS)) end");

/// Arguments: the running head, the entry's number, the entry, the journal's retention.
pub(super) static APPEND: Script = script!(
    "if redis.call('GETRANGE', KEYS[1], 0, 49) ~= ARGV[1] then return 0 end
    if redis.call('HGET', KEYS[2], 'owner') ~= ARGV[1]:sub(35) then
        redis.call('DEL', KEYS[2])
        redis.call('HSET', KEYS[2], 'owner', ARGV[1]:sub(35))
    end
    redis.call('PEXPIRE', KEYS[2], ARGV[4])
    if redis.call('HSETNX', KEYS[2], ARGV[2], ARGV[3]) == 1 then return 1 end
    return redis.call('HGET', KEYS[2], ARGV[2]) == ARGV[3] and 1 or 0"
);

pub(super) static JOURNAL: Script = script!(
    "local head = redis.call('GETRANGE', KEYS[1], 0, 49)
    if head:sub(2, 2) ~= 'R' or redis.call('HGET', KEYS[2], 'owner') ~= head:sub(35) then return {} end
    return redis.call('HGETALL', KEYS[2])"
);

/// Arguments: the running head, the suspended value, the TTL.
pub(super) static SUSPEND: Script = script!(
    "if redis.call('GETRANGE', KEYS[1], 0, 49) ~= ARGV[1] then return end
    redis.call('SET', KEYS[1], ARGV[2], 'PX', ARGV[3])
    if redis.call('HGET', KEYS[2], 'owner') == ARGV[1]:sub(35) then
        redis.call('HSET', KEYS[2], 'owner', ARGV[2]:sub(35, 50))
        redis.call('PEXPIRE', KEYS[2], ARGV[3])
    end"
);

pub(super) static LOOKUP: Script = script!("return {redis.call('GET', KEYS[1]), redis.call('PTTL', KEYS[1])}");

/// Arguments: a cursor, a pattern. Returns the next cursor, and the name, value and time left of each
/// running record. Its key only chooses the server. The filter is here so that no result is sent.
pub(super) static SCAN: Script = script!(
    "local scanned, found = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', 1000, 'TYPE', 'string'), {}
    for _, key in ipairs(scanned[2]) do
        if redis.call('GETRANGE', key, 1, 1) == 'R' then
            found[#found + 1] = {key, redis.call('GETRANGE', key, 0, 99), redis.call('PTTL', key)}
        end
    end
    return {scanned[1], found}",
    "allow-cross-slot-keys"
);

impl Script {
    /// Runs by hash, and by source if the server has forgotten it. `redis::Script` would load it
    /// on every node of a Cluster, and so fail while any one of them is down.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        link: &Reconnecting<impl ConnectionLike + Clone>,
        keys: &Keys,
        arguments: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let command = |name, script: &str| {
            let mut command = redis::Cmd::with_capacity(8, 512);
            command.arg(name).arg(script).arg(if keys.journal.is_some() { "2" } else { "1" });
            command.arg(&keys.record).arg(&keys.journal).arg(&arguments);
            command
        };
        let result = match link.send(&command("EVALSHA", &self.hash)).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                link.send(&command("EVAL", self.source)).await
            }
            result => result,
        };
        result.map_err(failure)
    }
}
