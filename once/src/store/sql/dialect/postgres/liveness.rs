//! Has the server notice a client that is gone in about a lease. By default it holds a transaction's lock for hours
//! after a host vanishes, and to the end of the statement after a process dies.
//!
//! Each function takes the lease in milliseconds, and gives expressions for a `SELECT`.

use std::fmt::Display;

/// Servers before version 14 lack the check, and those on some other systems refuse it.
const HAS_CHECK: &str =
    "current_setting('client_connection_check_interval', true) IS NOT NULL AND strpos(version(), 'linux') > 0";

/// Watches until the transaction ends.
pub(super) fn for_transaction(lease: impl Display) -> String {
    settings(&lease, true)
}

/// Watches for as long as the connection lasts, so that later transactions need only [`resume`].
pub(super) fn for_connection(lease: impl Display) -> String {
    format!(
        "{}, set_config('once.lease', {lease}::text, false), set_config('once.user_timeout', {}, false)",
        settings(&lease, false),
        user_timeout(&lease)
    )
}

/// A condition that holds if [`connection`] has run with this lease. It then sets the one setting that must not
/// outlast a transaction, since it would also drop an application that is slow to read a large result.
pub(super) fn resume(lease: impl Display) -> String {
    format!(
        "CASE WHEN current_setting('once.lease', true) = {lease}::text \
         THEN set_config('tcp_user_timeout', current_setting('once.user_timeout'), true) END IS NOT NULL"
    )
}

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
