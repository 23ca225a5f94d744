//! What is particular to Redis.

use once::store::RedisStore;
use once::{Error, Namespace, Once, RecordId};
use once_tests::{Kind, Opened, Proxy, Server, Work, eventually, on_stores};

use crate::millis;

on_stores! {
    renewals_go_on_when_the_server_takes_no_new_connection: redis;
    a_record_that_the_server_never_takes_becomes_not_replayable: redis;
    a_refused_handshake_does_not_outlast_its_cause: redis;
    prefixes_and_databases_keep_keys_apart: redis;
    a_claim_and_a_replay_are_one_command_each: redis;
    a_full_server_refuses_new_keys_before_they_run: redis;
    a_failover_while_work_runs_gives_one_run: redis;
    a_request_is_served_after_the_server_closed_an_idle_connection: redis;
    work_that_ends_while_the_server_is_full_is_recorded: redis, cluster;
    a_server_that_evicts_is_refused_unless_that_is_allowed: redis;
    one_evicting_node_refuses_calls_on_any_connection_until_it_is_fixed: redis, cluster;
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

async fn a_claim_and_a_replay_are_one_command_each(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let store = RedisStore::connect(&server.url()).await.unwrap();
    call(store.clone(), "loads the script", &work).await.unwrap();
    server.tell_redis("CONFIG RESETSTAT").await;
    for _ in 0..2 {
        call(store.clone(), "k", &work).await.unwrap();
    }
    // The third `SET` is within the one script, which completes.
    let stats = server.tell_redis("INFO commandstats").await.concat();
    assert!(stats.contains("cmdstat_set:calls=3,") && stats.contains("cmdstat_evalsha:calls=1,"), "{stats}");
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
            let is_ready = async || has(&new, "DBSIZE", ":1").await && has(&old, "INFO commandstats", "pexpire").await;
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
    let connect = async |port| {
        let client = redis::Client::open(format!("redis://127.0.0.1:{port}")).unwrap();
        client.get_multiplexed_async_connection().await.unwrap()
    };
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
