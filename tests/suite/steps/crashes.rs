//! Short runs of the crash test's checkout.

use once_tests::{Kind, on_stores};

use crate::transactions::crashes::crash_test;

on_stores! {
    random_kills_leave_one_order_and_one_charge: redis, cluster, postgres, mysql, sqlite;
    the_same_kills_without_steps_leave_duplicates: postgres;
}

async fn random_kills_leave_one_order_and_one_charge(kind: Kind) {
    crash_test(&format!("--requests 200 --kills 50 --checkout {kind:?}").to_lowercase());
}

async fn the_same_kills_without_steps_leave_duplicates(_: Kind) {
    crash_test("--requests 200 --kills 50 --checkout --without-steps");
}
