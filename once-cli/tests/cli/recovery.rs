//! Keys that wait for recovery, and those that it has given up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use once::{Error, Namespace, RecordId};
use once_tests::{Kind, Opened, Server};
use serde_json::json;

use crate::Cli;

#[tokio::test]
async fn keys_are_listed_with_their_due_time_or_reason_shown_with_their_values_and_retried_in_bulk() {
    let (server, is_mended) = (Server::start(Kind::Sqlite).await, Arc::new(AtomicBool::new(false)));
    let (cli, once) = (Cli::new(&server.url()), Opened::new(&server.url(), 2).await.builder().build().unwrap());
    for (name, max_attempts, keys) in [("ship", 1, 3), ("bill", 1, 2), ("mail", 9, 1)] {
        let is_mended = is_mended.clone();
        let work = move |(item, count): (String, u8)| {
            let is_mended = is_mended.load(SeqCst);
            async move {
                once::step("price", async |_| Ok::<_, Error>(u32::from(count) * 10)).await?;
                is_mended.then_some(item).ok_or(Error::InvalidScope)
            }
        };
        let caller = Opened::new(&server.url(), 1).await.builder().build().unwrap();
        let [job, _] =
            [&caller, &once].map(|once| once.operation(name).max_attempts(max_attempts).recover(work.clone()));
        caller.recovery().manual().unwrap();
        for key in 0..keys {
            job.as_ref().unwrap().execute(&key, ("tea\u{1b}".into(), 2)).await.unwrap_err();
        }
    }
    let (recovery, listed) = (once.recovery().manual().unwrap(), cli.json("unfinished"));
    for key in &listed {
        let is_parked = key["operation"] != "mail";
        assert!(key["due_at"].is_null() == is_parked && (key["parked_for"] == "max_attempts") == is_parked, "{key}");
    }
    assert_eq!((listed.len(), cli.run("unfinished").matches("max_attempts").count()), (6, 5));

    let id = |name, key| RecordId::new(Namespace::Function(name), None, key);
    let (show, bills) = (format!("show {}", id("ship", "0")), format!("{} {}", id("bill", "0"), id("bill", "1")));
    let shown = cli.json(&format!("{show} --values")).remove(0);
    assert_eq!((&shown["input"], &shown["values"]), (&json!({ "input": ["tea\u{1b}", 2] }), &json!({ "price": 20 })));
    let text = cli.run(&format!("{show} --values"));
    assert!(text.contains("price = 20") && !text.contains('\u{1b}') && !cli.run(&show).contains("tea"), "{text}");

    assert_ne!(cli.answering("retry --parked --operation ship", "n\n").code, 0);
    assert_ne!(cli.answering("retry --parked --operation mail --yes", "").code, 0);
    assert_eq!(cli.json("retry --parked --operation ship --yes").len(), 3);
    assert_eq!(cli.run("unfinished").matches("max_attempts").count(), 2);
    assert_eq!(cli.json(&format!("retry {bills} {} --yes", id("mail", "0"))).len(), 3);
    is_mended.store(true, SeqCst);
    assert_eq!((recovery.run_due().await.unwrap(), cli.run("unfinished").as_str()), (6, "no unfinished keys\n"));
}

#[tokio::test]
async fn a_failure_is_listed_by_its_first_line_and_shown_whole_and_stays_text() {
    const TEXT: &str = "refused \u{1b}[2J\u{202e}\"here\"\r\nstate          completed\u{9b}";
    let server = Server::start(Kind::Sqlite).await;
    let (cli, once) = (Cli::new(&server.url()), Opened::new(&server.url(), 2).await.builder().build().unwrap());
    let work = async |(): ()| once::step("send\n", async |_| Err::<(), once::BoxError>(TEXT.into())).await;
    let job = once.operation("mail").recover(work).unwrap();
    once.recovery().manual().unwrap();
    job.execute("k", ()).await.unwrap_err();

    let (listed, shown) = (cli.run("unfinished"), cli.run("show --key k --function mail"));
    assert!(listed.lines().count() == 2 && listed.ends_with("refused \\u{1b}[2J\\u{202e}\"here\"\n"), "{listed}");
    assert!(shown.contains("attempt 1, in the step send\\n\n") && shown.contains("failure        state "), "{shown}");
    let json = cli.run("unfinished --json");
    for output in [&listed, &shown, &json] {
        assert!(!output.contains(['\u{1b}', '\u{9b}', '\u{202e}', '\r']), "{output:?}");
    }
    assert_eq!(cli.json("show --key k --function mail")[0]["failure"]["text"], TEXT);
}

#[tokio::test]
async fn a_key_that_no_running_build_can_take_is_listed_as_such() {
    let server = Server::start(Kind::Sqlite).await;
    let (cli, store) = (Cli::new(&server.url()), Opened::new(&server.url(), 2).await);
    let [old, new] = [(); 2].map(|()| store.builder().build().unwrap());
    let work = async |_: u8| once::step("ship", async |_| Err::<(), _>(Error::InvalidScope)).await;
    let job = old.operation("ship").recover(work).unwrap();
    let _changed = new.operation("ship").recover(async |_: String| Ok::<_, Error>(())).unwrap();
    let [old_recovery, new_recovery] = [&old, &new].map(|once| once.recovery().manual().unwrap());
    job.execute("k", 1).await.unwrap_err();
    old.retry(RecordId::new(Namespace::Function("ship"), None, "k")).await.unwrap();
    let is_listed = || (cli.run("unfinished").contains("no_build"), cli.json("unfinished")[0]["declined"] == true);

    assert_eq!(is_listed(), (false, false));
    assert_eq!((new_recovery.run_due().await.unwrap(), is_listed()), (0, (true, true)));
    assert_eq!((old_recovery.run_due().await.unwrap(), is_listed()), (1, (false, false)));
}

#[tokio::test]
async fn a_customers_key_is_found_by_its_input_and_cancelled() {
    let server = Server::start(Kind::Sqlite).await;
    let (cli, once) = (Cli::new(&server.url()), Opened::new(&server.url(), 2).await.builder().build().unwrap());
    let work = async |_: (String, u32)| once::step("send", async |_| Err::<(), _>(Error::InvalidScope)).await;
    let (job, recovery) = (once.operation("mail").recover(work).unwrap(), once.recovery().manual().unwrap());
    for (key, input) in [("a", ("Zoë \"Z\" <z@example.com>", 70_001)), ("b", ("%", 5))] {
        job.execute(key, (input.0.into(), input.1)).await.unwrap_err();
    }
    let id = |key| RecordId::new(Namespace::Function("mail"), None, key);
    for (text, keys) in [("Zoë \"Z\"", &["a"][..]), ("70001", &["a"]), ("%", &["b"]), ("-none", &[])] {
        let listed = cli.run(&format!("unfinished|--json|--input|{text}"));
        assert!(listed.lines().count() == keys.len() && keys.iter().all(|key| listed.contains(&id(key).to_string())));
    }

    assert_eq!(cli.answering("cancel --key a --function mail", "n\n").code, 6);
    assert_eq!(cli.json(&format!("cancel {} --yes", id("a"))), [json!({ "cancelled": id("a").to_string() })]);
    assert_eq!(cli.run("unfinished").matches("cancelled").count(), 1);
    assert_eq!(cli.json("unfinished --older-than 0s").len(), cli.json("unfinished").len() - 1);
    cli.assert_refuses("cancel --key c --function mail --yes", 3, "no such key");
    assert_eq!(cli.json(&format!("retry {} --yes", id("a"))).len(), 1);
    assert!(recovery.run_due().await.unwrap() >= 1 && cli.json("show --key a --function mail")[0]["attempts"] == 2);
}
