//! What the tests share.

mod events;
mod faulty;
mod front;
mod logs;
mod manual;
mod planted;
mod pools;
mod stores;
mod tx;
mod work;

pub use once_rig::*;

pub use self::events::Events;
pub use self::faulty::{Fault, Faulty};
pub use self::front::{App, Front, serve};
pub use self::logs::Logs;
pub use self::manual::PAGES;
pub use self::planted::{Planted, lose};
pub use self::stores::{AnyStore, Opened, Sql};
pub use self::tx::{Ending, Tx};
pub use self::work::Work;

/// Property tests draw the same cases on every run.
pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// Makes each `async fn case(front: Front)` two tests: one of the attribute, and one of the layer.
#[macro_export]
macro_rules! on_both_fronts {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn attribute() {
                super::$case($crate::Front::Attribute).await;
            }

            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn layer() {
                super::$case($crate::Front::Layer).await;
            }
        }
    )*};
}

/// Makes `async fn case(kind: Kind)` a test on each store that is named.
///
/// `other_drivers` stands for `sea_orm, diesel, diesel_bb8, tokio_postgres`.
#[macro_export]
macro_rules! on_stores {
    ($($case:ident: $($store:ident),+;)*) => {$(
        mod $case {
            $($crate::on_stores!(@$store $case);)+
        }
    )*};
    (@redis $case:ident) => { $crate::on_stores!(@server redis Redis $case); };
    (@cluster $case:ident) => { $crate::on_stores!(@server cluster Cluster $case); };
    (@postgres $case:ident) => { $crate::on_stores!(@server postgres Postgres $case); };
    (@pgbouncer $case:ident) => { $crate::on_stores!(@server pgbouncer PgBouncer $case); };
    (@mysql $case:ident) => { $crate::on_stores!(@server mysql MySql $case); };
    (@sea_orm $case:ident) => { $crate::on_stores!(@driver sea_orm SeaOrm $case); };
    (@diesel $case:ident) => { $crate::on_stores!(@driver diesel Diesel $case); };
    (@diesel_bb8 $case:ident) => { $crate::on_stores!(@driver diesel_bb8 DieselBb8 $case); };
    (@tokio_postgres $case:ident) => { $crate::on_stores!(@driver tokio_postgres TokioPostgres $case); };
    (@other_drivers $case:ident) => {
        $crate::on_stores!(@sea_orm $case);
        $crate::on_stores!(@diesel $case);
        $crate::on_stores!(@diesel_bb8 $case);
        $crate::on_stores!(@tokio_postgres $case);
    };
    (@sqlite $case:ident) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn sqlite() {
            super::$case($crate::Kind::Sqlite).await;
        }
    };
    (@server $name:ident $kind:ident $case:ident) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs a server: run scripts/test-all"]
        async fn $name() {
            super::$case($crate::Kind::$kind).await;
        }
    };
    // Deadpool waits for a connection without a deadline, so a leaked one would hang the test.
    (@driver $name:ident $kind:ident $case:ident) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs a server: run scripts/test-all"]
        async fn $name() {
            let case = Box::pin(super::$case($crate::Kind::$kind));
            tokio::time::timeout(2 * $crate::PATIENCE, case).await.expect("the test hung");
        }
    };
}

/// Makes each `async fn case(store: &AnyStore)` part of one test for each store, memory included.
#[macro_export]
macro_rules! on_every_store {
    ($($case:ident),* $(,)?) => {
        async fn every_case(kind: impl Into<Option<$crate::Kind>>) {
            let store = $crate::AnyStore::start(kind.into()).await;
            $(
                println!("case {}", stringify!($case));
                Box::pin($case(&store)).await;
            )*
        }
        $crate::on_stores! { every_case: redis, cluster, postgres, pgbouncer, mysql, sqlite; }

        mod in_memory {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $case() {
                super::$case(&$crate::AnyStore::start(None).await).await;
            }
        )*}
    };
}
