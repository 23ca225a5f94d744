//! Short runs of the crash test's checkout.

use once_tests::{Kind, on_stores};

use crate::transactions::crashes::crash_test;

on_stores! {
    random_kills_leave_one_order_and_one_charge: redis, cluster, postgres, mysql, sqlite;
    the_same_kills_without_steps_leave_duplicates: postgres;
    recovery_finishes_every_checkout_that_was_sent_once: redis, cluster, postgres, mysql, sqlite;
    the_same_kills_without_recover_leave_checkouts_unfinished: postgres;
    rolling_restarts_leave_no_unknown_step_and_no_parked_key: postgres, redis;
}

async fn random_kills_leave_one_order_and_one_charge(kind: Kind) {
    crash_test(&format!("--requests 200 --kills 50 --checkout {kind:?}").to_lowercase());
}

async fn the_same_kills_without_steps_leave_duplicates(_: Kind) {
    crash_test("--requests 200 --kills 50 --checkout --without-steps");
}

async fn recovery_finishes_every_checkout_that_was_sent_once(kind: Kind) {
    crash_test(&format!("--requests 200 --kills 50 --send-once --checkout {kind:?}").to_lowercase());
}

async fn the_same_kills_without_recover_leave_checkouts_unfinished(_: Kind) {
    crash_test("--requests 200 --kills 50 --checkout --send-once --without-recover");
}

async fn rolling_restarts_leave_no_unknown_step_and_no_parked_key(kind: Kind) {
    crash_test(&format!("--requests 200 --kills 20 --send-once --rolling --checkout {kind:?}").to_lowercase());
}
