//! What needs more than one command to be atomic, as Lua. Each script declares keys of one slot, so Cluster works.
//!
//! `KEYS[2]`, if given, is the journal: a hash of entries by number. It counts only if the value says that there
//! is one, so a hash that an earlier use of the key left behind is never read. `value.rs` has the offsets.
//!
//! Every time of day comes from the server, since the instances' clocks may disagree.
//! A command that a script calls must be in the list in `permissions.rs`.

use std::sync::LazyLock;

use redis::aio::ConnectionLike;
use redis::{ErrorKind, FromRedisValue, RedisResult, ServerErrorKind, ToRedisArgs};

use super::link::Reconnecting;
use crate::format::redis_v1::FROM_V1;

/// `now` is in microseconds since 1970, which a Lua number holds exactly. `score` is a due time in the index.
const CLOCK: &str = r"
local function now()
    local time = redis.call('TIME')
    return time[1] * 1000000 + time[2]
end
local function score(time, due_in)
    return string.format('%.0f', math.max(0, math.floor(time / 1000) + due_in))
end
";

/// Arguments: the value, its TTL, and the milliseconds until it is due. `KEYS[2]` is the index here.
///
/// Returns the time, which is the new key's start. If the key is there already, it writes nothing, and returns the
/// value, the TTL and the time. A full server refuses it.
///
/// Every claim with an input runs it, so it does without `CLOCK`: defining functions and formatting floats both cost the server
/// time on each run.
pub(super) static INSERT: LazyLock<Script> = LazyLock::new(|| {
    let body = r"
local clock = redis.call('TIME')
local time = clock[1] * 1000000 + clock[2]
local started = struct.pack('>c50i8c0', ARGV[1], time, ARGV[1]:sub(59))
local value = redis.call('SET', KEYS[1], started, 'NX', 'GET', 'PX', ARGV[2])
if value then return {from_v1(value), redis.call('PTTL', KEYS[1]), time} end
if KEYS[2] then
    local due_at = (time - time % 1000) / 1000 + ARGV[3]
    redis.call('ZADD', KEYS[2], string.format('%d', due_at), string.format('%s:%d', KEYS[1]:sub(-64), time))
end
return time";
    Script::new("", &[FROM_V1, body].concat())
});

/// The start of [`WRITE`]. It completes a key that has no journal and returns, before the rest of the script has
/// defined its functions. Any other write, and any refusal, goes on to the rest.
const COMPLETE_EARLY: &str = r"
local key, journal = KEYS[1], KEYS[2]
local bytes, number, change, owner, condition = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local stored = redis.call('GETRANGE', key, '0', '67')
if not change then
    if #stored == 68 then
        local tag, fingerprint_and_owner, start, journal_flag = struct.unpack('c2c48c8B', stored)
        if tag == '\3U' and journal_flag == 0 and fingerprint_and_owner == bytes:sub(3, 50) then
            redis.call('SET', key, bytes, 'PX', number)
            return start .. start
        end
    end
    change, owner, condition = 'replace', bytes:sub(35, 50), ''
end
";

/// Arguments: two operands, the change, the owner, the condition, and perhaps a start. The last four are left out when
/// an owner completes its own unfinished key, which is the usual write.
///
/// | Change | Operands |
/// |---|---|
/// | `replace` | The value, the TTL |
/// | `renew` | The slack, the TTL |
/// | `append` | The entry, its number |
/// | `delete` | Ignored |
///
/// If it applies, it returns one string: the start that the key had, and the one that it has now. If not, it returns
/// the value, the TTL and the time, or nil if it needs `KEYS[2]`.
///
/// A write that leaves a key unfinished puts it in the index, if it is not there yet. `KEYS[3]`, if given, is the index.
/// Otherwise the script returns the key's start and the milliseconds until it is due. The client adds the entry, and sends
/// the write again with that start. A renewal or an append is applied the first time too, so that running work keeps its
/// lease and its steps while the index cannot be reached.
///
/// The start is known to the millisecond. It is put as late in that as the time allows, so that two uses of a key
/// within one millisecond get different entries.
pub(super) static WRITE: LazyLock<Script> = LazyLock::new(|| {
    let body = r"
local head = from_v1(stored, journal)
local tag, no_start = head:sub(1, 2), '\0\0\0\0\0\0\0\0'
local is_unfinished = tag == '\3U' and #head == 68
local start, has_journal = is_unfinished and head:sub(51, 58) or no_start, is_unfinished and head:byte(59) == 1

local holds = is_unfinished
if condition == 'finished' then holds = tag == '\1C' or tag == '\3C' end
holds = holds and head:sub(35, 50) == owner
if holds and condition == 'due' then holds = redis.call('PTTL', key) <= struct.unpack('>i8', head, 60) end
if holds and has_journal then
    if not journal then return false end
    if change == 'append' then holds = (redis.call('HGET', journal, number) or bytes) == bytes end
    if change == 'delete' then holds = false end
end
if not holds then
    local value = redis.call('GET', key)
    return {value and from_v1(value), redis.call('PTTL', key), now()}
end

local old_start, wanted_entry = start, nil
local stays_unfinished = change == 'renew' or change == 'append' or bytes:sub(1, 2) == '\3U'
if start:byte(1) == 255 and stays_unfinished then
    local time, expiry, started = now(), redis.call('PEXPIRETIME', key), tonumber(ARGV[6])
    local time_ms, negated_lease = math.floor(time / 1000), struct.unpack('>i8', start)
    local due_at = expiry > 0 and expiry - struct.unpack('>i8', head, 60) or time_ms
    started = started or math.min(time, (due_at + negated_lease) * 1000 + 999)
    if KEYS[3] then
        redis.call('ZADD', KEYS[3], score(0, due_at), string.format('%s:%d', key:sub(-64), started))
    elseif not ARGV[6] then
        wanted_entry = {started, due_at - time_ms}
        if change == 'replace' then return wanted_entry end
        local extension = change == 'renew' and time_ms + number - struct.unpack('>i8', bytes) - due_at or 0
        started = math.min(-1, negated_lease - extension)
    end
    start = struct.pack('>i8', started)
    redis.call('SETRANGE', key, '50', start)
end
if head ~= stored then redis.call('SET', key, head, 'KEEPTTL') end
if change == 'replace' then
    if not stays_unfinished then
        if has_journal then has_journal = false; redis.call('DEL', journal) end
    else
        if start == no_start then start = struct.pack('>i8', now()) end
        local input = is_unfinished and redis.call('GETRANGE', key, 68 + head:byte(68), -1) or ''
        bytes = bytes:sub(1, 50) .. start .. (has_journal and '\1' or '\0') .. bytes:sub(60) .. input
    end
    redis.call('SET', key, bytes, 'PX', number)
    if bytes:sub(3, 34) ~= head:sub(3, 34) then redis.call('SETRANGE', key, 2, head:sub(3, 34)) end
elseif change == 'renew' then
    redis.call('SETRANGE', key, '59', bytes)
    redis.call('PEXPIRE', key, number)
elseif change == 'append' then
    if not has_journal then
        redis.call('DEL', journal)
        redis.call('SETRANGE', key, '58', '\1')
        has_journal = true
    end
    redis.call('HSET', journal, number, bytes)
else
    redis.call('DEL', key)
end
local expiry = has_journal and redis.call('PEXPIRETIME', key) or 0
if expiry > 0 then redis.call('PEXPIREAT', journal, expiry) end
return wanted_entry or old_start .. start";
    Script::new("allow-oom", &[COMPLETE_EARLY, FROM_V1, CLOCK, body].concat())
});

/// Argument: the last byte to read, or -1. Returns the value, the TTL, the time, and the journal's fields if it is named.
pub(super) static READ: LazyLock<Script> = LazyLock::new(|| {
    let body = r"
local ttl = redis.call('PTTL', KEYS[1])
if ttl == -2 then return false end
local value = from_v1(redis.call('GETRANGE', KEYS[1], '0', ARGV[1]), KEYS[2])
local has_journal = KEYS[2] and value:sub(1, 2) == '\3U' and value:byte(59) == 1
return {value, ttl, now(), has_journal and redis.call('HGETALL', KEYS[2]) or {}}";
    Script::new("allow-oom", &[FROM_V1, CLOCK, body].concat())
});

/// Arguments: the last byte to read, and the names of keys. Returns the time, and a list of each key's value and TTL.
/// The value is empty for a key that this server does not have, or cannot read. Its own key only chooses the server.
pub(super) static READ_HEADS: LazyLock<Script> = LazyLock::new(|| {
    let body = r"
local heads = {}
for at = 2, #ARGV do
    local value = redis.pcall('GETRANGE', ARGV[at], '0', ARGV[1])
    local is_read = type(value) == 'string'
    heads[2 * at - 3] = is_read and from_v1(value) or ''
    heads[2 * at - 2] = is_read and redis.call('PTTL', ARGV[at]) or -2
end
return {now(), heads}";
    Script::new("allow-oom,allow-cross-slot-keys", &[FROM_V1, CLOCK, body].concat())
});

/// Adds or moves an entry of the index. Arguments: its member, and the milliseconds until it is due.
pub(super) static INDEX: LazyLock<Script> = LazyLock::new(|| {
    let body = "return redis.call('ZADD', KEYS[1], score(now(), ARGV[2]), ARGV[1])";
    Script::new("allow-oom", &[CLOCK, body].concat())
});

/// Returns members of the index, each followed by its score.
///
/// Arguments: how many at most; the score and the member to start after; `1` for only those that are due; and, if
/// there is a limit, the most milliseconds that they may be overdue. It works by rank, since an offset into a range
/// of scores takes linear time. Lua's `<` follows the server's locale, so `is_after` compares bytes as the index does.
pub(super) static RANGE: LazyLock<Script> = LazyLock::new(|| {
    let body = r"
local index, time = KEYS[1], now()
local size, after_score, after_member, only_due, max_overdue = unpack(ARGV)
local function count_up_to(bound) return redis.call('ZCOUNT', index, '-inf', bound) end
local function is_after(member)
    for at = 1, math.min(#member, #after_member) do
        if member:byte(at) ~= after_member:byte(at) then return member:byte(at) > after_member:byte(at) end
    end
    return #member > #after_member
end

local first, end_of_tie = count_up_to('(' .. after_score), count_up_to(after_score)
while first < end_of_tie do
    local middle = math.floor((first + end_of_tie) / 2)
    if is_after(redis.call('ZRANGE', index, middle, middle)[1]) then end_of_tie = middle else first = middle + 1 end
end
if max_overdue then first = math.max(first, count_up_to('(' .. score(time, -max_overdue))) end
local stop = first + size
if only_due == '1' then stop = math.min(stop, count_up_to(score(time, 0))) end
if stop <= first then return {} end
return redis.call('ZRANGE', index, first, stop - 1, 'WITHSCORES')";
    Script::new("allow-oom", &[CLOCK, body].concat())
});

/// Runs a command that a full server would otherwise refuse. Arguments: its name, and what follows its key.
pub(super) static EVEN_IF_FULL: LazyLock<Script> =
    LazyLock::new(|| Script::new("allow-oom", "return redis.call(ARGV[1], KEYS[1], unpack(ARGV, 2))"));

/// Arguments: a cursor, a pattern. Returns the next cursor, and the names of the keys that are not completed.
/// Its key only chooses the server.
pub(super) static SCAN: LazyLock<Script> = LazyLock::new(|| {
    let body = r"
local scanned, found = redis.call('SCAN', ARGV[1], 'MATCH', ARGV[2], 'COUNT', 1000, 'TYPE', 'string'), {}
for _, key in ipairs(scanned[2]) do
    if redis.call('GETRANGE', key, '1', '1') ~= 'C' then found[#found + 1] = key end
end
return {scanned[1], found}";
    Script::new("allow-oom,allow-cross-slot-keys", body)
});

pub(super) struct Script {
    source: String,
    hash: String,
}

impl Script {
    /// With a `#!lua` line, a replica refuses the script instead of answering from stale data.
    /// `allow-oom` lets work that is already running be renewed and recorded on a full server.
    fn new(flags: &str, body: &str) -> Self {
        let source = format!("#!lua flags={flags}\n{body}");
        Self { hash: redis::Script::new(&source).get_hash().into(), source }
    }

    /// Runs by hash, and by source if the server has forgotten it. `redis::Script` would load it
    /// on every node of a Cluster, and so fail while any one of them is down.
    pub(super) async fn run<T: FromRedisValue>(
        &self,
        link: &Reconnecting<impl ConnectionLike + Clone + Send + 'static>,
        keys: &[&str],
        arguments: impl ToRedisArgs,
    ) -> RedisResult<T> {
        let command = |name, script: &str| {
            let mut command = redis::Cmd::with_capacity(10, 512);
            command.arg(name).arg(script).arg(keys.len()).arg(keys).arg(&arguments);
            command
        };
        match link.send(&command("EVALSHA", &self.hash)).await {
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {}
            result => return result,
        }
        link.send(&command("EVAL", &self.source)).await
    }
}
