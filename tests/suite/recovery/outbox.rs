//! `in_transaction`: a job is saved if and only if the application's transaction commits.

use std::time::Duration;

use once::recovery::Background;
use once::{BoxError, Error, Job, NewJob, Once, Status, idempotent, step_in_transaction};
use once_tests::{Ending, Kind, Opened, Server, Sql, Tx, Work, eventually, on_stores, with_sql, with_tx_type};

use crate::transactions::crashes::crash_test;

on_stores! {
    a_job_runs_once_if_its_transaction_commits_and_never_if_not: sqlite, postgres, pgbouncer, mysql, other_drivers;
    a_key_in_the_way_leaves_the_transaction_usable: sqlite, postgres, pgbouncer, mysql, other_drivers;
    a_job_commits_with_the_guarded_work_that_saves_it: sqlite, postgres, pgbouncer, mysql, other_drivers;
    a_job_whose_transaction_outlasts_every_search_is_found: sqlite, postgres, mysql;
    more_jobs_than_a_page_are_all_found: sqlite, postgres, mysql;
    an_open_transaction_does_not_hold_up_the_job_that_it_met: postgres, mysql;
    transactions_that_save_one_key_at_once_all_commit_and_it_runs_once: postgres, mysql;
    a_locked_job_holds_up_no_other: postgres, mysql;
    a_store_error_is_never_the_works_final_answer: postgres;
    an_expired_key_is_saved_again: sqlite, postgres, mysql;
    the_transaction_keeps_its_role_and_search_path: postgres, pgbouncer, other_drivers;
    what_is_missing_is_a_configuration_error_that_names_its_fix: postgres;
    random_kills_leave_one_receipt_for_each_committed_order: postgres;
    the_same_kills_lose_jobs_that_are_saved_after_the_commit: postgres;
}

/// An instance with a job that sends a mail for an order.
struct Mailroom {
    once: Once,
    mail: Background<String, usize>,
    work: Work,
    store: Opened,
    sql: Sql,
    server: Server,
}

impl Mailroom {
    async fn open(kind: Kind, connections: u32) -> Self {
        let server = Server::start(kind).await;
        let (store, sql) = (Opened::new(&server.url(), connections).await, Sql::connect(&server.url()).await);
        sql.run("CREATE TABLE orders (amount INTEGER NOT NULL)").await;
        let (once, work) = (store.builder().build().unwrap(), Work::default());
        let mail = register(&once, &work);
        Self { once, mail, work, store, sql, server }
    }

    fn job(&self, order: i32, text: &str) -> NewJob<usize> {
        self.mail.job(&order, text.to_owned())
    }

    async fn order(&self, order: i32, ending: Ending) -> Job<usize> {
        let work = async |tx: &mut Tx<'_, '_>| {
            tx.insert(order).await.unwrap();
            tx.save(self.job(order, "thanks")).await.unwrap()
        };
        self.store.transact(ending, work).await
    }

    async fn orders(&self) -> i64 {
        self.sql.number("SELECT COUNT(*) FROM orders").await
    }

    /// Waits until every key has a record, and gives the count of runs.
    async fn runs_in_all(&self) -> usize {
        let unfinished = "SELECT COUNT(*) FROM once_records WHERE record IS NULL";
        eventually("every job has run", async || (self.sql.number(unfinished).await == 0).then_some(())).await;
        self.work.runs()
    }
}

fn register(once: &Once, work: &Work) -> Background<String, usize> {
    let work = work.clone();
    let send = move |_: String| {
        let work = work.clone();
        async move { Ok::<_, Error>(work.run().await) }
    };
    let mail = once.operation("mail").background(send).unwrap();
    once.recovery().only(["mail"]).allow_loss().start().unwrap();
    mail
}

async fn a_job_runs_once_if_its_transaction_commits_and_never_if_not(kind: Kind) {
    // The transaction has the pool's only connection, from a cold start.
    let room = Mailroom::open(kind, 1).await;
    let rolled_back = room.order(1, Ending::Drop).await;
    let work = async |tx: &mut Tx<'_, '_>| {
        tx.insert(2).await.unwrap();
        let job = tx.save(room.job(2, "thanks")).await.unwrap();
        assert_eq!(job.status().await.unwrap(), Status::Unknown);
        job
    };
    let committed = room.store.transact(Ending::Commit, work).await;
    assert_eq!(committed.result().await.unwrap(), 1);
    assert!(matches!(rolled_back.result().await, Err(Error::NotFound("job"))));
    assert_eq!((room.orders().await, room.runs_in_all().await), (1, 1));
    assert_eq!(room.order(1, Ending::Commit).await.result().await.unwrap(), 2, "the key is free");
}

async fn a_key_in_the_way_leaves_the_transaction_usable(kind: Kind) {
    let room = Mailroom::open(kind, 2).await;
    let levels: &[&str] = match kind {
        Kind::Sqlite | Kind::MySql => &[""],
        _ => &["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"],
    };
    for (round, level) in (1..).zip(levels) {
        let [finished, late, own] = [0, 1, 2].map(|number| round * 10 + number);
        room.job(finished, "thanks").await.unwrap().result().await.unwrap();
        let work = async |tx: &mut Tx<'_, '_>| {
            if !level.is_empty() {
                tx.run(&format!("SET TRANSACTION ISOLATION LEVEL {level}")).await.unwrap();
            }
            tx.run("SELECT COUNT(*) FROM orders").await.unwrap();
            // This key is newer than the transaction's snapshot. SQLite has no second writer.
            if kind != Kind::Sqlite {
                room.job(late, "thanks").await.unwrap().result().await.unwrap();
            }
            for order in [finished, late, own, own] {
                tx.save(room.job(order, "thanks")).await.unwrap();
                let refusal = tx.save(room.job(order, "other")).await.unwrap_err();
                assert!(matches!(refusal, Error::Mismatch), "{level} {order}: {refusal:?}");
            }
            assert!(matches!(tx.save(room.job(0, &"x".repeat(1 << 20))).await, Err(Error::InputTooLarge)));
            tx.insert(own).await.unwrap();
        };
        room.store.transact(Ending::Commit, work).await;
        assert_eq!((room.orders().await, room.runs_in_all().await), (round.into(), 3 * round as usize), "{level}");
    }
}

async fn order_and_mail(
    mut tx: Tx<'_, '_>,
    mail: &Background<String, usize>,
    order: i32,
    fails: bool,
) -> Result<(), BoxError> {
    tx.insert(order).await?;
    tx.save(mail.job(&order, "thanks".into())).await?;
    if fails { Err("the card is declined".into()) } else { Ok(()) }
}

async fn a_job_commits_with_the_guarded_work_that_saves_it(kind: Kind) {
    let room = Mailroom::open(kind, 1).await;
    macro_rules! check {
        ($variant:ident, $tx:ty) => {{
            #[allow(non_snake_case, reason = "each function needs its own name")]
            #[idempotent(key = order, transaction = tx, skip(mail))]
            async fn $variant(
                tx: $tx,
                mail: &Background<String, usize>,
                order: i32,
                fails: bool,
            ) -> Result<(), BoxError> {
                order_and_mail(Tx::$variant(tx), mail, order, fails).await
            }
            for fails in [true, false, false] {
                assert_eq!(room.once.task_scope($variant(&room.mail, 1, fails)).await.is_err(), fails);
                assert_eq!((room.orders().await, room.runs_in_all().await), ((!fails).into(), (!fails).into()));
            }
        }};
    }
    with_tx_type!(room.store.kind(), check);

    #[idempotent(name = "order in steps", key = order, skip(mail))]
    async fn place_in_steps(mail: &Background<String, usize>, order: i32) -> Result<(), BoxError> {
        let fails = once::attempt().number() == 1;
        once::step("first", async |_| Ok::<_, BoxError>(())).await?;
        step_in_transaction("order", async |tx: &mut sqlx::PgConnection| {
            order_and_mail(Tx::Postgres(tx), mail, order, fails).await
        })
        .await
    }
    if room.store.kind() == Kind::Postgres {
        assert!(room.once.task_scope(place_in_steps(&room.mail, 2)).await.is_err());
        room.once.task_scope(place_in_steps(&room.mail, 2)).await.unwrap();
        assert_eq!((room.orders().await, room.runs_in_all().await), (2, 2));
    }
}

async fn a_job_whose_transaction_outlasts_every_search_is_found(kind: Kind) {
    let room = Mailroom::open(kind, 2).await;
    // Once a second job has run, the first search from the beginning is over.
    for order in 1..=2 {
        room.order(order, Ending::Commit).await.result().await.unwrap();
    }
    let work = async |tx: &mut Tx<'_, '_>| {
        let job = tx.save(room.job(3, "thanks")).await.unwrap();
        let an_hour_passes = "lease_until = lease_until - 3600000, started_at = started_at - 3600000";
        tx.run(&format!("UPDATE once_records SET {an_hour_passes} WHERE record IS NULL")).await.unwrap();
        job
    };
    let job = room.store.transact(Ending::Commit, work).await;
    // The review, which would find it too, comes only after a minute.
    assert_eq!(tokio::time::timeout(Duration::from_secs(30), job.result()).await.unwrap().unwrap(), 3);
}

async fn more_jobs_than_a_page_are_all_found(kind: Kind) {
    let room = Mailroom::open(kind, 2).await;
    room.work.hold();
    let work = async |tx: &mut Tx<'_, '_>| {
        for order in 0..1200 {
            tx.save(room.job(order, "thanks")).await.unwrap();
        }
    };
    room.store.transact(Ending::Commit, work).await;
    let in_the_outbox = "SELECT COUNT(*) FROM once_records WHERE lease_until < started_at";
    eventually("a backlog leaves the outbox", async || (room.sql.number(in_the_outbox).await == 0).then_some(())).await;
    room.work.open();
    assert_eq!(room.runs_in_all().await, 1200);
}

async fn an_open_transaction_does_not_hold_up_the_job_that_it_met(kind: Kind) {
    let room = Mailroom::open(kind, 2).await;
    room.work.hold();
    room.job(1, "thanks").await.unwrap();
    room.work.started(1).await;
    let work = async |tx: &mut Tx<'_, '_>| {
        let job = tx.save(room.job(1, "thanks")).await.unwrap();
        room.work.open();
        assert_eq!(room.runs_in_all().await, 1);
        assert_eq!(job.result().await.unwrap(), 1);
    };
    room.store.transact(Ending::Commit, work).await;
}

async fn transactions_that_save_one_key_at_once_all_commit_and_it_runs_once(kind: Kind) {
    let room = Mailroom::open(kind, 4).await;
    for order in 0..20 {
        futures_util::future::join_all((0..4).map(|_| room.order(order, Ending::Commit))).await;
    }
    assert_eq!((room.orders().await, room.runs_in_all().await), (80, 20));
}

async fn a_locked_job_holds_up_no_other(kind: Kind) {
    let room = Mailroom::open(kind, 2).await;
    room.once.shutdown().await;
    let locked = room.order(1, Ending::Commit).await;
    let work = async |tx: &mut Tx<'_, '_>| {
        let id = if kind == Kind::MySql { format!("X'{}'", locked.id()) } else { format!(r"'\x{}'", locked.id()) };
        tx.run(&format!("SELECT 1 FROM once_records WHERE id = {id} FOR UPDATE")).await.unwrap();
        room.order(2, Ending::Commit).await;
        // A wait for the locked row would outlast this test.
        let worker = room.store.builder().store_timeout(crate::HOUR).build().unwrap();
        let _mail = register(&worker, &room.work);
        let in_the_outbox = "SELECT COUNT(*) FROM once_records WHERE lease_until < started_at";
        eventually("the other job runs", async || (room.work.runs() == 1).then_some(())).await;
        assert_eq!(room.sql.number(in_the_outbox).await, 1);
    };
    room.store.transact(Ending::Commit, work).await;
    assert_eq!(room.runs_in_all().await, 2);
}

async fn a_store_error_is_never_the_works_final_answer(kind: Kind) {
    let room = Mailroom::open(kind, 2).await;
    let work = async |tx: &mut sqlx::PgConnection| room.job(1, "thanks").in_transaction(tx).await.map(drop);
    let operation = room.once.operation("order").store_err(|_: &Error| true);
    room.sql.run("ALTER TABLE once_records ADD CONSTRAINT no_jobs CHECK (input IS NULL)").await;
    assert!(matches!(operation.execute_in_transaction("k", &(), work).await, Err(Error::Store(_))));
    room.sql.run("ALTER TABLE once_records DROP CONSTRAINT no_jobs").await;
    operation.execute_in_transaction("k", &(), work).await.unwrap();
    assert_eq!(room.runs_in_all().await, 1);
}

async fn an_expired_key_is_saved_again(kind: Kind) {
    let room = Mailroom::open(kind, 2).await;
    assert_eq!(room.job(1, "other").await.unwrap().result().await.unwrap(), 1);
    room.sql.run("UPDATE once_records SET expires_at = 0").await;
    room.order(1, Ending::Drop).await;
    assert_eq!(room.order(1, Ending::Commit).await.result().await.unwrap(), 2);
}

async fn the_transaction_keeps_its_role_and_search_path(kind: Kind) {
    let room = Mailroom::open(kind, 1).await;
    room.sql
        .run(
            "CREATE ROLE tenant; CREATE SCHEMA shop AUTHORIZATION tenant; GRANT ALL ON orders TO tenant;
             INSERT INTO orders VALUES (7), (8); ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
             ALTER TABLE once_records ENABLE ROW LEVEL SECURITY; CREATE POLICY own ON orders TO tenant USING (amount = 7)",
        )
        .await;
    let work = async |tx: &mut Tx<'_, '_>| {
        tx.run("SET LOCAL ROLE tenant; SET LOCAL search_path = shop").await.unwrap();
        tx.save(room.job(1, "thanks")).await.unwrap();
        assert!(matches!(tx.save(room.job(1, "other")).await, Err(Error::Mismatch)));
        tx.run("DELETE FROM public.orders; CREATE TABLE after_the_job ()").await.unwrap();
    };
    room.store.transact(Ending::Commit, work).await;
    assert_eq!(room.sql.numbers("SELECT amount::bigint FROM orders").await, [8]);
    assert_eq!((room.sql.number("SELECT COUNT(*) FROM shop.after_the_job").await, room.runs_in_all().await), (0, 1));
}

async fn what_is_missing_is_a_configuration_error_that_names_its_fix(kind: Kind) {
    let room = Mailroom::open(kind, 1).await;
    let refusal = async |store: &Opened, job, first| {
        let work = async |tx: &mut Tx<'_, '_>| {
            tx.run(first).await.unwrap();
            tx.save(job).await
        };
        match store.transact(Ending::Drop, work).await {
            Err(Error::Config(error)) => error.to_string(),
            other => panic!("{other:?}"),
        }
    };
    let diesel = Opened::new(&room.server.url_for(Kind::Diesel), 1).await;
    assert!(refusal(&diesel, room.job(1, ""), "SELECT 1").await.contains("needs a store on Diesel"));
    let in_memory = register(&Once::builder().build().unwrap(), &room.work).job(&1, String::new());
    assert!(refusal(&room.store, in_memory, "SELECT 1").await.contains("needs a store on PostgreSQL"));
    room.sql.run("CREATE ROLE tenant; REVOKE USAGE ON SCHEMA public FROM PUBLIC").await;
    assert!(refusal(&room.store, room.job(1, ""), "SET LOCAL ROLE tenant").await.contains("USAGE"));
    room.sql.run("DROP FUNCTION once_records_save_job_v1").await;
    // The first call may not know yet that the function has gone.
    refusal(&room.store, room.job(1, ""), "SELECT 1").await;
    assert!(refusal(&room.store, room.job(1, ""), "SELECT 1").await.contains("`migrate()`"));
    with_sql!(&room.store, |store, _| store.migrate().await.unwrap());
    assert_eq!(room.order(1, Ending::Commit).await.result().await.unwrap(), 1);
}

async fn random_kills_leave_one_receipt_for_each_committed_order(_: Kind) {
    crash_test("--requests 200 --kills 50 --outbox");
}

async fn the_same_kills_lose_jobs_that_are_saved_after_the_commit(_: Kind) {
    crash_test("--requests 200 --kills 50 --outbox --after-commit");
}

#[tokio::test]
async fn a_sqlite_database_in_memory_needs_no_second_connection() {
    let pool = sqlx::pool::PoolOptions::new().max_connections(1).connect("sqlite::memory:").await.unwrap();
    let store = once::store::SqliteStore::new(pool.clone());
    store.migrate().await.unwrap();
    let work = Work::default();
    let mail = register(&Once::builder().store(store).build().unwrap(), &work);
    let mut tx = pool.begin().await.unwrap();
    mail.job(&1, "thanks".into()).in_transaction(&mut tx).await.unwrap();
    let job = mail.job(&1, "thanks".into()).in_transaction(&mut *tx).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!((job.result().await.unwrap(), work.runs()), (1, 1));
}
