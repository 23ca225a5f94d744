//! The crash test: clients make requests while two servers are killed at random moments,
//! and PostgreSQL now and then. Run it with `scripts/crash-test`.

mod checkouts;
mod kills;
mod orders;
mod outbox;
mod provider;
mod store;
mod transfers;

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::Parser;
use clap::builder::ArgPredicate;

use self::store::Store;

#[derive(Parser)]
struct Arguments {
    /// The least number of transfers, checkouts or orders. For orders the default is 1000
    #[arg(long, alias = "transfers", default_value_t = 10_000)]
    #[arg(default_value_if("orders", ArgPredicate::IsPresent, "1000"))]
    requests: u64,
    /// The least number of kills
    #[arg(long, default_value_t = 1000)]
    kills: u64,
    /// How many requests are made at a time
    #[arg(long, default_value_t = 8)]
    clients: usize,
    /// Draws the requests, the victims and the pauses
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Use a lease instead. The run then passes only if it finds duplicates
    #[arg(long, conflicts_with = "checkout")]
    without_transaction: bool,
    /// Make checkouts in steps instead of transfers, on this store
    #[arg(long, num_args = 0..=1, default_missing_value = "postgres", value_name = "STORE")]
    checkout: Option<Store>,
    /// Have the same effects without steps. The run then passes only if it finds duplicates
    #[arg(long, requires = "checkout")]
    without_steps: bool,
    /// Clients send each checkout once, and `recover` must finish it
    #[arg(long, requires = "checkout", conflicts_with = "without_steps")]
    send_once: bool,
    /// Leave `recover` out. The run then passes only if it finds unfinished checkouts
    #[arg(long, requires = "send_once")]
    without_recover: bool,
    /// Stop the servers with SIGTERM instead, and leave the database alone. No mail may then be lost
    #[arg(long, requires = "send_once")]
    rolling: bool,
    /// Place orders instead of transfers, on this store. Each is sent once, calls `ship`, and is refunded if that fails
    #[arg(long, num_args = 0..=1, default_missing_value = "postgres", value_name = "STORE")]
    #[arg(conflicts_with_all = ["without_transaction", "checkout", "without_steps", "send_once", "without_recover", "rolling"])]
    orders: Option<Store>,
    /// Leave `recover` off `ship`. An order may then be refunded after any failure of the carrier
    #[arg(long, requires = "orders", conflicts_with_all = ["without_transaction", "checkout"])]
    ship_without_recover: bool,
    /// Place orders that each save a job in their transaction, and then commit or roll back
    #[arg(long, conflicts_with_all = ["without_transaction", "checkout", "orders"])]
    outbox: bool,
    /// Save each job after the commit instead. The run then passes only if it finds lost jobs
    #[arg(long, requires = "outbox")]
    after_commit: bool,
    /// Be one of the servers, on this store
    #[arg(long, hide = true)]
    serve: Option<String>,
    /// Where the servers find the provider
    #[arg(long, hide = true)]
    provider: Option<SocketAddr>,
    /// Be the provider
    #[arg(long, hide = true)]
    serve_provider: bool,
}

impl Arguments {
    fn clients_send_once(&self) -> bool {
        self.send_once || self.orders.is_some() || self.outbox
    }
}

async fn listen(app: axum::Router, stop: impl Future<Output = ()> + Send + 'static) -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).with_graceful_shutdown(stop).await?)
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let arguments = Arguments::parse();
    if arguments.serve_provider {
        listen(checkouts::bank::app().merge(orders::services::app()), std::future::pending()).await?;
        return Ok(ExitCode::SUCCESS);
    }
    if let Some(url) = &arguments.serve {
        match arguments.provider {
            Some(provider) if arguments.orders.is_some() => orders::server::serve(url, provider, &arguments).await?,
            Some(provider) => checkouts::server::serve(url, provider, &arguments).await?,
            None if arguments.outbox => outbox::serve(url, arguments.after_commit).await?,
            None => transfers::server::serve(url, arguments.without_transaction).await?,
        }
        return Ok(ExitCode::SUCCESS);
    }
    let passed = match (arguments.checkout, arguments.orders) {
        (Some(store), _) => checkouts::run(&arguments, store).await,
        (None, Some(store)) => orders::run(&arguments, store).await,
        (None, None) if arguments.outbox => outbox::run(&arguments).await,
        (None, None) => transfers::run(&arguments).await,
    };
    Ok(if passed? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
