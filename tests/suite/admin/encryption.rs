//! Sealed records and journals.

use std::fmt::Write;

use once::store::{MemoryStore, Store};
use once::{Error, Fingerprint, Keyring, Namespace, Once, RecordId, Resolution, step};
use once_tests::{Front, Kind, Opened, Planted, Server, Sql, on_stores, post};
use sqlx::Row;

use super::listed;
use crate::steps::{Effects, Key, Outcome, refusal};

const KEY: [u8; 32] = [7; 32];
const OTHER_KEY: [u8; 32] = [8; 32];

on_stores! {
    a_dump_holds_no_response_or_value: redis, cluster, postgres, mysql, sqlite;
}

/// Every value in the store.
async fn dump(server: &Server) -> Vec<u8> {
    let mut dump = Vec::new();
    if server.url().contains("redis://") {
        for port in server.ports() {
            let client = redis::Client::open(format!("redis://127.0.0.1:{port}")).unwrap();
            let mut connection = client.get_multiplexed_async_connection().await.unwrap();
            for key in redis::cmd("KEYS").arg("*").query_async::<Vec<String>>(&mut connection).await.unwrap() {
                let read = if key.contains('{') { "HVALS" } else { "MGET" };
                dump.extend(
                    redis::cmd(read).arg(key).query_async::<Vec<Vec<u8>>>(&mut connection).await.unwrap().concat(),
                );
            }
        }
        return dump;
    }
    let select =
        "SELECT record FROM once_records WHERE record IS NOT NULL UNION ALL SELECT entry FROM once_records_journal";
    let rows = sqlx::query(select).fetch_all(&Sql::connect(&server.url()).await.0).await.unwrap();
    rows.iter().flat_map(|row| row.get::<Vec<u8>, _>(0)).collect()
}

async fn a_dump_holds_no_response_or_value(kind: Kind) {
    let server = Server::start(kind).await;
    let store = Opened::new(&server.url(), 2).await;
    for (secret, keyring, expected) in
        [("sealed-secret", Keyring::new(KEY), 0), ("plain-secret", Keyring::read_only(KEY), 5)]
    {
        let builder = || store.builder().encryption(keyring.clone());
        let app = Front::Attribute.scripted(builder(), move |_, _| async move { secret });
        post("/").key(secret).to(&app).await.assert_ran(secret);
        post("/").key(secret).to(&app).await.assert_replay(secret);

        let [suspended, resolved] = [(); 2].map(|()| Key::new(builder().build()));
        for key in [&suspended, &resolved] {
            key.fail_after(async { step(secret, async |_| Ok(secret.to_owned())).await.map(|_| 0) }).await;
        }
        suspended.once.resolve_step(suspended.id, secret, Resolution::value(&1)).await.unwrap();
        resolved.once.resolve(resolved.id, Resolution::value(secret)).await.unwrap();
        assert_eq!(listed(&suspended.once, suspended.id).await.unwrap().steps[0].name, secret);

        let found = dump(&server).await.windows(secret.len()).filter(|window| *window == secret.as_bytes()).count();
        assert_eq!(found, expected, "{secret}");
    }
}

#[tokio::test]
async fn a_transaction_and_a_transactional_step_are_sealed_too() {
    let server = Server::start(Kind::Sqlite).await;
    let key = Key::new(Opened::new(&server.url(), 1).await.builder().encryption(Keyring::new(KEY)).build());
    let (operation, effects) = (key.operation(), Effects::default());
    let secret = async |_: &mut sqlx::SqliteConnection| effects.add("run").map(|_| "secret".to_owned());
    for _ in 0..2 {
        assert_eq!(operation.execute_in_transaction("k", &(), secret).await.unwrap(), "secret");
        key.fail_after(async { once::step_in_transaction("a", secret).await.map(|_| 0) }).await;
    }
    assert!(effects.all().len() == 2 && !String::from_utf8_lossy(&dump(&server).await).contains("secret"));
}

fn key_on(store: &MemoryStore, keyring: Keyring) -> Key {
    Key::new(Once::builder().store(store.clone()).encryption(keyring).build())
}

/// Gives a key this record, or these journal entries.
async fn plant(store: &MemoryStore, id: RecordId, record: Option<&[u8]>, entries: &[(u32, &[u8])]) {
    let key = Planted::new(id, Fingerprint::of_value(&0).unwrap());
    match record {
        Some(record) => key.completed(store, record).await,
        None => key.suspended(store, entries).await,
    };
}

async fn record_of(store: &MemoryStore, id: RecordId) -> Vec<u8> {
    store.read(&id).await.unwrap().unwrap().found.record.unwrap().into()
}

#[tokio::test]
async fn moved_cut_or_changed_bytes_are_unreadable_and_nothing_runs() {
    let (store, effects) = (MemoryStore::new(), Effects::default());
    let [key, other] = [(); 2].map(|()| key_on(&store, Keyring::new(KEY)));
    key.fail_after(effects.step("a")).await;
    let entry = store.read(&key.id).await.unwrap().unwrap().journal.remove(0).1;
    key.run(effects.step("a")).await.unwrap();
    let record = record_of(&store, key.id).await;
    let assert_refused = async |key: &Key, record: Option<&[u8]>, entries: &[(u32, &[u8])]| {
        plant(&store, key.id, record, entries).await;
        assert!(matches!(refusal(key.run(effects.step("a")).await), Error::RecordUnreadable));
    };
    assert_refused(&other, Some(&record), &[]).await;
    assert_refused(&other, None, &[(0, &entry)]).await;
    assert_refused(&key, None, &[(1, &entry)]).await;
    assert_refused(&key, Some(&entry), &[]).await;
    for at in 0..record.len() {
        assert_refused(&key, Some(&record[..at]), &[]).await;
        assert_refused(&key, Some(&[&record[..at], &[record[at] ^ 3], &record[at + 1..]].concat()), &[]).await;
    }
    assert_eq!(effects.all(), ["a"]);
}

#[tokio::test]
async fn each_deploy_of_a_rotation_reads_its_neighbours_and_a_missing_key_runs_nothing() {
    let (store, effects) = (MemoryStore::new(), Effects::default());
    let deploys = [
        Keyring::read_only(KEY),
        Keyring::new(KEY),
        Keyring::new(KEY).also_read(OTHER_KEY),
        Keyring::new(OTHER_KEY).also_read(KEY),
    ];
    for (writer, reader) in deploys.windows(2).flat_map(|pair| [(&pair[0], &pair[1]), (&pair[1], &pair[0])]) {
        let (key, effects) = (key_on(&store, writer.clone()), Effects::default());
        key.fail_after(effects.step("a")).await;
        key.on(Ok(key_on(&store, reader.clone()).once)).run(effects.step("a")).await.unwrap();
        assert_eq!((key.run(effects.step("a")).await.unwrap(), effects.all().len()), (1, 1));
    }
    let [done, suspended] = [(); 2].map(|()| key_on(&store, Keyring::new(KEY)));
    done.run(effects.step("a")).await.unwrap();
    suspended.fail_after(effects.step("a")).await;
    for once in [Ok(key_on(&store, Keyring::new(OTHER_KEY)).once), Once::builder().store(store.clone()).build()] {
        for key in [&done, &suspended] {
            assert!(matches!(refusal(key.on(once.clone()).run(effects.step("a")).await), Error::RecordUnreadable));
        }
        let once = once.unwrap();
        assert!(listed(&once, suspended.id).await.unwrap().is_unreadable);
        assert!(matches!(once.resolve(suspended.id, Resolution::value(&9)).await, Err(Error::RecordUnreadable)));
    }
    assert_eq!((suspended.run(effects.step("a")).await.unwrap(), effects.all().len()), (2, 2));
}

#[test]
fn debug_output_has_no_key() {
    let keyring = Keyring::new([171; 32]);
    let text = format!("{keyring:?} {:?}", Once::builder().encryption(keyring.clone()));
    assert!(text.contains("Keyring") && !text.contains("171") && !text.contains("abab"), "{text}");
}

#[tokio::test]
async fn the_envelope_is_pinned() {
    let (store, id) = (MemoryStore::new(), RecordId::new(Namespace::Function("checkout"), None, "key-1"));
    let operation = key_on(&store, Keyring::new(KEY)).operation();
    let run = async |value: usize| {
        let mut entries = Vec::new();
        let work = async {
            let result = step("a", async |_| Outcome::Ok(value)).await;
            entries = store.read(&id).await.unwrap().unwrap().journal;
            result
        };
        let result = operation.execute("key-1", &0, || work).await;
        (result.unwrap(), entries)
    };
    let (entry, mut written) = (run(5).await.1.remove(0).1, String::new());
    for sealed in [entry.to_vec(), record_of(&store, id).await] {
        writeln!(written, "{}", hex::encode(sealed)).unwrap();
    }
    // Nonces are random, so a new envelope shares only its head and its length with the pinned one.
    let golden = include_str!("../../golden/v2/sealed.txt");
    let shape = |text: &str| text.lines().map(|line| (line[..18].to_owned(), line.len())).collect::<Vec<_>>();
    assert!(shape(&written) == shape(golden) && written != golden, "this build gives:\n-----\n{written}-----");

    let pinned: Vec<_> = golden.lines().map(|line| hex::decode(line).unwrap()).collect();
    for (record, entries) in [(None, &[(0, &pinned[0][..])][..]), (Some(&pinned[1][..]), &[])] {
        plant(&store, id, record, entries).await;
        // The journal is old, so its key is parked.
        let retried = key_on(&store, Keyring::new(KEY)).once.retry(id).await;
        assert_eq!((retried.is_ok(), run(6).await.0), (record.is_none(), 5));
    }
}
