//! The journal's stored format.

use std::fmt::Write;

use once::store::{Claim, MemoryStore, RedisStore, Store};
use once::{Error, Fingerprint, Namespace, OnInterrupt, Once, RecordId, step, step_at_most_once};
use once_tests::{Kind, Server};

use super::golden::{assert_golden, fixed_claim, read};
use crate::HOUR;
use crate::steps::{Effects, Failure, refusal};

fn id() -> RecordId {
    RecordId::new(Namespace::Function("checkout"), None, "key-1")
}

#[tokio::test]
async fn writes_each_kind_of_entry() {
    let store = MemoryStore::new();
    let once = Once::builder().store(store.clone()).on_interrupt(OnInterrupt::Hold).build().unwrap();
    let work = async || {
        step("saved", async |step| Ok::<_, Failure>(step.key().to_owned())).await?;
        step("large", async |_| Ok::<_, Failure>("x".repeat(2 << 20))).await.unwrap_err();
        step_at_most_once("begun", async |_| Err::<(), _>(Failure::Own)).await.unwrap_err();
        step("failed", async |_| Err::<(), _>(Failure::Own)).await
    };
    once.operation("checkout").execute("key-1", &(), work).await.unwrap_err();
    let found = store.journal(&id()).await.unwrap();
    let (golden, mut text) = (read("v2/journal.txt"), String::new());
    for (number, entry) in &found {
        writeln!(text, "{number} {}", hex::encode(entry)).unwrap();
    }
    // All but the time of the first start, and so the checksum.
    let timeless =
        |text: &str| text.lines().map(|line| [&line[..18], &line[34..line.len() - 8]].concat()).collect::<Vec<_>>();
    assert!(timeless(&text) == timeless(&golden), "v2/journal.txt differs; this build gives:\n-----\n{text}-----");
}

#[tokio::test]
async fn reads_each_kind_of_entry() {
    let (store, effects) = (MemoryStore::new(), Effects::default());
    let claim = Claim::new(id(), Fingerprint::of_value(&()).unwrap(), HOUR, HOUR);
    store.claim(&claim).await.unwrap();
    for (number, entry) in read("v2/journal.txt").lines().filter_map(|line| line.split_once(' ')) {
        store.append(&claim, number.parse().unwrap(), &hex::decode(entry).unwrap()).await.unwrap();
    }
    store.suspend(&claim).await.unwrap();
    let work = async || {
        let saved = step("saved", async |_| Ok::<_, Failure>(String::new())).await?;
        assert_eq!(saved, claim.id.step_key(&claim.fingerprint, "saved"));
        assert!(matches!(refusal(effects.step("large").await), Error::Codec(_)));
        assert!(matches!(refusal(effects.step("begun").await), Error::OutcomeUnknown));
        effects.step("failed").await
    };
    Once::builder().store(store).build().unwrap().operation("checkout").execute("key-1", &(), work).await.unwrap();
    assert_eq!(effects.all(), ["failed"]);
}

#[tokio::test]
#[ignore = "needs a server: run scripts/test-all"]
async fn redis_keys() {
    let (server, claim) = (Server::start(Kind::Redis).await, fixed_claim());
    let (store, key) = (RedisStore::connect(&server.url()).await.unwrap(), format!("once:{}", claim.id));
    store.claim(&claim).await.unwrap();
    store.append(&claim, 7, b"entry").await.unwrap();
    store.suspend(&claim).await.unwrap();
    let mut text = String::new();
    for command in [format!("GET {key}"), format!("HMGET once:{{{key}}} owner 7")] {
        writeln!(text, "{command}\n{}", server.tell_redis(&command).await.concat().escape_debug()).unwrap();
    }
    assert_golden("v2/redis.txt", &text);
}
