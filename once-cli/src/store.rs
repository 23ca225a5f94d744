//! From a URL to a `Once`.

use std::time::Duration;

use once::store::{RedisStore, SqlStore};
use once::{Keyring, Once, OnceBuilder};
use sqlx::pool::PoolOptions;
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{ConnectOptions, Connection};

use crate::arguments::StoreOptions;
use crate::failure::{Exit, Failure};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const STORE_TIMEOUT: Duration = Duration::from_secs(10);
/// The service's own `max_response` is not known here.
pub const MAX_RESPONSE: usize = 64 << 20;

/// Connects, and with `migrate` creates the tables that are missing.
pub async fn open(options: &StoreOptions, migrate: bool) -> Result<Once, Failure> {
    let url = options.url.as_deref().ok_or_else(|| Exit::Usage.because("name the store with --store or ONCE_STORE"))?;
    let mut builder = Once::builder().store_timeout(STORE_TIMEOUT).max_response(MAX_RESPONSE);
    if let Some(keyring) = keyring(options)? {
        builder = builder.encryption(keyring);
    }
    let scheme = url.split(':').next().unwrap_or_default();
    let is_redis = matches!(scheme, "redis" | "rediss" | "redis+unix" | "valkey" | "valkeys");
    if if is_redis { options.table.is_some() } else { options.prefix.is_some() } {
        return Err(Exit::Usage.because("--table is for SQL, and --prefix for Redis"));
    }
    // The library's bound on a database is private, so this cannot be a generic function.
    macro_rules! sql {
        ($database:ty, $connect_options:expr $(, $setting:ident($value:expr))?) => {{
            let connect_options: <<$database as sqlx::Database>::Connection as Connection>::Options = $connect_options;
            // A pool would try again until its timeout, and then hide the cause.
            let _ = reach(connect_options.connect()).await?.close().await;
            let mut store = SqlStore::<$database>::new(PoolOptions::new().connect_lazy_with(connect_options))$(.$setting($value))?;
            if let Some(table) = &options.table {
                store = store.table(table)?;
            }
            if migrate {
                store.migrate().await.map_err(|error| Failure::of_store("the migration failed", &error))?;
            }
            store
        }};
    }
    let builder = match scheme {
        _ if is_redis => with_redis(builder, url, options.prefix.as_deref().unwrap_or("once:"), migrate).await?,
        // Unprepared, so that it also works behind any pooler.
        "postgres" | "postgresql" => {
            builder.store(sql!(sqlx::Postgres, url.parse().map_err(malformed)?, prepared_statements(false)))
        }
        "mysql" | "mariadb" => builder.store(sql!(sqlx::MySql, url.parse().map_err(malformed)?)),
        "sqlite" => {
            let file: SqliteConnectOptions = url.parse().map_err(malformed)?;
            // Only `migrate` may create the file, and only if the URL asks for that with `mode=rwc`.
            builder.store(sql!(sqlx::Sqlite, if migrate { file } else { file.create_if_missing(false) }))
        }
        _ => {
            return Err(
                Exit::Usage.because("the store's URL must start with redis://, postgres://, mysql:// or sqlite:")
            );
        }
    };
    Ok(builder.build()?)
}

/// The settings that each connection has for itself, so that this program's say nothing of the service's.
pub fn unchecked(options: &StoreOptions) -> Option<&'static str> {
    match options.url.as_deref()?.split(':').next()? {
        "sqlite" => Some(
            "`synchronous`, and any `journal_mode` but WAL, are set for each connection; \
             call `Once::check` in the service to see its own",
        ),
        "postgres" | "postgresql" => Some(
            "`synchronous_commit` can differ for the service's role or connections; \
             call `Once::check` in the service to see its own",
        ),
        _ => None,
    }
}

/// It runs no work, and must be able to look at a server that evicts.
async fn with_redis(builder: OnceBuilder, url: &str, prefix: &str, migrate: bool) -> Result<OnceBuilder, Failure> {
    let client = redis::Client::open(url).map_err(malformed)?;
    let config = redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let mut connection = reach(client.get_multiplexed_async_connection_with_config(&config)).await?;
    let cluster: redis::RedisResult<String> = reach(async {
        redis::cmd("PING").exec_async(&mut connection).await?;
        redis::RedisResult::Ok(redis::cmd("CLUSTER").arg("INFO").query_async(&mut connection).await)
    })
    .await?;
    if cluster.is_err() {
        return with_redis_connection(builder, connection, prefix, migrate).await;
    }
    let cluster =
        redis::cluster::ClusterClient::builder([url]).response_timeout(STORE_TIMEOUT).build().map_err(malformed)?;
    with_redis_connection(builder, reach(cluster.get_async_connection()).await?, prefix, migrate).await
}

async fn with_redis_connection(
    builder: OnceBuilder,
    connection: impl redis::aio::ConnectionLike + Clone + Send + Sync + 'static,
    prefix: &str,
    migrate: bool,
) -> Result<OnceBuilder, Failure> {
    let store = RedisStore::new(connection).prefix(prefix).allow_eviction();
    if migrate {
        store.migrate().await.map_err(|error| Failure::of_store("the migration failed", &error))?;
    }
    Ok(builder.store(store))
}

async fn reach<T, E: std::error::Error + 'static>(connect: impl Future<Output = Result<T, E>>) -> Result<T, Failure> {
    const FAILED: &str = "cannot open the store";
    let connected = tokio::time::timeout(CONNECT_TIMEOUT, connect).await;
    connected
        .map_err(|_| Exit::Store.because(format_args!("{FAILED}: no answer")))?
        .map_err(|error| Failure::of_store(FAILED, &error))
}

fn malformed(error: impl std::error::Error + 'static) -> Failure {
    Failure { exit: Exit::Usage, ..Failure::of_store("the store's URL cannot be used", &error) }
}

/// Keys never come from an argument, which other users of the machine can read.
fn keyring(options: &StoreOptions) -> Result<Option<Keyring>, Failure> {
    let text = match (&options.keyring, std::env::var_os("ONCE_KEYRING")) {
        (Some(file), _) => {
            std::fs::read_to_string(file).map_err(|error| Exit::Usage.because(format_args!("--keyring: {error}")))?
        }
        (None, Some(keys)) if !keys.is_empty() => keys.to_string_lossy().into_owned(),
        _ => return Ok(None),
    };
    let words = text.trim_start_matches('\u{feff}').split([',', ' ', '\t', '\r', '\n']).filter(|word| !word.is_empty());
    let keys: Result<Vec<[u8; 32]>, _> = words.map(hex::FromHex::from_hex).collect();
    let Ok([first, others @ ..]) = keys.as_deref() else {
        return Err(Exit::Usage.because("the keyring must be one or more keys of 64 hex digits"));
    };
    Ok(Some(others.iter().fold(Keyring::new(*first), |keyring, key| keyring.also_read(*key))))
}
