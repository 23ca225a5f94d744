//! Runs the programs of the guide and the recipes, and checks what their pages say.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::Command;

use hmac::{Hmac, KeyInit, Mac};
use once_rig::{Call, Process, eventually, post};
use serde_json::json;
use sqlx::SqlitePool;

/// One program, with a directory that outlasts its runs.
struct Program {
    path: &'static str,
    directory: tempfile::TempDir,
}

macro_rules! program {
    ($name:literal) => {
        Program { path: env!(concat!("CARGO_BIN_EXE_", $name)), directory: tempfile::tempdir().unwrap() }
    };
}

impl Program {
    fn command(&self) -> Command {
        let output = File::options().append(true).create(true).open(self.directory.path().join("output")).unwrap();
        let mut command = Command::new(self.path);
        command.env("ADDRESS", "127.0.0.1:0").current_dir(&self.directory).stdout(output);
        command
    }

    fn run(&self) {
        assert!(self.command().status().unwrap().success());
    }

    /// The lines of all its runs that start with this.
    fn lines(&self, start: &str) -> Vec<String> {
        let output = fs::read_to_string(self.directory.path().join("output")).unwrap_or_default();
        let whole_lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        whole_lines.filter(|line| line.starts_with(start)).map(String::from).collect()
    }

    async fn line(&self, start: &str, index: usize) -> String {
        eventually(start, async || self.lines(start).get(index).cloned()).await
    }

    async fn serve(&self) -> (Process, SocketAddr) {
        let (earlier, process) = (self.lines("listening").len(), Process::start(&mut self.command()));
        (process, self.line("listening", earlier).await.rsplit("//").next().unwrap().parse().unwrap())
    }

    async fn shop(&self) -> SqlitePool {
        SqlitePool::connect(&format!("sqlite://{}", self.directory.path().join("shop.db").display())).await.unwrap()
    }

    async fn states(&self) -> Vec<Option<String>> {
        sqlx::query_scalar("SELECT state FROM orders ORDER BY id").fetch_all(&self.shop().await).await.unwrap()
    }

    /// Kills the shop while the bank is busy, and starts it again as if the lease had run out.
    async fn kill_during_a_charge(&self) -> (Process, SocketAddr) {
        let (mut shop, address) = self.serve().await;
        let kill = async {
            self.line("bank:", 0).await;
            shop.kill();
        };
        assert!(tokio::join!(order("ann", "a", 500).try_to(address), kill).0.is_err());
        sqlx::query("UPDATE once_records SET lease_until = started_at").execute(&self.shop().await).await.unwrap();
        self.serve().await
    }
}

fn order(customer: &str, key: &str, cents: u32) -> Call {
    post("/orders").header("x-customer", customer).key(key).json(json!({ "cents": cents }))
}

#[tokio::test]
async fn the_first_chapters_replay_across_a_restart_and_keep_callers_apart() {
    for (shop, has_scope) in [(program!("shop-1"), false), (program!("shop-2"), true), (program!("shop-3"), true)] {
        order("ann", "a", 500).to(shop.serve().await.1).await.assert_ran("order 1\n");
        let (_shop, address) = shop.serve().await;
        order("ann", "a", 500).to(address).await.assert_replay("order 1\n");
        assert_eq!(order("ann", "a", 900).to(address).await.status, 422);
        order("ann", "b", 500).to(address).await.assert_ran("order 2\n");
        assert_eq!(order("bob", "a", 500).to(address).await.status, if has_scope { 200 } else { 422 });
        assert_eq!(shop.states().await.len(), 2 + usize::from(has_scope));
    }
}

#[tokio::test]
async fn with_steps_a_retry_after_a_kill_pays_the_same_order_under_the_same_key() {
    let shop = program!("shop-4");
    let (_shop, address) = shop.kill_during_a_charge().await;
    order("ann", "a", 500).to(address).await.assert_ran("order 1 is paid\n");
    assert!(matches!(&shop.lines("bank:")[..], [first, second] if first == second));
    assert_eq!(order("ann", "b", 10_000).to(address).await.status, 402);
    assert_eq!(shop.states().await, ["paid", "declined"].map(|state| Some(state.into())));
}

#[tokio::test]
async fn with_recovery_a_killed_checkout_is_paid_and_mailed_without_a_retry() {
    let shop = program!("shop-5");
    let (_shop, address) = shop.kill_during_a_charge().await;
    shop.line("mail:", 0).await;
    assert_eq!(shop.states().await, [Some("paid".into())]);
    let refund = |signature| post("/refunds").header("x-signature", signature).json(json!({ "id": "e", "order": 1 }));
    assert_eq!((refund("forged").to(address).await.status, refund("valid").to(address).await.status), (401, 202));
    eventually("it is handled", async || refund("valid").to(address).await.replayed().then_some(())).await;
    assert_eq!((shop.states().await, shop.lines("mail:").len()), (vec![Some("refunded".into())], 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deploy_during_a_charge_does_not_ask_the_bank_again() {
    let shop = program!("shop-6");
    let (mut old, address) = shop.serve().await;
    let answer = order("ann", "a", 500).spawn(address);
    shop.line("bank:", 0).await;
    assert!(old.terminate());
    assert_eq!(answer.await.unwrap().status, 503);
    let _new = shop.serve().await;
    shop.line("mail:", 0).await;
    assert_eq!((shop.states().await, shop.lines("bank:").len()), (vec![Some("paid".into())], 1));
}

#[tokio::test]
async fn webhook() {
    let receiver = program!("webhooks");
    let (_receiver, address) = receiver.serve().await;
    let event = |attempt| json!({ "id": "evt_1", "invoice": "in_7", "attempt": attempt });
    let signed = |body: serde_json::Value| {
        let mac = Hmac::<sha2::Sha256>::new_from_slice(b"example").unwrap().chain_update(body.to_string());
        // Some senders also have a new token for each delivery.
        let call = post("/billing").header("authorization", format!("Bearer {}", uuid::Uuid::new_v4()));
        call.header("x-signature", hex::encode(mac.finalize().into_bytes())).json(body)
    };
    let forged = async || post("/billing").header("x-signature", "00").json(event(1)).to(address).await.status;
    assert_eq!(forged().await, 401);
    assert_eq!(signed(event(1)).to(address).await.status, 202);
    let deliver = async || Some(signed(event(2)).to(address).await).filter(|answer| answer.status != 202);
    let answer = eventually("the receipt is sent", deliver).await;
    assert!(answer.replayed() && answer.text().starts_with("sent receipt") && forged().await == 401);
}

#[test]
fn the_outbox_mails_once_after_a_death_between_the_commit_and_the_mail() {
    let outbox = program!("outbox");
    outbox.run();
    let (died, started) = ("committed order 1, and now the shop dies", "the shop starts again");
    assert_eq!(outbox.lines(""), [died, started, "mailed the receipt of order 1", started]);
}

#[test]
fn the_fan_out_bills_each_customer_once() {
    let fan_out = program!("fan-out");
    fan_out.run();
    fan_out.run();
    let bills = fan_out.lines("billed");
    assert_eq!((bills.len(), bills.iter().collect::<std::collections::HashSet<_>>().len()), (1500, 1500));
}

#[tokio::test]
async fn an_export_has_a_status_and_can_be_cancelled() {
    let exports = program!("exports");
    let (_server, address) = exports.serve().await;
    let ask = async |method, key| post(&format!("/exports/{key}")).method(method).to(address).await;
    for (key, months) in [("short", 1), ("long", 200)] {
        assert_eq!(post("/exports").key(key).json(json!(months)).to(address).await.status, 202);
    }
    assert!(ask("GET", "long").await.status == 202 && ask("DELETE", "long").await.status == 204);
    let ended = async |key| eventually(key, async || Some(ask("GET", key).await).filter(|it| it.status != 202)).await;
    assert!(ended("long").await.status == 410 && ended("short").await.text() == "1 months for user 7");
    assert!(ask("DELETE", "short").await.status == 409 && ask("DELETE", "none").await.status == 404);
}

#[test]
fn the_undo_refunds_once_after_three_attempts() {
    let undo = program!("undo");
    undo.run();
    assert_eq!(["charge", "the warehouse", "refund", "Refunded"].map(|start| undo.lines(start).len()), [1, 3, 1, 1]);
}

#[tokio::test]
async fn a_stopped_worker_leaves_its_job_to_the_next_and_repeats_no_step() {
    let deploy = program!("deploy");
    let mut old = Process::start(&mut deploy.command());
    deploy.line("collect", 0).await;
    assert!(old.terminate());
    deploy.run();
    assert_eq!(deploy.lines(""), ["collect 2026", "render 2026", "upload 2026"]);
}
