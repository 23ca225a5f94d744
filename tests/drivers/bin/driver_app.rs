//! The service as a process, for tests that kill it: `driver-app DRIVER URL`.

use std::time::Duration;

use once_driver_tests::{App, Driver, Pool};

#[tokio::main]
async fn main() -> Result<(), once::BoxError> {
    let arguments: Vec<_> = std::env::args().collect();
    let driver =
        Driver::ALL.into_iter().find(|driver| format!("{driver:?}") == arguments[1]).ok_or("no such driver")?;
    let app = App::new(Pool::open(driver, &arguments[2], 4).await, |once| once.lease(Duration::from_millis(300))).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app.router()).await?)
}
