//! Transfers between accounts, each in one `transaction`.

mod audit;
pub mod server;

use once_tests::{Kind, Server, Sql};

use self::server::Transfer;
use crate::{Arguments, kills};

/// Returns whether the findings are as expected.
pub async fn run(arguments: &Arguments) -> anyhow::Result<bool> {
    let mut database = Server::start(Kind::Postgres).await;
    Sql::connect(&database.url()).await.run(&server::schema()).await;
    let history = kills::run(arguments, &mut database, &[], Transfer::draw).await?.answered;
    let findings = audit::audit(&database.url(), &history).await?;
    println!("{findings:#?}");
    Ok(if arguments.without_transaction { findings.duplicated > 0 } else { findings == audit::Findings::default() })
}
