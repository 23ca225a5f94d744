//! Redis under the manual's ACL rule, and under that rule less one command.

use std::time::Duration;

use futures_util::TryStreamExt;
use once::store::{RedisStore, Store, Write, Written};
use once::testing::check_store;
use once::{Error, Namespace, Once, RecordId, step};
use once_tests::{Kind, Opened, Server, Work, eventually, on_stores, with_store};
use redis::Value;

use super::redis::{calls, connect, tell};
use super::redis_index::{FIRST, id, insert, take_over};
use crate::{HOUR, millis};

on_stores! {
    the_manuals_rule_allows_all_that_the_store_does: redis, cluster;
    each_missing_command_is_named_before_any_work_runs: redis, cluster;
    advisory_commands_are_optional: redis, cluster;
    a_rule_for_another_prefix_is_refused: redis, cluster;
    one_nodes_rule_refuses_calls_until_it_is_fixed: redis, cluster;
    a_takeover_needs_every_command_too: redis, cluster;
    a_server_that_was_silent_at_first_is_asked_before_a_claim: redis;
    permissions_cost_no_command_for_each_call: redis, cluster;
}

const PREFIX: &str = "shop:once:";
/// What the manual says depends on the set-up. A Cluster's client checks its own, except `ASKING`.
const NOT_THE_STORES: [&str; 6] = ["info", "config|get", "select", "ping", "cluster|slots", "cluster|info"];

/// The manual's `ACL SETUSER` command, without the shell's quoting.
fn rule() -> String {
    let (_, rest) = include_str!("../../../docs/reference/stores.md").split_once("redis-cli ").unwrap();
    let (rule, _) = rest.split_once("```").unwrap();
    rule.replace(['\'', '\\'], "").split_whitespace().collect::<Vec<_>>().join(" ")
}

async fn tell_all(server: &Server, command: &str) {
    for &port in server.ports() {
        tell::<()>(port, command).await;
    }
}

async fn start(kind: Kind) -> Server {
    let server = Server::start(kind).await;
    tell_all(&server, &rule()).await;
    server
}

fn url(server: &Server) -> String {
    server.url().replace("//", "//shop:password@")
}

async fn open(url: &str, prefix: &str) -> Opened {
    match Opened::new(url, 1).await {
        Opened::Redis(store) => Opened::Redis(store.prefix(prefix)),
        Opened::Cluster(store) => Opened::Cluster(store.prefix(prefix)),
        _ => unreachable!(),
    }
}

/// An instance with `fail_open`, on a connection that the test has made.
async fn on_own_connection(server: &Server, kind: Kind, prefix: &str) -> Once {
    let builder = if kind == Kind::Redis {
        let mut connection = connect(server.ports()[0]).await;
        redis::cmd("AUTH").arg(&["shop", "password"]).exec_async(&mut connection).await.unwrap();
        Once::builder().store(RedisStore::new(connection).prefix(prefix)).store_timeout(once_tests::PATIENCE)
    } else {
        open(&url(server), prefix).await.builder()
    };
    builder.fail_open(true).build().unwrap()
}

async fn call(once: &Once, key: &str, work: &Work) -> Result<usize, Error> {
    once.operation("op").execute(key, &(), async || Ok(work.run().await)).await
}

async fn refusal(once: &Once) -> String {
    let work = Work::default();
    let result = call(once, "refused", &work).await;
    assert!(matches!(result, Err(Error::Config(_))) && work.runs() == 0, "{result:?}");
    result.unwrap_err().to_string()
}

async fn the_manuals_rule_allows_all_that_the_store_does(kind: Kind) {
    let server = start(kind).await;
    tell_all(&server, "CONFIG SET appendonly yes appendfsync always").await;
    let store = open(&(url(&server) + if kind == Kind::Redis { "/2" } else { "" }), PREFIX).await;
    assert_eq!(with_store!(store, |store| store.check().await.unwrap()), []);
    tell_all(&server, "CONFIG SET appendonly no").await;

    let once = store.builder().lease(millis(3000)).build().unwrap();
    let charge = Work::default();
    let mail = Work::held();
    let work = {
        let (charge, mail) = (charge.clone(), mail.clone());
        move |(): ()| {
            let (charge, mail) = (charge.clone(), mail.clone());
            async move {
                step("charge", async |_| Ok::<_, Error>(charge.run().await)).await?;
                if once::attempt().number() == 1 {
                    return Err(Error::InvalidScope);
                }
                step("mail", async |_| Ok::<_, Error>(mail.run().await)).await
            }
        }
    };
    let name = uuid::Uuid::new_v4().to_string();
    let job = once.operation(&name).recover(work).unwrap();
    once.recovery().only([&name]).start().unwrap();
    assert!(matches!(job.execute("k", ()).await, Err(Error::InvalidScope)));
    mail.started(1).await;
    tell_all(&server, "CONFIG RESETSTAT").await;
    let has_outlasted_its_lease = async || (calls(&server, "pexpire:").await >= 4).then_some(());
    eventually("the lease has been renewed", has_outlasted_its_lease).await;
    assert!(matches!(job.execute("k", ()).await, Err(Error::InProgress)));
    with_store!(store, |store| store.migrate().await.unwrap());
    assert_eq!(once.unfinished().try_collect::<Vec<_>>().await.unwrap().len(), 1);
    once.sweep().await.unwrap();
    mail.open();
    once.drain().await;
    for _ in 0..10 {
        assert_eq!(job.execute("k", ()).await.unwrap(), 1);
    }
    assert_eq!((charge.runs(), mail.runs()), (1, 1));
    assert!(once.forget(RecordId::new(Namespace::Function(&name), None, "k")).await.unwrap());
    once.shutdown().await;

    with_store!(store, |store| check_store(store).await.unwrap());
    for &port in server.ports() {
        // redis-rs names itself to the server, and ignores a refusal.
        let denials = tell::<Vec<Value>>(port, "ACL LOG 100").await.into_iter().map(|entry| format!("{entry:?}"));
        assert_eq!(denials.filter(|entry| !entry.contains("client|setinfo")).collect::<Vec<_>>(), [""; 0]);
    }
}

async fn each_missing_command_is_named_before_any_work_runs(kind: Kind) {
    let server = start(kind).await;
    let rule = rule();
    let is_needed =
        |command: &&str| !NOT_THE_STORES.contains(command) && (*command != "asking" || kind == Kind::Cluster);
    for command in rule.split(' ').filter_map(|word| word.strip_prefix('+')).filter(is_needed) {
        println!("without {command}");
        tell_all(&server, &format!("{rule} ~once:* -{command}")).await;
        let mut errors = vec![refusal(&on_own_connection(&server, kind, PREFIX).await).await];
        if kind == Kind::Redis {
            let store = RedisStore::connect(&url(&server)).await.unwrap();
            for store in [store.clone(), store.prefix(PREFIX).allow_eviction()] {
                errors.push(Once::builder().store(store).build().unwrap_err().to_string());
            }
        }
        let only_this = format!("may not run `{}` on", command.to_uppercase());
        assert!(errors.iter().all(|error| error.contains(&only_this)), "{errors:?}");
    }
    tell_all(&server, &format!("{rule} -setrange -pexpiretime -pexpireat")).await;
    let once = on_own_connection(&server, kind, PREFIX).await;
    let all_three = "`SETRANGE`, `PEXPIREAT`, `PEXPIRETIME`";
    assert!(refusal(&once).await.contains(all_three));
    let found = once.check().await.unwrap();
    assert!(found.iter().any(|finding| finding.code == "permissions" && finding.message.contains(all_three)));
}

async fn advisory_commands_are_optional(kind: Kind) {
    let server = start(kind).await;
    let of_a_cluster = if kind == Kind::Redis { " -asking -cluster -ping" } else { "" };
    tell_all(&server, &format!("ACL SETUSER shop -info -config -select{of_a_cluster}")).await;
    let once = open(&url(&server), PREFIX).await.builder().build().unwrap();
    let work = Work::default();
    for _ in 0..2 {
        assert_eq!(call(&once, "k", &work).await.unwrap(), 1);
    }
    assert!(once.check().await.unwrap().iter().all(|finding| finding.code == "unchecked"));
}

async fn a_rule_for_another_prefix_is_refused(kind: Kind) {
    let server = start(kind).await;
    assert!(refusal(&on_own_connection(&server, kind, "other:").await).await.contains("`other:`"));
    if kind == Kind::Redis {
        let error = open(&url(&server), "other:").await.builder().build().unwrap_err();
        assert!(error.to_string().contains("`other:`"), "{error}");
    }
}

async fn one_nodes_rule_refuses_calls_until_it_is_fixed(kind: Kind) {
    let server = start(kind).await;
    for &port in server.ports() {
        tell::<()>(port, "ACL SETUSER shop -setrange").await;
        let once = on_own_connection(&server, kind, PREFIX).await;
        assert!(refusal(&once).await.contains("`SETRANGE`"));
        tell::<()>(port, "ACL SETUSER shop +setrange").await;
        let work = Work::default();
        eventually("it has asked again", async || call(&once, &port.to_string(), &work).await.ok()).await;
        assert_eq!(work.runs(), 1);
    }
}

/// Recovery starts work with a takeover, and makes no claim first.
async fn a_takeover_needs_every_command_too(kind: Kind) {
    let server = start(kind).await;
    let write = async |change| {
        let store = open(&url(&server), PREFIX).await;
        with_store!(store, |store| store.write(&[Write::new(id(0), change)]).await.unwrap().remove(0))
    };
    assert!(matches!(write(insert(FIRST, Duration::ZERO)).await, Written::Applied));
    tell_all(&server, "ACL SETUSER shop -pexpire").await;
    let written = write(take_over(HOUR)).await;
    assert!(matches!(&written, Written::Failed(error) if error.to_string().contains("`PEXPIRE`")), "{written:?}");
}

async fn a_server_that_was_silent_at_first_is_asked_before_a_claim(kind: Kind) {
    let server = start(kind).await;
    tell_all(&server, "ACL SETUSER shop -setrange").await;
    let once = on_own_connection(&server, kind, PREFIX).await;
    // Longer than the store waits for its first answers.
    tell_all(&server, "CLIENT PAUSE 3000").await;
    assert!(refusal(&once).await.contains("`SETRANGE`"));
}

async fn permissions_cost_no_command_for_each_call(kind: Kind) {
    let server = start(kind).await;
    let once = on_own_connection(&server, kind, PREFIX).await;
    let work = Work::default();
    let call_with = async |keys: std::ops::Range<usize>| {
        for key in keys {
            call(&once, &key.to_string(), &work).await.unwrap();
        }
    };
    // The servers learn the scripts.
    call_with(0..50).await;
    tell_all(&server, "CONFIG RESETSTAT").await;
    call_with(50..100).await;
    // Only a completion is a script.
    assert_eq!((calls(&server, "evalsha").await, work.runs()), (50, 100));
    // Only a periodic check can have used this.
    assert!(calls(&server, "eval:").await < 10);
}
