//! Mistakes get one line and change nothing; stored text is shown only on request, and safely.

use axum::http::StatusCode;
use once::{Error, Fingerprint, Keyring, Namespace, Once, RecordId};
use once_tests::{Front, Kind, Opened, Planted, Server, on_stores, post, with_store};
use serde_json::json;

use crate::Cli;

on_stores! {
    a_missing_table_is_named_and_migrate_creates_it: postgres, mysql, sqlite;
    check_names_the_settings_that_it_cannot_see: postgres, sqlite;
}

async fn check_names_the_settings_that_it_cannot_see(kind: Kind) {
    let server = Server::start(kind).await;
    let (_store, cli) = (Opened::new(&server.url(), 1).await, Cli::new(&server.url()));
    assert!(cli.run("check").starts_with("unchecked: `synchronous"));
    assert_eq!(cli.json("check")[0]["code"], "unchecked");
}

async fn a_missing_table_is_named_and_migrate_creates_it(kind: Kind) {
    let server = Server::start(kind).await;
    let (cli, id) = (Cli::new(&server.url()), "0".repeat(64));
    cli.run("migrate");
    for command in ["unfinished", "sweep", &format!("show {id}"), &format!("forget {id} --yes")] {
        cli.assert_refuses(&format!("{command} --table other"), 5, "`other` is missing");
    }
    let check = cli.answering("check --table other --json", "");
    assert!(check.code == 1 && check.stdout.contains(r#""code":"table""#), "{check:?}");
    cli.run("migrate --table other");
    assert!(cli.json("unfinished --table other").is_empty());
}

#[test]
fn a_wrong_url_is_named_without_its_password_and_creates_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("typo.db").display().to_string();
    // A port that this test has just given up, so that nothing listens on it.
    let closed = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    for (url, code, words) in [
        (format!("postgres://app:hunter2@{closed}/shop"), 5, "cannot open"),
        (format!("mysql://app:hunter2@{closed}/shop"), 5, "cannot open"),
        (format!("redis://:hunter2@{closed}"), 5, "cannot open"),
        ("postgres://app:hunter2@127.0.0.1:port/shop".into(), 2, "URL"),
        ("mongodb://app:hunter2@127.0.0.1".into(), 2, "must start with"),
        (format!("sqlite://{file}"), 5, "cannot open"),
        (format!("sqlite://{file}?mode=rwc"), 5, "cannot open"),
    ] {
        Cli::new(&url).assert_refuses("unfinished", code, words);
    }
    Cli::new(&format!("sqlite://{file}")).assert_refuses("migrate", 5, "cannot open");
    Cli::default().assert_refuses("unfinished postgres://app:hunter2@127.0.0.1/shop", 2, "unexpected argument");
    assert!(!Cli::new("redis://:hunter2@127.0.0.1").run("--help").contains("hunter2"));
    assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);
}

async fn sqlite() -> (Server, Opened, Cli) {
    let server = Server::start(Kind::Sqlite).await;
    let (store, cli) = (Opened::new(&server.url(), 2).await, Cli::new(&server.url()));
    (server, store, cli)
}

/// Leaves the function key `k` suspended, with a step whose outcome is unknown.
async fn suspend(once: &Once, step: &str) -> RecordId {
    let work = || once::step_at_most_once(step, async |_| Err::<u8, _>(Error::InvalidScope));
    once.operation("notify").scope("user-7").execute("k", &(), work).await.unwrap_err();
    RecordId::new(Namespace::Function("notify"), Some("user-7"), "k")
}

#[tokio::test]
async fn a_mistake_or_a_key_in_the_wrong_state_changes_nothing() {
    let (_server, store, cli) = sqlite().await;
    let once = store.builder().build().unwrap();
    let (id, hour) = (suspend(&once, "mail").await, std::time::Duration::from_secs(3600));
    let [running, done] =
        [1, 2].map(|byte| Planted::new(RecordId::from_bytes([byte; 32]), Fingerprint::from_bytes([0; 32])));
    with_store!(store, |store| (running.running(&store, hour).await, done.completed(&store, b"").await));
    let entries = async || {
        [once.inspect(id).await.unwrap(), once.inspect(running.id).await.unwrap(), once.inspect(done.id).await.unwrap()]
    };
    let before = entries().await;
    for (arguments, code, words) in [
        ("show 12ab".to_owned(), 2, "64 hex digits"),
        ("show --key unknown".to_owned(), 3, "no such key"),
        ("unfinished --older-than soon".to_owned(), 2, "--older-than"),
        ("unfinished --prefix shop:".to_owned(), 2, "--prefix"),
        ("unfinished --table a;b".to_owned(), 2, "a-z"),
        (format!("resolve {id} --yes"), 2, "--status"),
        (format!("resolve {id} --value {{ --yes"), 2, "not JSON"),
        (format!("resolve {id} --status 201 --yes"), 2, "needs a value"),
        (format!("resolve {id} --status 201 --header plain --yes"), 2, "Name: value"),
        (format!("resolve {id} --status 201 --body-file missing --yes"), 2, "--body-file"),
        (format!("resolve {id} --step typo --value 1 --yes"), 3, "no such step"),
        (format!("resolve {} --status 201 --yes", running.id), 4, "running"),
        (format!("forget {} --yes", running.id), 4, "running"),
        (format!("resolve {} --status 201", done.id), 4, "already complete"),
    ] {
        cli.assert_refuses(&arguments, code, words);
    }
    Cli { keyring: "hunter2".into(), ..Cli::new(&cli.url) }.assert_refuses("unfinished", 2, "64 hex digits");
    for reply in ["", "n\n"] {
        let asked = cli.answering(&format!("forget {id}"), reply);
        assert!(asked.code == 6 && asked.stderr.contains("outcome_unknown"), "{asked:?}");
    }
    assert_eq!(entries().await, before);
}

#[tokio::test]
async fn a_step_or_a_key_is_forgotten_or_resolved_by_its_clients_key() {
    let (_server, store, cli) = sqlite().await;
    let (once, key) = (store.builder().build().unwrap(), "--key k --scope user-7 --function notify");
    let retry = async || {
        once.operation("notify")
            .scope("user-7")
            .execute("k", &(), || once::step("mail", async |_| Ok::<i8, Error>(1)))
            .await
            .unwrap()
    };
    for (command, expected) in
        [("forget --step mail", 1), ("resolve --step mail --value -2", -2), ("resolve --value 3", 3)]
    {
        suspend(&once, "mail").await;
        assert_eq!(cli.answering(&format!("{command} {key}"), "Y\r\n").code, 0);
        assert_eq!(retry().await, expected);
        assert_eq!(cli.json(&format!("show {key} --body"))[0]["result"], json!({ "kind": "value", "value": expected }));
        cli.run(&format!("forget {key} --yes"));
    }
}

#[tokio::test]
async fn a_value_of_the_wrong_shape_is_resolved_again() {
    let (_server, store, cli) = sqlite().await;
    let (once, key) = (store.builder().build().unwrap(), "--key k --scope user-7 --function notify");
    let retry = async || once.operation("notify").scope("user-7").execute("k", &(), async || Ok::<i8, Error>(1)).await;
    suspend(&once, "mail").await;
    cli.run(&format!("resolve {key} --value [3] --yes"));
    assert!(matches!(retry().await, Err(Error::Codec(_))));
    cli.run(&format!("resolve {key} --value 3 --yes"));
    assert_eq!(retry().await.unwrap(), 3);
}

#[tokio::test]
async fn stored_text_is_shown_on_request_with_its_key_and_with_control_characters_escaped() {
    let (_server, store, cli) = sqlite().await;
    let text = "secret\x1b[2J\u{9b}\n";
    let app = Front::Layer.scripted(store.builder().encryption(Keyring::new([7; 32])), move |_, _| async move {
        (StatusCode::CREATED, text)
    });
    post("/").key("k").to(&app).await;
    suspend(&app.once, text).await;
    cli.assert_refuses("show --key k --layer --body", 5, "ONCE_KEYRING");
    assert!(cli.run("unfinished").contains("unreadable") && cli.run("show --key k --layer").contains("unreadable"));

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), format!("{}\r\n{}\r\n", hex::encode([8; 32]), hex::encode([7; 32]))).unwrap();
    let run = |arguments: &str| cli.run(&format!("{arguments} --keyring {}", file.path().display()));
    assert!(run("show --key k --layer").contains("201") && !run("show --key k --layer --json").contains("secret"));
    for arguments in
        ["show --key k --layer --body", "show --key k --layer --body --json", "unfinished", "unfinished --json"]
    {
        let shown = run(arguments);
        assert!(
            shown.contains("secret\\u") && !shown.contains(|letter: char| letter.is_control() && letter != '\n'),
            "{shown}"
        );
    }
}

#[tokio::test]
async fn a_damaged_entry_is_warned_of_and_can_be_forgotten() {
    let (server, _, cli) = sqlite().await;
    let id = "1".repeat(64);
    let damaged =
        format!("INSERT INTO once_records VALUES (X'{id}', X'00', X'00', 0, 9000000000000, NULL, NULL, NULL, NULL)");
    once_tests::Sql::connect(&server.url()).await.run(&damaged).await;
    assert!(cli.answering("unfinished", "").stderr.contains("left out of the list"));
    cli.run(&format!("forget {id} --yes"));
    cli.run("unfinished");
}

#[tokio::test]
async fn an_answer_about_a_key_that_has_changed_since_it_was_shown_does_nothing() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::{Command, Stdio};

    let (_server, store, cli) = sqlite().await;
    let once = store.builder().build().unwrap();
    let id = suspend(&once, "mail").await;
    let mut command = Command::new(env!("CARGO_BIN_EXE_once"));
    command.args(["--store", &cli.url, "forget", &id.to_string(), "--step", "mail"]);
    let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut shown = BufReader::new(child.stderr.take().unwrap()).lines();
    shown.find(|line| line.as_ref().unwrap().contains("outcome_unknown"));

    once.resolve_step(id, "mail", once::Resolution::value(&1)).await.unwrap();
    child.stdin.take().unwrap().write_all(b"y\n").unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(4));
    assert_eq!(cli.json(&format!("show {id}"))[0]["steps"][0]["state"], "saved");
}

#[tokio::test]
async fn a_parked_key_is_listed_and_retry_lets_it_resume() {
    let (_server, store, cli) = sqlite().await;
    let (once, work) = (
        store.builder().resume_within(std::time::Duration::from_secs(3)).build().unwrap(),
        once_tests::Work::default(),
    );
    let charge = || once::step("charge", async |_| Ok::<_, once::Error>(work.run().await));
    let operation = once.operation("op");
    operation
        .execute("k", &(), async || charge().await.and(Err::<usize, _>(once::Error::InvalidScope)))
        .await
        .unwrap_err();
    once_tests::eventually("it is parked", async || (cli.json("unfinished")[0]["state"] == "parked").then_some(()))
        .await;
    assert!(matches!(operation.execute("k", &(), charge).await, Err(once::Error::OutcomeUnknown)));
    assert_eq!(cli.answering("retry --function op --key k", "n\n").code, 6);
    cli.run("retry --function op --key k --yes");
    assert_eq!((operation.execute("k", &(), charge).await.unwrap(), work.runs()), (1, 1));
    cli.assert_refuses("retry --function op --key k --yes", 4, "already complete");
}
