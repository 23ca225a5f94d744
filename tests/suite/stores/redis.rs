//! What is particular to Redis.

use once::store::{Listing, RedisStore, Store};
use once::{Error, Namespace, OnInterrupt, Once, RecordId};
use once_tests::{Kind, Opened, Proxy, Server, Work, eventually, on_stores};
use redis::FromRedisValue;
use redis::aio::MultiplexedConnection;

use crate::millis;

on_stores! {
    renewals_go_on_when_the_server_takes_no_new_connection: redis;
    a_record_that_the_server_never_takes_becomes_not_replayable: redis;
    a_refused_handshake_does_not_outlast_its_cause: redis;
    prefixes_and_databases_keep_keys_apart: redis;
    a_replay_takes_one_command_and_writes_nothing: redis;
    a_replica_answers_no_replay: redis;
    callers_that_share_a_pipeline_each_get_their_own_answer: redis;
    a_plain_connection_to_a_cluster_runs_replays_and_lists: cluster;
    a_full_server_refuses_new_keys_before_they_run: redis;
    a_failover_while_work_runs_gives_one_run: redis;
    a_request_is_served_after_the_server_closed_an_idle_connection: redis;
    work_that_ends_while_the_server_is_full_is_recorded: redis, cluster;
    a_server_that_evicts_is_refused_unless_that_is_allowed: redis;
    one_evicting_node_refuses_calls_on_any_connection_until_it_is_fixed: redis, cluster;
    a_prefix_with_a_stray_brace_is_refused: redis;
    a_key_without_steps_is_unaffected_while_its_slot_migrates: cluster;
    check_looks_at_every_primary: cluster;
    check_says_what_it_could_not_see: redis, cluster;
}

pub(super) async fn connect(port: u16) -> MultiplexedConnection {
    let client = redis::Client::open(format!("redis://127.0.0.1:{port}")).unwrap();
    let config = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

/// Sends a command, split at its spaces, to one node.
pub(super) async fn tell<T: FromRedisValue>(port: u16, command: &str) -> T {
    let words: Vec<_> = command.split(' ').collect();
    redis::cmd(words[0]).arg(&words[1..]).query_async(&mut connect(port).await).await.unwrap()
}

/// How often the nodes have run the commands whose names start with `name`, in scripts too, since `CONFIG RESETSTAT`.
pub(super) async fn calls(server: &Server, name: &str) -> usize {
    let mut calls = 0;
    for &port in server.ports() {
        let stats: String = tell(port, "INFO commandstats").await;
        for line in stats.lines().filter(|line| line.starts_with(&format!("cmdstat_{name}"))) {
            calls += line.split(['=', ',']).nth(1).unwrap().parse::<usize>().unwrap();
        }
    }
    calls
}

async fn call(store: RedisStore, key: &str, work: &Work) -> Result<usize, Error> {
    Once::builder().store(store).build()?.operation("op").execute(key, &(), async || Ok(work.run().await)).await
}

async fn prefixes_and_databases_keep_keys_apart(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    for (database, prefix, run) in [("", "a b:", 1), ("", "c:", 2), ("/3", "c:", 3), ("/0", "a b:", 1)] {
        let store = RedisStore::connect(&(server.url() + database)).await.unwrap().prefix(prefix);
        assert_eq!(call(store, "k", &work).await.unwrap(), run);
    }
    let own = redis::Client::open(server.url()).unwrap().get_multiplexed_async_connection().await.unwrap();
    let once = Once::builder().store(RedisStore::new(own).prefix("c:")).build().unwrap();
    assert_eq!(once.operation("op").execute("k", &(), async || Ok::<_, Error>(0)).await.unwrap(), 2);
}

async fn a_replay_takes_one_command_and_writes_nothing(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let store = RedisStore::connect(&server.url()).await.unwrap();
    call(store.clone(), "k", &work).await.unwrap();
    let changes = async || {
        let info = server.tell_redis("INFO persistence").await.concat();
        info.lines().find(|line| line.starts_with("rdb_changes_since_last_save")).unwrap().to_owned()
    };
    let before = changes().await;
    server.tell_redis("CONFIG RESETSTAT").await;
    call(store.clone(), "k", &work).await.unwrap();
    assert_eq!((calls(&server, "set").await, calls(&server, "eval").await), (1, 0));
    assert_eq!((changes().await, work.runs()), (before, 1));
}

/// Its copy may be of a key that has since been forgotten.
async fn a_replica_answers_no_replay(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let store = RedisStore::connect(&server.url()).await.unwrap();
    call(store.clone(), "k", &work).await.unwrap();
    server.tell_redis(&format!("REPLICAOF 127.0.0.1 {}", server.ports()[0])).await;
    assert!(matches!(call(store.clone(), "k", &work).await, Err(Error::Store(_))));
    assert_eq!(work.runs(), 1);
}

async fn callers_that_share_a_pipeline_each_get_their_own_answer(kind: Kind) {
    let (server, work) = (Server::start_for_faults(kind).await, Work::default());
    let store = RedisStore::connect(&server.url()).await.unwrap();
    let operation = Once::builder().store(store).build().unwrap().operation("op");
    let call = async |key: usize| operation.execute(&key, &(), async || Ok::<_, Error>((key, work.run().await))).await;
    let call_all = async |keys| {
        let answers = futures_util::future::try_join_all((0..keys).map(call)).await.unwrap();
        assert!(answers.iter().map(|(key, _)| *key).eq(0..keys));
        assert_eq!(work.runs(), keys);
        answers
    };
    let first = call_all(200).await;
    // Pipelines now mix replays, new keys and scripts that the server has forgotten.
    server.tell_redis("SCRIPT FLUSH").await;
    assert_eq!(call_all(400).await[..200], first);
    server.proxies[0].lose_reply_to(RecordId::new(Namespace::Function("op"), None, "500").to_string().as_bytes());
    assert_eq!(call_all(600).await[..200], first);
    assert!(!server.proxies[0].is_armed());
}

async fn a_plain_connection_to_a_cluster_runs_replays_and_lists(_: Kind) {
    let (server, work) = (Server::start_cluster_of_one().await, Work::held());
    // Each way into the index finds out by itself that it is in another slot.
    for (run, on_interrupt) in [(1, OnInterrupt::Retry), (2, OnInterrupt::Hold)] {
        let store = RedisStore::connect(&server.url()).await.unwrap();
        let once = Once::builder().store(store.clone()).on_interrupt(on_interrupt).build().unwrap();
        let in_a_step = async || {
            once::step("first", async |_| Ok::<_, Error>(())).await?;
            Ok::<_, Error>(work.run().await)
        };
        let call = async || once.operation("op").execute(&run, &(), in_a_step).await.unwrap();
        let list = async {
            work.started(run).await;
            (store.unfinished(&Listing::default()).await.unwrap().keys.len(), work.open()).0
        };
        work.hold();
        assert_eq!(tokio::join!(call(), list), (run, 1));
        assert_eq!((call().await, work.runs()), (run, run));
    }
}

async fn a_full_server_refuses_new_keys_before_they_run(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let store = RedisStore::connect(&server.url()).await.unwrap();
    call(store.clone(), "old", &work).await.unwrap();
    server.tell_redis("CONFIG SET maxmemory 1").await;
    assert!(matches!(call(store.clone(), "new", &work).await, Err(Error::Store(_))));
    assert_eq!((call(store, "old", &work).await.unwrap(), work.runs()), (1, 1));
}

async fn renewals_go_on_when_the_server_takes_no_new_connection(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::held());
    let store = RedisStore::connect(&(server.url() + "/2")).await.unwrap();
    let once = Once::builder().store(store).lease(millis(900)).build().unwrap();
    // Connections that are already open stay signed in.
    server.tell_redis("CONFIG SET requirepass rotated").await;
    let operation = once.operation("op");
    let call = || operation.execute("k", &(), async || Ok::<_, Error>(work.run().await));
    let retry = async {
        tokio::time::sleep(millis(2000)).await;
        operation.execute("k", &(), async || Ok::<_, Error>(0)).await
    };
    tokio::select! {
        _ = call() => panic!("the work is held"),
        retried = retry => assert!(matches!(retried, Err(Error::InProgress))),
    }
}

async fn a_record_that_the_server_never_takes_becomes_not_replayable(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    server.tell_redis("CONFIG SET proto-max-bulk-len 1mb").await;
    let once =
        Once::builder().store(RedisStore::connect(&server.url()).await.unwrap()).lease(millis(900)).build().unwrap();
    let (operation, large) = (once.operation("op"), async || Ok::<_, Error>(work.answer().await.repeat(1 << 18)));
    operation.execute("k", &(), large).await.unwrap();
    tokio::time::timeout(once_tests::PATIENCE, once.drain()).await.unwrap();
    assert!(matches!(operation.execute("k", &(), large).await, Err(Error::Codec(_))));
    assert_eq!(work.runs(), 1);
}

async fn a_refused_handshake_does_not_outlast_its_cause(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let store = RedisStore::connect(&(server.url() + "/2")).await.unwrap();
    server.tell_redis("CONFIG SET requirepass wrong\r\nCLIENT KILL TYPE normal").await;
    for _ in 0..3 {
        assert!(matches!(call(store.clone(), "k", &work).await, Err(Error::Store(_))));
    }
    server.tell_redis("AUTH wrong\r\nCONFIG SET requirepass \"\"").await;
    assert_eq!(eventually("the store has reconnected", async || call(store.clone(), "k", &work).await.ok()).await, 1);
}

async fn a_failover_while_work_runs_gives_one_run(kind: Kind) {
    // A demoted primary either has the key, or lacks it because it has not caught up.
    for old_has_key in [true, false] {
        let (old, new, work) = (Server::start(kind).await, Server::start(kind).await, Work::held());
        let follow = |primary: &Server| format!("REPLICAOF 127.0.0.1 {}", primary.address().port());
        old.tell_redis("CONFIG SET repl-diskless-sync-delay 0").await;
        new.tell_redis(&follow(&old)).await;
        let proxy = Proxy::to(old.address()).await;
        let (store, lease) = (RedisStore::connect(&format!("redis://{}", proxy.address)).await.unwrap(), millis(1200));
        let operation = Once::builder().store(store).lease(lease).build().unwrap().operation("op");
        let first = operation.execute("k", &(), async || Ok::<_, Error>(work.run().await));
        let direct = RedisStore::connect(&new.url()).await.unwrap();
        let fail_over = async {
            let has = async |server: &Server, command, text| server.tell_redis(command).await.concat().contains(text);
            let is_ready = async || has(&new, "DBSIZE", ":2").await && has(&old, "INFO commandstats", "pexpire").await;
            eventually("the key is replicated and renewed", async || is_ready().await.then_some(())).await;
            new.tell_redis("REPLICAOF NO ONE").await;
            let flush = if old_has_key { "" } else { "FLUSHALL\r\n" };
            old.tell_redis(&format!("{flush}{}", follow(&new))).await;
            proxy.redirect(new.address());
            tokio::time::sleep(lease * 2).await;
            let retry = call(direct.clone(), "k", &Work::default()).await;
            work.open();
            retry
        };
        let (first, retry) = tokio::join!(first, fail_over);
        assert!(matches!(retry, Err(Error::InProgress)), "{old_has_key}: {retry:?}");
        assert_eq!((first.unwrap(), call(direct, "k", &work).await.unwrap(), work.runs()), (1, 1, 1));
    }
}

async fn a_request_is_served_after_the_server_closed_an_idle_connection(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let store = RedisStore::connect(&server.url()).await.unwrap();
    let once = Once::builder().store(store).fail_open(true).build().unwrap();
    let (operation, close) = (once.operation("op"), || server.tell_redis("CLIENT KILL TYPE normal"));
    for _ in 0..3 {
        close().await;
        let slow = async || Ok::<_, Error>((close().await, work.run().await).1);
        assert_eq!(operation.execute("k", &(), slow).await.unwrap(), 1);
    }
    close().await;
    assert!(once.forget(RecordId::new(Namespace::Function("op"), None, "k")).await.unwrap());
}

async fn work_that_ends_while_the_server_is_full_is_recorded(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let operation = Opened::new(&server.url(), 1).await.builder().build().unwrap().operation("op");
    let fills = async || Ok::<_, Error>((server.tell_redis("CONFIG SET maxmemory 1").await, work.run().await).1);
    for _ in 0..2 {
        assert_eq!(operation.execute("k", &(), fills).await.unwrap(), 1);
    }
}

async fn a_server_that_evicts_is_refused_unless_that_is_allowed(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    for (settings, is_refused) in [
        ("maxmemory 0 maxmemory-policy allkeys-lru", false),
        ("maxmemory 100mb maxmemory-policy noeviction", false),
        ("maxmemory-policy volatile-lru", true),
        ("maxmemory-policy allkeys-lfu", true),
    ] {
        server.tell_redis(&format!("CONFIG SET {settings}")).await;
        let store = RedisStore::connect(&server.url()).await.unwrap();
        let error = Once::builder().store(store.clone()).build().err().map(|error| error.to_string());
        assert_eq!(error.is_some_and(|it| it.contains("noeviction") && it.contains("allow_eviction()")), is_refused);
        assert_eq!(call(store.allow_eviction(), "k", &work).await.unwrap(), 1);
    }
}

async fn one_evicting_node_refuses_calls_on_any_connection_until_it_is_fixed(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let mut node = connect(*server.ports().last().unwrap()).await;
    let settings = ["SET", "maxmemory", "100mb", "maxmemory-policy", "volatile-lru"];
    redis::cmd("CONFIG").arg(&settings).exec_async(&mut node).await.unwrap();
    let builder = match kind {
        Kind::Redis => Once::builder().store(RedisStore::new(node)),
        _ => Opened::new(&server.url(), 1).await.builder(),
    };
    let operation = builder.fail_open(true).build().unwrap().operation("op");
    let call = async || operation.execute("k", &(), async || Ok::<_, Error>(work.run().await)).await;
    assert!(matches!(call().await, Err(Error::Config(error)) if error.to_string().contains("allow_eviction()")));
    server.tell_redis("CONFIG SET maxmemory-policy noeviction").await;
    assert_eq!(eventually("it has asked again", async || call().await.ok()).await, 1);
}

async fn a_prefix_with_a_stray_brace_is_refused(kind: Kind) {
    let server = Server::start(kind).await;
    let store = RedisStore::connect(&server.url()).await.unwrap();
    for (prefix, is_refused) in [("a{", true), ("a}", true), ("{}a", true), ("}{", true), ("{a}:", false)] {
        let error = Once::builder().store(store.clone().prefix(prefix)).build().err();
        assert_eq!(error.is_some_and(|error| error.to_string().contains("hash tag")), is_refused, "{prefix}");
    }
}

async fn a_key_without_steps_is_unaffected_while_its_slot_migrates(kind: Kind) {
    let server = Server::start(kind).await;
    let once = Opened::new(&server.url(), 1).await.builder().store_timeout(millis(2000)).lease(millis(900));
    let (once, ports) = (once.build().unwrap(), server.ports());
    let operation = once.operation("op");
    for key in ["moves before its claim", "stays", "moves while it runs", "is taken over"] {
        let (id, work) = (RecordId::new(Namespace::Function("op"), None, key), Work::default());
        let slot: usize = tell(ports[0], &format!("CLUSTER KEYSLOT once:{id}")).await;
        let node = [5461, 10923].partition_point(|first| *first <= slot);
        let (from, to) = (ports[node], ports[(node + 1) % 3]);
        let migrate = async || {
            for (port, state, other) in [(to, "IMPORTING", from), (from, "MIGRATING", to)] {
                let other: String = tell(other, "CLUSTER MYID").await;
                tell::<()>(port, &format!("CLUSTER SETSLOT {slot} {state} {other}")).await;
            }
            if key != "stays" {
                tell::<()>(from, &format!("MIGRATE 127.0.0.1 {to} once:{id} 0 5000")).await;
            }
        };
        if key == "moves before its claim" {
            migrate().await;
            assert!(operation.execute(key, &(), async || Err::<usize, _>(Error::InProgress)).await.is_err());
        }
        if key == "is taken over" {
            let never_ends = operation.execute(key, &(), async || std::future::pending::<Result<usize, Error>>().await);
            assert!(tokio::time::timeout(millis(300), never_ends).await.is_err());
            once.drain().await;
        }
        let outlasts_its_lease = async || {
            migrate().await;
            tokio::time::sleep(millis(1500)).await;
            let retry = operation.execute(key, &(), async || Ok::<_, Error>(work.run().await)).await;
            assert!(matches!(retry, Err(Error::InProgress)), "{key}: {retry:?}");
            Ok::<_, Error>(work.run().await)
        };
        for _ in 0..2 {
            assert_eq!(operation.execute(key, &(), outlasts_its_lease).await.unwrap(), 1, "{key}");
        }
        assert!(once.forget(id).await.unwrap());
    }
    assert!(!server.tell_redis("INFO errorstats").await.concat().contains("TRYAGAIN"));
}

async fn findings(once: &Once) -> Vec<String> {
    once.check().await.unwrap().iter().map(ToString::to_string).collect()
}

async fn check_looks_at_every_primary(kind: Kind) {
    let server = Server::start(kind).await;
    let once = Opened::new(&server.url(), 1).await.builder().build().unwrap();
    let safe = "CONFIG SET appendonly yes appendfsync always maxmemory-policy noeviction";
    server.tell_redis(safe).await;
    assert_eq!(findings(&once).await, [""; 0]);
    for &port in server.ports() {
        for (risk, fix) in
            [("appendfsync everysec", "appendfsync always"), ("maxmemory-policy allkeys-lru", "noeviction")]
        {
            tell::<()>(port, &format!("CONFIG SET {risk}")).await;
            assert!(matches!(&findings(&once).await[..], [only] if only.contains(fix)), "{risk}");
            tell::<()>(port, safe).await;
        }
    }
}

async fn check_says_what_it_could_not_see(kind: Kind) {
    let server = Server::start(kind).await;
    let once = Opened::new(&server.url(), 1).await.builder().build().unwrap();
    server.tell_redis("CONFIG SET appendonly yes appendfsync always").await;
    for &port in server.ports() {
        for command in ["CONFIG", "INFO"] {
            tell::<()>(port, &format!("ACL SETUSER default -{command}")).await;
            let found = findings(&once).await;
            assert!(matches!(&found[..], [only] if only.starts_with(&format!("unchecked: `{command}"))), "{found:?}");
            tell::<()>(port, "ACL SETUSER default +@all").await;
        }
    }
}
