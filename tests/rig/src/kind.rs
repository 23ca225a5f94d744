//! Which server a test starts, and which driver reaches it.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Redis,
    Cluster,
    Postgres,
    /// PostgreSQL behind PgBouncer in transaction mode.
    PgBouncer,
    MySql,
    Sqlite,
    /// PostgreSQL through SeaORM.
    SeaOrm,
    /// PostgreSQL through Diesel, on a deadpool pool.
    Diesel,
    /// PostgreSQL through Diesel, on a bb8 pool.
    DieselBb8,
    /// PostgreSQL through tokio-postgres.
    TokioPostgres,
}

impl Kind {
    /// The kind that has the same server, and the usual driver.
    pub fn server(self) -> Self {
        match self {
            Self::SeaOrm | Self::Diesel | Self::DieselBb8 | Self::TokioPostgres => Self::Postgres,
            _ => self,
        }
    }

    /// A URL names its driver, as in `diesel+postgres://`, so that it is all that another process needs.
    pub(crate) fn scheme_prefix(self) -> &'static str {
        match self {
            Self::SeaOrm => "sea-orm+",
            Self::Diesel => "diesel+",
            Self::DieselBb8 => "diesel-bb8+",
            Self::TokioPostgres => "tokio-postgres+",
            _ => "",
        }
    }
}
