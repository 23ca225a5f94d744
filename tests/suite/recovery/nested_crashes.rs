//! Short runs of the crash test's orders, which call a guarded function and refund if it fails.

use once_tests::{Kind, on_stores};

use crate::transactions::crashes::crash_test;

on_stores! {
    random_kills_leave_each_order_shipped_or_refunded: postgres, redis;
    a_callee_without_recover_is_never_both_shipped_and_refunded: postgres;
}

async fn random_kills_leave_each_order_shipped_or_refunded(kind: Kind) {
    crash_test(&format!("--requests 200 --kills 50 --orders {kind:?}").to_lowercase());
}

async fn a_callee_without_recover_is_never_both_shipped_and_refunded(_: Kind) {
    crash_test("--requests 200 --kills 50 --orders --ship-without-recover");
}
