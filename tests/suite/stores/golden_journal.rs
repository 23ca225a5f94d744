//! The journal's stored format.

use std::fmt::Write;
use std::time::Duration;

use axum::{Extension, Json, extract::Path};
use futures_util::FutureExt;
use once::admin::StoredResult;
use once::store::{Bytes, Change, Found, MemoryStore, Row, Store, Stored};
use once::{Error, Fingerprint, Namespace, OnInterrupt, Once, RecordId, step, step_at_most_once};
use once_tests::Planted;

use super::golden::read;
use crate::steps::{Effects, Failure, Outcome, refusal};

fn id() -> RecordId {
    RecordId::new(Namespace::Function("checkout"), None, "key-1")
}

/// Work whose path has a value, failures and a cancellation.
async fn every_kind_of_entry() -> Outcome<()> {
    step("saved", async |step| Ok::<_, Failure>(step.key().to_owned())).await?;
    step("large", async |_| Ok::<_, Failure>("x".repeat(2 << 20))).await.unwrap_err();
    step_at_most_once("begun", async |_| Err::<(), _>(Failure::Own)).await.unwrap_err();
    assert!(step("cancelled", |_| std::future::pending::<Outcome>()).now_or_never().is_none());
    step("failed", async |_| Err::<(), _>(Failure::Own)).await
}

#[tokio::test]
async fn writes_each_kind_of_entry() {
    let store = MemoryStore::new();
    let once = Once::builder().store(store.clone()).on_interrupt(OnInterrupt::Hold).build().unwrap();
    once.operation("checkout").execute("key-1", &(), every_kind_of_entry).await.unwrap_err();
    let stored = store.read(&id()).await.unwrap().unwrap();
    // The input of held work is an entry too.
    let found: Vec<_> = [(0, stored.input)].into_iter().chain(stored.journal).collect();
    let (golden, mut text) = (read("v3/journal.txt"), String::new());
    for (number, entry) in &found {
        writeln!(text, "{number} {}", hex::encode(entry)).unwrap();
    }
    // All but the number, the time of the first start, the time until the cancellation, and the checksum.
    let timeless = |line: &str| {
        let end = line.len() - if line.contains(&hex::encode("cancelled")) { 16 } else { 8 };
        [&line[2..18], &line[34..end]].concat()
    };
    let is_golden = text.lines().map(timeless).eq(golden.lines().map(timeless));
    assert!(is_golden, "v3/journal.txt differs; this build gives:\n-----\n{text}-----");
}

/// A store with a suspended key that has a golden journal.
async fn suspended_with(journal: &str) -> (MemoryStore, Planted) {
    let (store, text) = (MemoryStore::new(), read(journal));
    let lines = text.lines().filter_map(|line| line.split_once(' '));
    let entries: Vec<_> = lines.map(|(number, entry)| (number.parse().unwrap(), hex::decode(entry).unwrap())).collect();
    let key = Planted::new(id(), Fingerprint::of_value(&()).unwrap()).suspended(&store, &entries).await;
    (store, key)
}

#[tokio::test]
async fn reads_the_path_of_version_3() {
    let once = Once::builder().store(suspended_with("v3/journal.txt").await.0).build().unwrap();
    let steps = once.describe(id()).await.unwrap().unwrap().steps;
    let failures: Vec<_> = steps.iter().map(|step| (&*step.name, step.saved_failures)).collect();
    assert_eq!(failures, [("saved", 0), ("large", 1), ("begun", 1), ("cancelled", 1), ("failed", 0)]);
}

#[tokio::test]
async fn reads_each_kind_of_entry_of_version_2() {
    let ((store, claim), effects) = (suspended_with("v2/journal.txt").await, Effects::default());
    let work = async || {
        let saved = step("saved", async |_| Ok::<_, Failure>(String::new())).await?;
        assert_eq!(saved, claim.id.step_key(&claim.fingerprint, "saved"));
        assert!(matches!(refusal(effects.step("large").await), Error::Codec(_)));
        assert!(matches!(refusal(effects.step("begun").await), Error::OutcomeUnknown));
        effects.step("failed").await
    };
    // The journal is old, so its key is parked.
    let once = Once::builder().store(store).build().unwrap();
    once.retry(id()).await.unwrap();
    once.operation("checkout").execute("key-1", &(), work).await.unwrap();
    assert_eq!(effects.all(), ["failed"]);
}

/// Its arguments' names are part of the format.
#[once::idempotent(name = "golden", key = key, recover, max_attempts = 2)]
async fn golden(key: &str, (width, height): (u8, u8)) -> Outcome<u8> {
    step("area", async |_| if once::attempt().is_last() { Ok(width * height) } else { Err(Failure::Own) }).await
}

/// `v3/renamed.txt` is the input of `golden` under this name, so its arguments are `key` and `width,height`.
#[once::idempotent(name = "goldie", recover)]
async fn renamed(added: Option<Extension<u8>>, Path(id): Path<String>, Json(size): Json<(u8, u8)>) -> String {
    format!("{added:?} {id} {size:?}")
}

/// The status of a suspended key, and its input.
async fn suspended_golden() -> (Row, Bytes) {
    let store = MemoryStore::new();
    let once = Once::builder().store(store.clone()).build().unwrap();
    once.task_scope(golden("key-1", (2, 3))).await.unwrap_err();
    let id = RecordId::new(Namespace::Function("golden"), None, "key-1");
    let Stored { found: Found { row, .. }, input, .. } = store.read(&id).await.unwrap().unwrap();
    (row, input)
}

/// Recovers a key that has the input of a golden file.
async fn recover(name: &str, input: Vec<u8>) -> (Once, RecordId) {
    let (store, id) = (MemoryStore::new(), RecordId::new(Namespace::Function("golden"), None, "key-1"));
    let (row, _) = suspended_golden().await;
    let key = Planted { id, fingerprint: row.fingerprint, owner: row.owner };
    key.write(&store, Change::Insert { row: Row { due_in: Duration::ZERO, ..row }, input: input.into() }).await;
    let once = Once::builder().store(store).build().unwrap();
    assert_eq!(once.recovery().only([name]).manual().unwrap().run_due().await.unwrap(), 1);
    (once, id)
}

fn golden_input(file: &str, line: usize) -> Vec<u8> {
    hex::decode(read(file).lines().nth(line).unwrap()).unwrap()
}

#[tokio::test]
async fn writes_a_saved_input() {
    let (row, input) = suspended_golden().await;
    let text = format!("{}\n{}\n", hex::encode(&row.status[17..]), hex::encode(&input));
    // All but the time of the first start, and the checksum.
    let timeless = |text: &str| {
        let (status, input) = text.trim().split_once('\n').unwrap();
        [status, &input[..16], &input[32..input.len() - 8]].concat()
    };
    let is_golden = timeless(&text) == timeless(&read("v4/recovery.txt"));
    assert!(is_golden, "v4/recovery.txt differs; this build gives:\n-----\n{text}-----");
}

#[tokio::test]
async fn recovers_the_saved_input_of_each_version() {
    for file in ["v3/recovery.txt", "v4/recovery.txt"] {
        let (once, _) = recover("golden", golden_input(file, 1)).await;
        assert_eq!(once.operation("golden").status::<u8, Failure>("key-1").await.unwrap(), once::Status::Complete(6));
    }
}

#[tokio::test]
async fn an_input_of_version_3_survives_renamed_bindings_and_an_added_option() {
    let (once, id) = recover("goldie", golden_input("v3/renamed.txt", 0)).await;
    let once::Status::Complete(StoredResult::Response(response)) = once.status(id).await.unwrap() else { panic!() };
    assert_eq!(axum::body::to_bytes(response.into_body(), 100).await.unwrap(), "None key-1 (2, 3)");
}
