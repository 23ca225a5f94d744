//! Two instances on one Redis, one of which has a wrong clock. That one is this test again, under libfaketime.

use std::env;
use std::path::PathBuf;
use std::time::{Duration, UNIX_EPOCH};

use once::store::{Change, Listed, Listing, State, Store, Write, Written};
use once::{Error, Namespace, Once, RecordId, step};
use once_tests::{Kind, Opened, Server, on_stores, with_store};
use redis::Cmd;

use super::redis::tell;
use super::redis_index::{FIRST, INDEX, SECOND, id, insert, renew, take_over};
use crate::HOUR;

on_stores! {
    due_times_and_ages_ignore_the_instances_clock: redis, cluster;
}

/// Set for the child process: the store's URL, and the server's time before any key was written.
const CHILD: &str = "ONCE_TEST_WRONG_CLOCK";

/// The numbers of the keys that one instance leaves.
#[derive(Clone, Copy)]
struct Keys {
    claimed: usize,
    renewed: usize,
    taken_over: usize,
    due_later: usize,
    suspended: &'static str,
}

const OF_PARENT: Keys = Keys { claimed: 0, renewed: 1, taken_over: 2, due_later: 3, suspended: "parent" };
const OF_CHILD: Keys = Keys { claimed: 4, renewed: 5, taken_over: 6, due_later: 7, suspended: "child" };

async fn due_times_and_ages_ignore_the_instances_clock(kind: Kind) {
    if let Ok(setting) = env::var(CHILD) {
        let (url, began) = setting.split_once(' ').unwrap();
        let instance = Instance::open(url).await;
        let error = UNIX_EPOCH.elapsed().unwrap().abs_diff(instance.server_time().await);
        assert!(error > Duration::from_secs(10), "libfaketime has no effect");
        instance.leave(OF_CHILD).await;
        return instance.verify(OF_PARENT, Duration::from_micros(began.parse().unwrap())).await;
    }
    let server = Server::start(kind).await;
    let instance = Instance::open(&server.url()).await;
    let test = format!("stores::redis_clocks::due_times_and_ages_ignore_the_instances_clock::{kind:?}").to_lowercase();
    for offset in ["+20", "-20", "+25h", "-25h"] {
        println!("offset {offset}");
        server.tell_redis("FLUSHALL").await;
        let began = instance.server_time().await;
        instance.leave(OF_PARENT).await;
        let child = tokio::process::Command::new(env::current_exe().unwrap())
            .args(["--include-ignored", "--exact", &test])
            .env(CHILD, format!("{} {}", server.url(), began.as_micros()))
            .env("LD_PRELOAD", libfaketime())
            .envs([("FAKETIME", offset), ("FAKETIME_DONT_FAKE_MONOTONIC", "1")])
            .output();
        let output = child.await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        instance.verify(OF_CHILD, began).await;
    }
}

/// The `faketime` program looks only under `/usr`, and an ordinary user has the package elsewhere.
fn libfaketime() -> PathBuf {
    let library = format!("../lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", env::consts::ARCH);
    let path = env::var_os("PATH").unwrap();
    let found = env::split_paths(&path).map(|directory| directory.join(&library)).find(|library| library.exists());
    found.expect("scripts/test-all installs faketime")
}

struct Instance {
    store: Opened,
    once: Once,
    url: String,
}

impl Instance {
    async fn open(url: &str) -> Self {
        let store = Opened::new(url, 1).await;
        Self { once: store.builder().build().unwrap(), store, url: url.into() }
    }

    async fn server_time(&self) -> Duration {
        let (seconds, micros) = tell(self.url.rsplit(':').next().unwrap().parse().unwrap(), "TIME").await;
        Duration::from_secs(seconds) + Duration::from_micros(micros)
    }

    async fn write(&self, key: usize, change: Change) -> Written {
        with_store!(self.store, |store| store.write(&[Write::new(id(key), change)]).await.unwrap().remove(0))
    }

    async fn list(&self, only_due: bool, max_overdue: Option<Duration>) -> Vec<Listed> {
        let mut listing = Listing::default();
        listing.only_due = only_due;
        listing.max_overdue = max_overdue;
        with_store!(self.store, |store| store.unfinished(&listing).await.unwrap().keys)
    }

    async fn index(&self) -> Vec<(String, f64)> {
        let range = Cmd::zrange_withscores(INDEX, 0, -1);
        match self.url.strip_prefix("cluster+") {
            Some(url) => range.query(&mut redis::cluster::ClusterClient::new([url]).unwrap().get_connection().unwrap()),
            None => range.query(&mut redis::Client::open(&*self.url).unwrap()),
        }
        .unwrap()
    }

    async fn leave(&self, keys: Keys) {
        // The scan of a first listing would write the scores again.
        with_store!(self.store, |store| drop(store.unfinished(&Listing::default()).await.unwrap()));
        for (key, change) in [
            (keys.claimed, insert(FIRST, Duration::ZERO)),
            (keys.renewed, insert(FIRST, HOUR)),
            (keys.renewed, renew(FIRST, Duration::ZERO)),
            (keys.taken_over, insert(FIRST, Duration::ZERO)),
            (keys.taken_over, take_over(Duration::ZERO)),
            (keys.due_later, insert(FIRST, HOUR)),
        ] {
            assert!(matches!(self.write(key, change).await, Written::Applied));
        }
        let fails_after_a_step = async || {
            step("charge", async |_| Ok::<_, Error>(())).await?;
            Err::<(), _>(Error::InProgress)
        };
        self.once.operation("op").execute(keys.suspended, &(), fails_after_a_step).await.unwrap_err();
        self.once.drain().await;
    }

    /// Checks the other instance's keys against two readings of the server's clock: `began`, and one taken now.
    async fn verify(&self, keys: Keys, began: Duration) {
        let suspended = RecordId::new(Namespace::Function("op"), None, keys.suspended);
        let state = self.once.inspect(suspended).await.unwrap().unwrap().state;
        assert!(matches!(state, State::Suspended(_)), "{state:?}");

        let due = self.list(true, Some(HOUR)).await;
        let not_due = self.list(false, Some(Duration::ZERO)).await;
        let later = id(keys.due_later);
        assert!(due.iter().all(|key| key.id != later) && not_due.iter().any(|key| key.id == later));
        let index = self.index().await;
        for key in [keys.claimed, keys.renewed, keys.taken_over] {
            let listed = due.iter().find(|listed| listed.id == id(key)).expect("a due key is listed");
            let stored = with_store!(self.store, |store| store.read(&id(key)).await.unwrap().unwrap());
            let mut found = vec![listed.found.clone().unwrap(), stored.found];
            let stranger = if key == keys.taken_over { FIRST } else { SECOND };
            for change in [insert(stranger, HOUR), renew(stranger, HOUR)] {
                let Written::Refused(Some(refusal)) = self.write(key, change).await else { panic!("not refused") };
                found.push(refusal);
            }
            let now = self.server_time().await;
            for age in found.iter().map(|found| found.age) {
                assert!(!age.is_zero() && age <= now - began, "{age:?}");
            }
            let (_, score) = index.iter().find(|(member, _)| member.starts_with(&id(key).to_string())).unwrap();
            assert!((began.as_millis()..=now.as_millis()).contains(&(*score as u128)), "{score} at {now:?}");
        }
    }
}
