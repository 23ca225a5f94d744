//! The host names in a request. An IP address and `localhost` name no tenant, so they count as none.

use std::net::Ipv4Addr;

use ::http::{HeaderName, header};

/// Whether this header says which host the client asked for.
pub(super) fn is_host_header(name: &HeaderName) -> bool {
    let has_prefix = |prefix: &str| {
        let prefix = prefix.trim_end_matches(['-', '_']);
        prefix == "x" || prefix.ends_with("forwarded") || prefix.ends_with("original")
    };
    name == header::HOST || name == header::FORWARDED || name.as_str().strip_suffix("host").is_some_and(has_prefix)
}

/// The names in a value of such a header. Each proxy on the way may add one.
pub(super) fn names_in<'a>(header: &HeaderName, value: &'a [u8]) -> impl Iterator<Item = &'a [u8]> {
    // RFC 7239: `for=192.0.2.7;host="shop.example:443"`, of which all but the host may change.
    let parameter: &[u8] = if header == header::FORWARDED { b"host=" } else { b"" };
    value.split(|byte| matches!(byte, b',' | b';')).filter_map(move |item| {
        let (start, authority) = item.trim_ascii().split_at_checked(parameter.len())?;
        name_of(authority).filter(|_| start.eq_ignore_ascii_case(parameter))
    })
}

/// The name without its port, and without the dot that may end it.
fn name_of(authority: &[u8]) -> Option<&[u8]> {
    let authority = authority.strip_prefix(b"\"").unwrap_or(authority);
    let name = authority.split(|byte| matches!(byte, b':' | b'"')).next()?;
    let name = name.strip_suffix(b".").unwrap_or(name);
    let is_address = match name {
        [] | [b'[', ..] => true,
        [b'0'..=b'9', ..] => str::from_utf8(name).is_ok_and(|name| name.parse::<Ipv4Addr>().is_ok()),
        _ => name.eq_ignore_ascii_case(b"localhost"),
    };
    (!is_address).then_some(name)
}
