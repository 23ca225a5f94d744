//! Checkouts: an order, a charge and a mail, in three steps.

mod audit;
pub mod bank;
pub mod server;

use std::process::Command;

use futures_util::TryStreamExt;
use once_tests::{Kind, Opened, Process, Server, Sql, post};

use self::server::Cart;
use crate::{Arguments, kills};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Store {
    Postgres,
    Mysql,
    Sqlite,
    Redis,
    Cluster,
}

/// Returns whether the findings are as expected.
pub async fn run(arguments: &Arguments, store: Store) -> anyhow::Result<bool> {
    let mut server = Server::start(match store {
        Store::Postgres => Kind::Postgres,
        Store::Mysql => Kind::MySql,
        Store::Sqlite => Kind::Sqlite,
        Store::Redis => Kind::Redis,
        Store::Cluster => Kind::Cluster,
    })
    .await;
    let is_sql = !matches!(store, Store::Redis | Store::Cluster);
    if is_sql {
        Sql::connect(&server.url()).await.run("CREATE TABLE orders (id BIGINT, cart BIGINT)").await;
    }
    let (_bank, bank) = Process::serve(Command::new(std::env::current_exe()?).arg("--serve-bank"));
    let history = kills::run(arguments, &mut server, &["--bank", &bank.to_string()], Cart::draw).await?;

    let mut books: bank::Books = serde_json::from_slice(&post("/books").to(bank).await.body)?;
    if is_sql {
        books.orders =
            sqlx::query_as("SELECT id, cart FROM orders").fetch_all(&Sql::connect(&server.url()).await.0).await?;
    }
    let unfinished: Vec<_> = Opened::new(&server.url(), 1).await.builder().build()?.unfinished().try_collect().await?;
    let findings = audit::Findings { unfinished_keys: unfinished.len(), ..audit::audit(&books, &history)? };
    println!("{findings:#?}");
    Ok(if arguments.without_steps { findings.wrong_order_count > 0 } else { findings == audit::Findings::default() })
}
