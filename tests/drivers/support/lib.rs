//! One small service, written once for each driver.

mod app;
mod database;
mod pool;
mod tx;

pub use self::app::{App, Failure};
pub use self::database::Database;
pub use self::pool::{Driver, Pool};

#[cfg(doctest)]
#[doc = include_str!("../../../docs/stores.md")]
mod manual {}

/// Makes a test of each function for each driver.
#[macro_export]
macro_rules! on_each_driver {
    ($($test:ident,)*) => {$(
        mod $test {
            $crate::on_each_driver!($test: sea_orm SeaOrm, diesel Diesel, diesel_bb8 DieselBb8, tokio_postgres TokioPostgres);
        }
    )*};
    ($test:ident: $($name:ident $driver:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        #[ignore = "needs a server: run scripts/test-all"]
        async fn $name() {
            let test = Box::pin(super::$test($crate::Driver::$driver));
            tokio::time::timeout(2 * once_rig::PATIENCE, test).await.expect("the test hung");
        }
    )*};
}
