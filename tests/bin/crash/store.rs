//! The stores that a run can be given.

use once_tests::{Kind, Server};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Store {
    Postgres,
    Mysql,
    Sqlite,
    Redis,
    Cluster,
}

impl Store {
    pub async fn start(self) -> Server {
        let kind = match self {
            Self::Postgres => Kind::Postgres,
            Self::Mysql => Kind::MySql,
            Self::Sqlite => Kind::Sqlite,
            Self::Redis => Kind::Redis,
            Self::Cluster => Kind::Cluster,
        };
        Server::start(kind).await
    }
}
