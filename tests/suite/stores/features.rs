//! What each feature makes a user build.

use std::process::Command;

fn assert_builds_none_of(features: &str, unwanted: &[&str]) {
    let tree = Command::new(env!("CARGO"))
        .args(["tree", "--offline", "--package", "once-idempotency", "--edges", "no-dev", "--prefix", "none"])
        .args(["--features", features])
        .output()
        .unwrap();
    assert!(tree.status.success(), "{}", String::from_utf8_lossy(&tree.stderr));
    for package in String::from_utf8(tree.stdout).unwrap().lines() {
        assert!(!unwanted.iter().any(|name| package.starts_with(name)), "`{features}` builds {package}");
    }
}

#[test]
fn no_feature_builds_another_driver_or_libpq() {
    assert_builds_none_of("default", &["sqlx", "sea-", "diesel", "deadpool", "bb8", "tokio-postgres", "self_cell"]);
    assert_builds_none_of("diesel-async", &["sqlx", "sea-", "pq-sys"]);
    assert_builds_none_of("tokio-postgres", &["sqlx", "sea-", "diesel"]);
    assert_builds_none_of("sea-orm", &["diesel", "tokio-postgres"]);
}
