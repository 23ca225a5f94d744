//! Unfinished keys as versions 1 and 2 wrote them to Redis.
//!
//! The value is `1, "R"`, the fingerprint, the owner and the TTL in decimal milliseconds. The key is due once no
//! more than that TTL is left. Its journal counts only while the hash's field `owner` names the same owner.

/// The Lua function `from_v1`, which gives such a value in today's layout, with no start, status or input.
/// It gives any other value back. Without the journal's name, it has to assume that there is a journal.
pub(crate) const FROM_V1: &str = r"
local function from_v1(value, journal)
    local ttl = value:byte(2) == 82 and #value < 68 and value:byte(1) == 1 and value:match('^%d+$', 51)
    if not ttl then return value end
    local has_journal = not journal or redis.call('HGET', journal, 'owner') == value:sub(35, 50)
    return '\3U' .. value:sub(3, 50) .. struct.pack('>i8Bi8B', 0, has_journal and 1 or 0, tonumber(ttl), 0)
end
";
