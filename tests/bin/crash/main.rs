//! The crash test: clients make requests while two servers are killed at random moments,
//! and PostgreSQL now and then. Run it with `scripts/crash-test`.

mod checkouts;
mod kills;
mod provider;
mod store;
mod transfers;

use std::net::SocketAddr;
use std::process::ExitCode;

use clap::Parser;

use self::store::Store;

#[derive(Parser)]
struct Arguments {
    /// The least number of transfers or checkouts
    #[arg(long, alias = "transfers", default_value_t = 10_000)]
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

async fn listen(app: axum::Router, stop: impl Future<Output = ()> + Send + 'static) -> anyhow::Result<()> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("listening on http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, app).with_graceful_shutdown(stop).await?)
}

#[tokio::main]
async fn main() -> anyhow::Result<ExitCode> {
    let arguments = Arguments::parse();
    let passed = match (&arguments.serve, arguments.provider, arguments.checkout) {
        _ if arguments.serve_provider => listen(checkouts::bank::app(), std::future::pending()).await.map(|()| true),
        (Some(url), Some(provider), _) => checkouts::server::serve(url, provider, &arguments).await.map(|()| true),
        (Some(url), None, _) => transfers::server::serve(url, arguments.without_transaction).await.map(|()| true),
        (None, _, Some(store)) => checkouts::run(&arguments, store).await,
        (None, _, None) => transfers::run(&arguments).await,
    };
    Ok(if passed? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
