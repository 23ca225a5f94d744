//! What earlier releases stored opens after `migrate()`, even one that was interrupted or ran twice at once.

use futures_util::TryStreamExt;
use futures_util::future::join_all;
use once::store::State;
use once::{Error, Keyring, Namespace, OnInterrupt, RecordId, Resolution, step, step_at_most_once};
use once_tests::{Kind, Opened, Server, Sql, Work, eventually, on_stores, with_sql, with_store};

use super::golden::read;
use crate::steps::{Effects, Key, assert_misuse};

on_stores! {
    a_store_on_an_older_schema_names_migrate_and_runs_nothing: postgres, mysql, sqlite, other_drivers;
    a_migration_that_is_cut_at_any_message_goes_on: postgres, mysql;
    a_migration_blocks_no_writes_and_mends_an_index_that_was_left_invalid: postgres;
    an_instance_that_may_not_read_the_journal_refuses_and_changes_nothing: postgres;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers and the releases' source: run scripts/test-all"]
async fn each_key_of_each_release_opens_and_behaves() {
    for kind in [Kind::Redis, Kind::Cluster, Kind::Postgres, Kind::MySql, Kind::Sqlite] {
        for (release, has_steps) in [("4b71913", false), ("343db17", true), ("9c94ed4", true)] {
            println!("{release} on {kind:?}");
            opens_and_behaves(&Server::start(kind).await, release, has_steps).await;
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs servers and the releases' source: run scripts/test-all"]
async fn saved_inputs_of_format_3_are_recovered_and_that_release_leaves_todays() {
    for kind in [Kind::Redis, Kind::Cluster, Kind::Postgres, Kind::MySql, Kind::Sqlite] {
        let server = Server::start(kind).await;
        assert_eq!(run_release("9c94ed4", &[&server.url(), "recover"]), "effect old 1\neffect parked 2\n");
        let once = Opened::new(&server.url(), 2).await.builder().build().unwrap();
        let work = async |(key, cents): (String, u32)| match once::attempt().number() {
            1 => step("other", async |_| Err(Error::InvalidScope)).await,
            _ => Ok(format!("{} {key} {cents}", step("charge", async |_| Ok::<_, Error>("new".to_owned())).await?)),
        };
        let [job, last] = ["job", "last"].map(|name| once.operation(name).recover(work).unwrap());
        let recovery = once.recovery().only(["job", "last"]).manual().unwrap();
        eventually("the old key is due", async || (recovery.run_due().await.unwrap() == 1).then_some(())).await;
        assert_eq!(job.execute("old", ("old".into(), 1)).await.unwrap(), "old old 1 old 1");
        assert!(matches!(last.execute("parked", ("parked".into(), 2)).await, Err(Error::OutcomeUnknown)));

        // That release drops the fields that it does not know, so it must not take a key of today's.
        job.execute("new", ("new".into(), 3)).await.unwrap_err();
        once.retry(RecordId::new(Namespace::Function("job"), None, "new")).await.unwrap();
        assert_eq!(run_release("9c94ed4", &[&server.url(), "recover", "again"]), "");
        assert_eq!(recovery.run_due().await.unwrap(), 1);
        assert_eq!(job.execute("new", ("new".into(), 3)).await.unwrap(), "new new 3");
    }
}

/// Runs the release's program, and returns its effects.
fn run_release(release: &str, arguments: &[&str]) -> String {
    let directory = std::env::var("ONCE_TEST_RELEASES").expect("scripts/test-all builds the releases");
    let output =
        std::process::Command::new(format!("{directory}/debug/writer-{release}")).args(arguments).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

async fn opens_and_behaves(server: &Server, release: &str, has_steps: bool) {
    run_release(release, &[&server.url()]);
    // One after the other: SQLite refuses a second switch to WAL while the first is under way.
    let stores = [Opened::unmigrated(&server.url(), 2).await, Opened::unmigrated(&server.url(), 2).await];
    join_all(stores.iter().map(async |store| with_store!(store, |store| store.migrate().await.unwrap()))).await;
    let once = stores[0].builder().encryption(Keyring::read_only([7; 32])).build().unwrap();
    let (id, effects) = (|key| RecordId::new(Namespace::Function("work"), None, key), Effects::default());
    let call = async |key: &str, on_interrupt| {
        let work = async || {
            let effect = |name| effects.add(format!("{key} {name}")).map(|_| format!("new {name}"));
            Ok(step("charge", async |_| effect("charge")).await?
                + &step_at_most_once("mail", async |_| effect("mail")).await?)
        };
        let result: crate::steps::Outcome<String> =
            once.operation("work").on_interrupt(on_interrupt).execute(key, &(), work).await;
        result.unwrap_or_else(|error| format!("{error:?}"))
    };
    let state = async |key| once.inspect(id(key)).await.unwrap().unwrap().state;
    eventually("the lease has lapsed", async || {
        matches!(state("interrupted").await, State::Interrupted(_)).then_some(())
    })
    .await;
    let unfinished = &["held", "interrupted", "suspended", "sealed suspended"][..if has_steps { 4 } else { 2 }];
    let listed: Vec<_> = once.unfinished().map_ok(|key| key.id).try_collect().await.unwrap();
    assert!(listed.len() == unfinished.len() && unfinished.iter().all(|key| listed.contains(&id(key))));

    assert_eq!(call("completed", OnInterrupt::Retry).await, "old completed");
    assert_eq!(call("held", OnInterrupt::Hold).await, "Once(OutcomeUnknown)");
    once.resolve(id("held"), Resolution::value("settled")).await.unwrap();
    assert_eq!(call("held", OnInterrupt::Hold).await, "settled");
    if has_steps {
        assert_eq!(call("sealed completed", OnInterrupt::Retry).await, "old sealed completed");
        assert_eq!(call("resolved", OnInterrupt::Retry).await, "the operator's");
        once.replace_resolution(id("resolved"), Resolution::value("put right")).await.unwrap();
        assert_eq!(call("resolved", OnInterrupt::Retry).await, "put right");
        for (key, on_interrupt) in [
            ("interrupted", OnInterrupt::Retry),
            ("suspended", OnInterrupt::Hold),
            ("sealed suspended", OnInterrupt::Hold),
        ] {
            assert_eq!(call(key, on_interrupt).await, format!("old {key} chargeold {key} mail"));
        }
        assert!(effects.all().is_empty());
    } else {
        for key in ["interrupted", "interrupted", "suspended"] {
            assert_eq!(call(key, OnInterrupt::Retry).await, "new chargenew mail");
        }
        assert_eq!(effects.all().len(), 4);
    }

    // During a deploy or after a rollback, the release still starts, and runs none of these keys again.
    call("new completed", OnInterrupt::Retry).await;
    let retry_there = async || Ok::<_, Error>(run_release(release, &[&server.url(), "again"]));
    assert_eq!(once.operation("work").execute("new running", &(), retry_there).await.unwrap(), "");
}

/// Makes the tables of format 1 or 2.
async fn old_schema(server: &Server, kind: Kind, version: u8) -> Sql {
    let sql = Sql::connect(&server.url()).await;
    sql.run("DROP TABLE IF EXISTS once_records; DROP TABLE IF EXISTS once_records_journal").await;
    for version in 1..=version {
        sql.run(&read(&format!("v{version}/{:?}.sql", kind.server()).to_lowercase())).await;
    }
    sql
}

async fn a_store_on_an_older_schema_names_migrate_and_runs_nothing(kind: Kind) {
    let server = Server::start(kind).await;
    for version in [1, 2] {
        let (_, effects) = (old_schema(&server, kind, version).await, Effects::default());
        let key = Key::new(Opened::unmigrated(&server.url(), 2).await.builder().fail_open(true).build());
        assert_misuse(key.run(async { effects.add("early") }).await, &["migrate()"]);
        // Another instance migrates.
        Opened::new(&server.url(), 1).await;
        assert_eq!(key.run(effects.step("a")).await.unwrap(), 1);
    }
}

async fn a_migration_that_is_cut_at_any_message_goes_on(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let proxy = once_tests::Proxy::to(server.address()).await;
    let through_proxy = server.url().replace(&server.address().to_string(), &proxy.address.to_string());
    for message in 0.. {
        old_schema(&server, kind, 1).await.0.close().await;
        let cut = Opened::unmigrated(&through_proxy, 1).await;
        proxy.deliver_nth_late(message, std::time::Duration::ZERO);
        let result = with_sql!(cut, |store, _| store.migrate().await);
        let was_cut = !proxy.disarm();
        let store = Opened::new(&server.url(), 2).await;
        let once = store.builder().build().unwrap();
        let step = || step("a", async |_| Ok::<_, Error>(work.run().await));
        assert_eq!(once.operation("op").execute("k", &(), step).await.unwrap(), message + 1);
        let index = match kind {
            Kind::Postgres => "pg_index WHERE indexrelid = to_regclass('once_records_due') AND indisvalid",
            _ => "information_schema.statistics WHERE index_name = 'once_records_due' AND seq_in_index = 1",
        };
        let sql = Sql::connect(&server.url()).await;
        assert_eq!(sql.number(&format!("SELECT COUNT(*) FROM {index}")).await, 1, "cut at {message}");
        sql.0.close().await;
        for store in [cut, store] {
            with_sql!(store, |_, pool| pool.close().await);
        }
        if !was_cut {
            return assert!(result.is_ok() && message > 10, "{result:?} after {message} messages");
        }
    }
}

async fn a_migration_blocks_no_writes_and_mends_an_index_that_was_left_invalid(kind: Kind) {
    let (server, work) = (Server::start(kind).await, Work::default());
    let (store, sql) = (Opened::new(&server.url(), 2).await, Sql::connect(&server.url()).await);
    sql.run("DROP INDEX once_records_due").await;
    // The index cannot be finished while this transaction is open.
    let mut writer = sql.0.begin().await.unwrap();
    sqlx::raw_sql("DELETE FROM once_records").execute(&mut *writer).await.unwrap();
    let builders = "FROM pg_stat_activity WHERE query LIKE 'CREATE INDEX%' AND wait_event_type = 'Lock'";
    let meanwhile = async {
        eventually("it is building", async || {
            (sql.number(&format!("SELECT COUNT(*) {builders}")).await == 1).then_some(())
        })
        .await;
        let operation = store.builder().build().unwrap().operation("op");
        operation.execute("k", &(), async || Ok::<_, Error>(work.run().await)).await.unwrap();
        sql.run(&format!("SELECT pg_terminate_backend(pid, 5000) {builders}")).await;
    };
    let migrate = async || with_sql!(store, |store, _| store.migrate().await);
    assert!(tokio::join!(migrate(), meanwhile).0.is_err() && work.runs() == 1);
    writer.rollback().await.unwrap();
    let invalid = async || sql.number("SELECT COUNT(*) FROM pg_index WHERE NOT indisvalid").await;
    assert_eq!(invalid().await, 1);
    assert!(join_all([migrate(), migrate(), migrate()]).await.iter().all(Result::is_ok));
    assert_eq!(invalid().await, 0);
}

async fn an_instance_that_may_not_read_the_journal_refuses_and_changes_nothing(kind: Kind) {
    let (server, effects) = (Server::start(kind).await, Effects::default());
    let (key, sql) =
        (Key::new(Opened::new(&server.url(), 2).await.builder().build()), Sql::connect(&server.url()).await);
    key.fail_after(effects.at_most_once("mail")).await;
    sql.run("CREATE ROLE app; GRANT ALL ON once_records, once_records_journal TO app").await;
    let as_app = async || key.on(Opened::unmigrated(&(server.url() + "?options[role]=app"), 1).await.builder().build());
    // One instance has seen the table before it loses the right, and one starts afterwards.
    let warm = as_app().await;
    let before = warm.once.inspect(key.id).await.unwrap();
    sql.run("REVOKE SELECT ON once_records_journal FROM app").await;
    for instance in [warm, as_app().await] {
        assert_misuse(instance.run(effects.at_most_once("mail")).await, &["once_records_journal", "grant"]);
        instance.once.drain().await;
        assert_eq!(key.once.inspect(key.id).await.unwrap(), before);
    }
    assert_eq!((key.run(effects.at_most_once("mail")).await.unwrap(), effects.all().len()), (1, 1));
}
