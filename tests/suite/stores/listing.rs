//! What a SQL store lists of its unfinished keys, and how much it reads for that.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use once::store::{Listed, Listing, SqliteStore, Store};
use once_tests::{Kind, Opened, Server, Sql, eventually, on_stores, with_sql};
use sqlx::Row;
use sqlx::sqlite::SqlitePoolOptions;

on_stores! {
    the_cost_of_a_listing_is_linear_in_its_keys: postgres, mysql, sqlite;
    keys_that_are_due_at_one_time_are_each_listed_once_with_or_without_the_index: postgres, mysql, sqlite;
    a_listing_starts_at_the_later_of_its_cursor_and_max_overdue: postgres, pgbouncer, mysql, sqlite;
    keys_beyond_max_overdue_are_not_read: postgres, mysql, sqlite;
    finished_keys_that_are_not_yet_vacuumed_are_not_read: postgres;
}

const MINUTE: i64 = 60_000;
const DAY: i64 = 24 * 60 * MINUTE;

struct Table {
    kind: Kind,
    store: Opened,
    sql: Sql,
    server: Server,
}

impl Table {
    async fn new(kind: Kind) -> Self {
        let server = Server::start(kind).await;
        let store = Opened::new(&server.url(), 1).await;
        let sql = Sql::connect(&server.url()).await;
        sql.run("CREATE TABLE digits (d INTEGER)").await;
        sql.run("INSERT INTO digits VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)").await;
        if kind == Kind::Postgres {
            sql.run("ALTER TABLE once_records SET (autovacuum_enabled = off)").await;
        }
        Self { kind, store, sql, server }
    }

    /// Adds a key for each `n`, which is below 100,000. `due_in` is an expression of `n`, in milliseconds.
    async fn add(&self, numbers: std::ops::Range<u32>, due_in: impl std::fmt::Display) {
        let bytes = |width| match self.kind {
            Kind::MySql => format!("LPAD(n, {width}, '0')"),
            Kind::Sqlite => format!("CAST(printf('%0{width}d', n) AS BLOB)"),
            _ => format!("lpad(n::text, {width}, '0')::bytea"),
        };
        let now = UNIX_EPOCH.elapsed().unwrap().as_millis();
        let all = "SELECT a.d + 10 * b.d + 100 * c.d + 1000 * d.d + 10000 * e.d AS n \
            FROM digits a, digits b, digits c, digits d, digits e";
        let insert = format!(
            "INSERT INTO once_records (id, fingerprint, owner, lease_until, expires_at) \
             SELECT {0}, {0}, {1}, {now} + {due_in}, {now} + {2} FROM ({all}) numbers WHERE n >= {3} AND n < {4} ORDER BY n",
            bytes(32),
            bytes(16),
            60 * DAY,
            numbers.start,
            numbers.end
        );
        // PostgreSQL reports what a session has read at the latest when it ends.
        let sql = Sql::connect(&self.measured_url()).await;
        sql.run(&insert).await;
        sql.0.close().await;
    }

    async fn list(&self, listing: &Listing) -> Vec<Listed> {
        with_sql!(self.store, |store, _| every_page(&store, listing).await)
    }

    /// The numbers of the listed keys, and their cost: pages on PostgreSQL, rows on MySQL and instructions on SQLite.
    async fn measure(&self, listing: &Listing) -> (Vec<u32>, i64) {
        if self.kind == Kind::Sqlite {
            return self.measure_sqlite(listing).await;
        }
        let before = self.reads().await;
        let keys = with_sql!(Opened::unmigrated(&self.measured_url(), 1).await, |store, pool| {
            let keys = every_page(&store, listing).await;
            pool.close().await;
            keys
        });
        (numbers(&keys), self.reads().await - before)
    }

    async fn measure_sqlite(&self, listing: &Listing) -> (Vec<u32>, i64) {
        let instructions = Arc::new(AtomicI64::new(0));
        let counter = instructions.clone();
        let options = SqlitePoolOptions::new().after_connect(move |connection, _| {
            let counter = counter.clone();
            Box::pin(async move {
                connection.lock_handle().await?.set_progress_handler(10, move || counter.fetch_add(10, Relaxed) >= 0);
                Ok(())
            })
        });
        let store = SqliteStore::new(options.connect(&self.server.url()).await.unwrap());
        (numbers(&every_page(&store, listing).await), instructions.load(Relaxed))
    }

    fn measured_url(&self) -> String {
        self.server.url() + if self.kind == Kind::Postgres { "?application_name=measured" } else { "" }
    }

    async fn reads(&self) -> i64 {
        if let Opened::MySql(_, pool) = &self.store {
            // MariaDB counts apart the index entries that it reads and rejects.
            let status = "SHOW GLOBAL STATUS \
                WHERE variable_name IN ('Handler_read_next', 'Handler_read_rnd_next', 'Handler_icp_attempts')";
            let rows = sqlx::raw_sql(status).fetch_all(pool).await.unwrap();
            return rows.iter().map(|row| row.get::<String, _>(1).parse::<i64>().unwrap()).sum();
        }
        let sessions = "SELECT COUNT(*) FROM pg_stat_activity WHERE application_name = 'measured'";
        eventually("the sessions have ended", async || (self.sql.number(sessions).await == 0).then_some(())).await;
        let pages = "heap_blks_hit + heap_blks_read + idx_blks_hit + idx_blks_read";
        self.sql.number(&format!("SELECT {pages} FROM pg_statio_user_tables WHERE relname = 'once_records'")).await
    }
}

async fn every_page(store: &impl Store, listing: &Listing) -> Vec<Listed> {
    let mut listing = listing.clone();
    let mut keys = Vec::new();
    loop {
        let page = store.unfinished(&listing).await.unwrap();
        keys.extend(page.keys);
        let Some(next) = page.next else { return keys };
        listing.cursor = next;
    }
}

fn numbers(keys: &[Listed]) -> Vec<u32> {
    keys.iter().map(|key| str::from_utf8(key.id.as_bytes()).unwrap().parse().unwrap()).collect()
}

fn listing(only_due: bool, max_overdue: Option<Duration>) -> Listing {
    let mut listing = Listing::default();
    listing.only_due = only_due;
    listing.max_overdue = max_overdue;
    listing
}

async fn the_cost_of_a_listing_is_linear_in_its_keys(kind: Kind) {
    let table = Table::new(kind).await;
    let due_in = format!("n - {DAY}");
    table.add(0..1000, &due_in).await;
    let (_, cost_of_a_thousand) = table.measure(&listing(true, None)).await;
    table.add(1000..40_000, &due_in).await;
    let (keys, cost) = table.measure(&listing(true, None)).await;
    assert!(keys.into_iter().eq(0..40_000));
    assert!(cost < 2 * 40 * cost_of_a_thousand, "{cost}, and {cost_of_a_thousand} for a thousand");
}

async fn keys_that_are_due_at_one_time_are_each_listed_once_with_or_without_the_index(kind: Kind) {
    let table = Table::new(kind).await;
    table.add(0..1800, format!("-(n % 3) - {DAY}")).await;
    let mut expected = Vec::from_iter(0..1800);
    expected.sort_by_key(|n| 2 - n % 3);
    assert_eq!(numbers(&table.list(&Listing::default()).await), expected);
    let on_table = if kind == Kind::MySql { "ON once_records" } else { "" };
    table.sql.run(&format!("DROP INDEX once_records_due {on_table}")).await;
    assert_eq!(numbers(&table.list(&Listing::default()).await), expected);
}

async fn a_listing_starts_at_the_later_of_its_cursor_and_max_overdue(kind: Kind) {
    let table = Table::new(kind).await;
    for (n, due_in) in (0..).zip([-2 * DAY, -DAY, -2 * MINUTE, -MINUTE, DAY, 30 * DAY]) {
        table.add(n..n + 1, due_in).await;
    }
    let all = table.list(&Listing::default()).await;
    assert_eq!(numbers(&all), [0, 1, 2, 3, 4, 5]);
    for (only_due, max_overdue, after, expected) in [
        (true, crate::HOUR, None, &[2, 3][..]),
        (true, crate::HOUR, Some(0), &[2, 3]),
        (true, crate::HOUR, Some(2), &[3]),
        (true, Duration::MAX, None, &[0, 1, 2, 3]),
        (false, crate::HOUR, None, &[2, 3, 4, 5]),
        (false, Duration::ZERO, None, &[4, 5]),
        (false, Duration::ZERO, Some(4), &[5]),
    ] {
        let mut listing = listing(only_due, Some(max_overdue));
        listing.cursor = after.map(|n: usize| all[n].cursor.clone()).unwrap_or_default();
        assert_eq!(numbers(&table.list(&listing).await), expected, "{listing:?}");
    }
}

async fn keys_beyond_max_overdue_are_not_read(kind: Kind) {
    let table = Table::new(kind).await;
    let recent = listing(true, Some(crate::HOUR));
    table.add(0..400, -MINUTE).await;
    let (expected, cost_alone) = table.measure(&recent).await;
    table.add(400..20_000, format!("n - {DAY}")).await;
    let (keys, cost) = table.measure(&recent).await;
    assert!(keys == expected && keys.len() == 400, "{} keys", keys.len());
    assert!(cost < 2 * cost_alone, "{cost}, and {cost_alone} without the old keys");
}

async fn finished_keys_that_are_not_yet_vacuumed_are_not_read(kind: Kind) {
    let table = Table::new(kind).await;
    table.add(1..100_000, format!("n - {DAY}")).await;
    let sql = Sql::connect(&table.measured_url()).await;
    sql.run("UPDATE once_records SET record = 'done'").await;
    sql.0.close().await;
    table.add(0..1, -MINUTE).await;
    let (keys, pages) = table.measure(&listing(true, Some(crate::HOUR))).await;
    assert!(keys == [0] && pages < 20, "{keys:?} from {pages} pages");
}
