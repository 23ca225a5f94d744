//! A server with a table of orders, and a connection that no store uses.

use once_rig::{Kind, Server, eventually};
use sqlx::{AssertSqlSafe, PgPool};

use crate::{App, Driver, Pool};

pub struct Database {
    observer: PgPool,
    pub server: Server,
}

impl Database {
    pub async fn start() -> Self {
        Self::on(Server::start(Kind::Postgres).await).await
    }

    pub async fn on(server: Server) -> Self {
        let database = Self { observer: PgPool::connect(&server.url()).await.unwrap(), server };
        database.run("CREATE TABLE orders (amount INTEGER NOT NULL)").await;
        database
    }

    pub async fn pool(&self, driver: Driver, size: u32) -> Pool {
        Pool::open(driver, &self.server.url(), size).await
    }

    pub async fn app(&self, driver: Driver, size: u32) -> App {
        App::new(self.pool(driver, size).await, |once| once).await
    }

    pub async fn run(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&self.observer).await.unwrap();
    }

    pub async fn number(&self, sql: &str) -> i64 {
        sqlx::query_scalar(AssertSqlSafe(sql)).persistent(false).fetch_one(&self.observer).await.unwrap()
    }

    /// The amounts of the committed orders, sorted.
    pub async fn orders(&self) -> Vec<i32> {
        let orders = sqlx::raw_sql("SELECT amount FROM orders ORDER BY 1").fetch_all(&self.observer).await.unwrap();
        orders.iter().map(|row| sqlx::Row::get(row, 0)).collect()
    }

    pub async fn records(&self) -> i64 {
        self.number("SELECT count(*) FROM once_records").await
    }

    pub async fn no_transaction_stays_open(&self) {
        let open = "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend' \
            AND state <> 'idle' AND pid <> pg_backend_pid()";
        eventually("no transaction is open", async || (self.number(open).await == 0).then_some(())).await;
    }
}
