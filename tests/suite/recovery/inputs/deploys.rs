//! Two builds of one program take turns on one store. Their source is in `bin/deploy`.

use std::process::Command;

use once_tests::{Kind, Server, on_stores};

on_stores! {
    an_old_build_leaves_a_refund_of_a_part_to_the_new_one: sqlite, postgres, redis;
    keys_cross_a_renamed_binding_and_an_added_option_in_both_directions: sqlite, mysql;
    a_retry_that_reaches_an_old_build_does_not_drop_the_part: sqlite;
    a_retry_that_cannot_decode_the_saved_input_runs_only_if_its_own_holds_all_of_that: sqlite;
    the_parts_of_a_path_may_get_names_but_do_not_change_places: sqlite;
}

const OLD: &str = env!("CARGO_BIN_EXE_deploy-old");
const NEW: &str = env!("CARGO_BIN_EXE_deploy-new");

/// The lines that a build prints: its effects, and the status of its request.
fn run(build: &str, server: &Server, arguments: &[&str]) -> Vec<String> {
    let output = Command::new(build).arg(server.url()).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let mut lines: Vec<_> = String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect();
    lines.sort();
    lines
}

fn post(build: &str, server: &Server, path: &str, body: &str, options: &[&str]) -> Vec<String> {
    let key = hex::encode(body);
    run(build, server, &[&["--path", path, "--key", &key, "--body", body], options].concat())
}

fn recover(build: &str, server: &Server) -> Vec<String> {
    run(build, server, &[])
}

async fn an_old_build_leaves_a_refund_of_a_part_to_the_new_one(kind: Kind) {
    let server = Server::start(kind).await;
    assert_eq!(post(NEW, &server, "/refund/1", r#"{"order":7,"part":25}"#, &[]), ["202"]);
    assert_eq!(post(NEW, &server, "/refund/1", r#"{"order":8}"#, &["--coupon", "credit"]), ["202"]);
    assert_eq!(recover(OLD, &server), [""; 0]);
    assert_eq!(recover(NEW, &server), ["new refunds 25 of 1/7", "new refunds all of 1/8 as credit"]);
}

async fn keys_cross_a_renamed_binding_and_an_added_option_in_both_directions(kind: Kind) {
    let server = Server::start(kind).await;
    assert_eq!(post(OLD, &server, "/refund/1", r#"{"order":7}"#, &[]), ["202"]);
    assert_eq!(recover(NEW, &server), ["new refunds all of 1/7"]);
    assert_eq!(post(NEW, &server, "/refund/1", r#"{"order":8}"#, &[]), ["202"]);
    assert_eq!(recover(OLD, &server), ["old refunds all of 1/8"]);
    assert_eq!([recover(OLD, &server), recover(NEW, &server)].concat(), [""; 0]);
}

async fn a_retry_that_reaches_an_old_build_does_not_drop_the_part(kind: Kind) {
    let server = Server::start(kind).await;
    let (part, whole) = (r#"{"order":7,"part":25}"#, r#"{"order":8}"#);
    for body in [part, whole] {
        assert_eq!(post(NEW, &server, "/now", body, &["--bank-is-down"]), ["502"]);
    }
    assert_eq!(post(OLD, &server, "/now", part, &[]), ["409"]);
    assert_eq!(post(OLD, &server, "/now", whole, &[]), ["200", "old refunds all of 8"]);
    assert_eq!(post(NEW, &server, "/now", part, &[]), ["200", "new refunds 25 of 7"]);
}

async fn a_retry_that_cannot_decode_the_saved_input_runs_only_if_its_own_holds_all_of_that(kind: Kind) {
    let server = Server::start(kind).await;
    let part = r#"{"order":7,"part":25}"#;
    assert_eq!(post(NEW, &server, "/credit", part, &["--bank-is-down"]), ["502"]);
    assert_eq!(post(OLD, &server, "/credit", part, &[]), ["409"]);
    assert_eq!(post(NEW, &server, "/credit", part, &[]), ["200", "new credits Some(25) of 7"]);

    let late = r#"{"order":8,"reason":"late"}"#;
    assert_eq!(post(OLD, &server, "/cancel", late, &["--bank-is-down"]), ["502"]);
    assert_eq!(post(NEW, &server, "/cancel", late, &[]), ["200", "new cancels 8 as late"]);
}

async fn the_parts_of_a_path_may_get_names_but_do_not_change_places(kind: Kind) {
    let server = Server::start(kind).await;
    assert_eq!(post(OLD, &server, "/transfer/1/2", "{}", &[]), ["202"]);
    assert_eq!(post(OLD, &server, "/close/1/7", "[]", &[]), ["202"]);
    assert_eq!(recover(NEW, &server), ["new closes 1/7"]);
    assert_eq!(recover(OLD, &server), ["old transfers from 1 to 2"]);
}
