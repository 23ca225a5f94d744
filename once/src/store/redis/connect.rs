//! Opening the store's own connections to one server.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::io::tcp::TcpSettings;
use redis::{Client, IntoConnectionInfo};

use super::link::Reconnecting;
use super::store::RedisStore;
use crate::error::StoreError;

impl RedisStore {
    /// Connects to one server, and reconnects whenever it must. The URL's path is the database.
    ///
    /// # Errors
    /// If the URL is malformed, or the server cannot be reached now.
    pub async fn connect(url: &str) -> Result<Self, StoreError> {
        let tcp = TcpSettings::default().set_nodelay(true);
        // Without this, a peer that vanishes holds the connection for a quarter of an hour.
        #[cfg(target_os = "linux")]
        let tcp = tcp.set_user_timeout(Duration::from_secs(15));
        let client = Client::open(url.into_connection_info().map_err(StoreError::new)?.set_tcp_settings(tcp))
            .map_err(StoreError::new)?;
        // `store_timeout` is the one deadline, and a long back-off would outlast the outage.
        let config = ConnectionManagerConfig::new()
            .set_response_timeout(None)
            .set_connection_timeout(Some(Duration::from_secs(5)))
            .set_max_delay(Duration::from_millis(250));
        let connection =
            ConnectionManager::new_with_config(client.clone(), config.clone()).await.map_err(StoreError::new)?;
        let dial = move || ConnectionManager::new_lazy_with_config(client.clone(), config.clone());
        let renewals = Reconnecting::new(dial().map_err(StoreError::new)?, Some(Box::new(dial.clone())));
        let link = Reconnecting::new(connection, Some(Box::new(dial)));
        let store = Self { renewals: Some(Arc::new(renewals)), ..Self::on(link) };
        join(store.refresh_eviction(), store.refresh_permissions()).await;
        Ok(store)
    }
}
