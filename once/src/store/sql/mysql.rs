//! The dialect of MySQL and MariaDB.

use std::time::Duration;

use sqlx::mysql::{MySqlDatabaseError, MySqlTransactionManager};
use sqlx::{MySql, MySqlConnection, Row};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Begun, Dialect, Driver, MAX_RECORD, SAVEPOINT, driver, level, trusted};
use super::session::{bytes, failure};
use super::statements::Statements;
use crate::store::StoreError;
use crate::{Isolation, RecordId};

/// A record this small is sent without asking for `max_allowed_packet` first.
const ALWAYS_FITS: usize = 512 << 10;
/// Room in a packet for the statement's other parameters.
const PACKET_OVERHEAD: usize = 1024;

driver!(MySql);

impl Dialect for MySql {
    // `UNIX_TIMESTAMP(NOW())` would be an hour off while the session's zone repeats an hour.
    const NOW: &'static str = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(3)) DIV 1000)";
    const QUOTE: char = '`';
    // `INSERT IGNORE` would also turn other errors into warnings.
    const SKIP_DUPLICATE: &'static str = "";

    fn schema(table: &str) -> String {
        format!(
            "CREATE TABLE IF NOT EXISTS `{table}` (
    id BINARY(32) PRIMARY KEY,
    fingerprint BINARY(32) NOT NULL,
    owner BINARY(16) NOT NULL,
    lease_until BIGINT NOT NULL,
    expires_at BIGINT NOT NULL,
    record LONGBLOB,
    KEY `{table}_expires_at` (expires_at)
) ENGINE = InnoDB;
"
        )
    }

    async fn create(connection: &mut MySqlConnection, schema: String) -> sqlx::Result<()> {
        Self::execute(connection, trusted(schema), &[]).await.map(drop)
    }

    async fn check(connection: &mut MySqlConnection) -> Result<(), StoreError> {
        match sqlx::query_scalar("SELECT CAST(@@autocommit AS SIGNED)").fetch_one(connection).await.map_err(failure)? {
            0_i64 => {
                Err(StoreError::new("`autocommit` is off, so no record would be committed; turn it on for this pool"))
            }
            _ => Ok(()),
        }
    }

    fn is_read_only(error: &sqlx::Error) -> bool {
        // ER_OPTION_PREVENTS_STATEMENT, ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION, ER_READ_ONLY_MODE
        let error = error.as_database_error().and_then(|error| error.try_downcast_ref::<MySqlDatabaseError>());
        error.is_some_and(|error| [1290, 1792, 1836].contains(&error.number()))
    }

    fn sweep(table: &str, batch: &str) -> String {
        format!("DELETE FROM {table} WHERE {batch}")
    }

    async fn fits(connection: &mut MySqlConnection, len: usize) -> sqlx::Result<bool> {
        if len <= ALWAYS_FITS {
            return Ok(true);
        }
        // The server answers a larger packet by dropping the connection.
        let max: i64 = sqlx::query_scalar("SELECT CAST(@@max_allowed_packet AS SIGNED)").fetch_one(connection).await?;
        Ok(len <= MAX_RECORD && (len + PACKET_OVERHEAD) as i64 <= max)
    }

    async fn begin(
        connection: &mut MySqlConnection,
        statements: &Statements,
        id: Option<&RecordId>,
        isolation: Option<Isolation>,
        _: Duration,
    ) -> sqlx::Result<Begun> {
        let mut begun = Begun::KEYLESS;
        // The lookup comes before the transaction, in which it would fix the snapshot or lock a gap.
        if let Some(id) = id {
            let lookup = statements.lookup.inlined::<Self>(&[bytes(id.as_bytes())]);
            let sql = format!("SELECT GET_LOCK({}, 0); {lookup}", lock_name(statements, id));
            let rows = Self::fetch(connection, trusted(sql), &[]).await?;
            let locked = rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get::<Option<i64>, _>(0)? == Some(1);
            begun = Begun { locked, row: rows.get(1).map(Self::decode).transpose()? };
        }
        // A deadlock ends the whole transaction. With autocommit off, later writes still do not stand.
        let level = isolation.map(|isolation| format!("SET TRANSACTION {};", level(isolation))).unwrap_or_default();
        let begin = format!("SET autocommit = 0; {level} START TRANSACTION; {SAVEPOINT}");
        MySqlTransactionManager::begin(connection, Some(trusted(begin))).await?;
        Ok(begun)
    }

    async fn reset(
        connection: &mut MySqlConnection,
        statements: &Statements,
        id: Option<&RecordId>,
    ) -> sqlx::Result<()> {
        let unlock = id.map(|id| format!("; DO RELEASE_LOCK({})", lock_name(statements, id))).unwrap_or_default();
        Self::execute(connection, trusted(format!("SET autocommit = 1{unlock}")), &[]).await.map(drop)
    }
}

/// Lock names hold for the whole server, and have at most 64 characters.
fn lock_name(statements: &Statements, id: &RecordId) -> String {
    format!("SHA2(CONCAT(DATABASE(), '.{}.{id}'), 256)", statements.table)
}
