//! Settings that make the server notice a dead client within about one lease, and so free the key's lock. By default
//! the server keeps a transaction open for hours after the client's host vanishes, and until the running statement ends
//! after the client's process dies.
//!
//! Each function takes the lease in milliseconds, and gives expressions for a `SELECT`.

use std::fmt::Display;

/// Whether the server supports `client_connection_check_interval`. Versions before 14 lack it, and some systems other
/// than Linux refuse it.
const HAS_CHECK: &str =
    "current_setting('client_connection_check_interval', true) IS NOT NULL AND strpos(version(), 'linux') > 0";

/// Applies the settings until the transaction ends.
pub(super) fn for_transaction(lease: impl Display) -> String {
    settings(&lease, true)
}

/// Applies the settings for as long as the connection lasts, so that later transactions need only [`RESUME`].
pub(super) fn for_connection(lease: impl Display) -> String {
    format!(
        "{}, set_config('once.lease', {lease}::text, false), set_config('once.user_timeout', {}, false)",
        settings(&lease, false),
        user_timeout(&lease)
    )
}

/// Sets `tcp_user_timeout` for this transaction, once [`for_connection`] has run. That setting must not last longer,
/// since it would disconnect an application that is slow to read a large result.
pub(super) const RESUME: &str = "set_config('tcp_user_timeout', current_setting('once.user_timeout'), true)";

fn settings(lease: &impl Display, is_local: bool) -> String {
    let seconds = seconds(lease);
    let user_timeout = user_timeout(lease);
    format!(
        "set_config('tcp_keepalives_idle', {seconds}::text, {is_local}), \
         set_config('tcp_keepalives_interval', {seconds}::text, {is_local}), set_config('tcp_keepalives_count', '3', {is_local}), \
         set_config('tcp_user_timeout', {user_timeout}, true), CASE WHEN {HAS_CHECK} \
         THEN set_config('client_connection_check_interval', least(greatest({lease} / 4, 10), 1000)::text, {is_local}) END"
    )
}

fn user_timeout(lease: &impl Display) -> String {
    format!("CASE WHEN {HAS_CHECK} THEN ({} * 4000)::text ELSE current_setting('tcp_user_timeout') END", seconds(lease))
}

fn seconds(lease: &impl Display) -> String {
    format!("least(greatest({lease} / 4000, 1), 3600)")
}
