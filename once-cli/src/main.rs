//! The `once` command line: a thin shell over the library's methods for operators.

mod answer;
mod arguments;
mod commands;
mod failure;
mod output;
mod store;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use self::arguments::{Arguments, Command};
use self::commands::Session;
use self::failure::{Exit, Failure};

async fn run() -> Result<(), Failure> {
    let Arguments { store, json, command } = match Arguments::try_parse() {
        Err(help) if !help.use_stderr() || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            help.exit()
        }
        parsed => parsed?,
    };
    let session = Session {
        once: store::open(&store, matches!(command, Command::Migrate)).await?,
        json,
        unchecked: store::unchecked(&store),
    };
    let result = session.run(&command).await;
    if result.as_ref().is_err_and(|failure| matches!(failure.exit, Exit::Store | Exit::Usage))
        && let Ok(findings) = session.once.check().await
        && let Some(missing) = findings.iter().find(|finding| finding.code == "table")
    {
        return Err(Exit::Store.because(format_args!("{}, or name another with --table", missing.message)));
    }
    result
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // A listing warns of keys that it leaves out. Every other warning comes back as an error.
    let listing = Targets::new().with_target("once::admin", LevelFilter::WARN);
    let to_stderr = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).without_time().with_target(false);
    tracing_subscriber::registry().with(listing).with(to_stderr).init();
    let Err(failure) = run().await else { return ExitCode::SUCCESS };
    eprintln!("once: {}", failure.line());
    ExitCode::from(failure.exit as u8)
}
