//! The command line's grammar and help.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};
use once::{Namespace, RecordId};

const EXAMPLES: &str = "\
Examples:
  export ONCE_STORE=postgres://shop@db/shop
  once unfinished --older-than 10m
  once unfinished --input ada@example.com
  once show --key pay-order-17 --scope user-7
  once resolve ID --status 201 --body '{\"charge\": \"ch_7\"}'
  once resolve ID --step mail --value null --yes
  once forget ID --step mail
  once cancel ID
  once retry ID ID
  once retry --parked --operation checkout

Environment:
  ONCE_KEYRING  Encryption keys, 64 hex digits each, separated by commas or white space. The first seals

Exit codes:
  0  Done                          4  The key is running, or already complete
  1  `check` found something       5  The store failed, lacks its table, or has an unreadable record
  2  Wrong arguments               6  Not confirmed
  3  No such key or step";

/// Find, inspect and settle the idempotency keys in a store.
#[derive(Parser)]
#[command(name = "once", version, after_help = EXAMPLES)]
pub struct Arguments {
    #[command(flatten)]
    pub store: StoreOptions,
    /// Print JSON, one object to a line
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
pub struct StoreOptions {
    /// redis:// (a server, or any node of a Cluster), postgres://, mysql:// or sqlite:FILE
    #[arg(long = "store", env = "ONCE_STORE", hide_env_values = true, global = true)]
    pub url: Option<String>,
    /// The SQL table, if it is not once_records
    #[arg(long, global = true)]
    pub table: Option<String>,
    /// The Redis prefix, if it is not once:
    #[arg(long, global = true)]
    pub prefix: Option<String>,
    /// Read the encryption keys from this file instead of ONCE_KEYRING
    #[arg(long, global = true, value_name = "FILE")]
    pub keyring: Option<PathBuf>,
}

#[derive(Subcommand)]
pub enum Command {
    /// List the keys that are running, interrupted, suspended, parked or cancelled, each with its latest failure
    Unfinished {
        /// Leave out keys that began less than this long ago, such as 10m, running keys of unknown age, and cancelled keys
        #[arg(long, value_parser = humantime::parse_duration, value_name = "TIME")]
        older_than: Option<Duration>,
        /// Only keys whose saved input has this text, in a string or in the JSON that `show --values` prints
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        input: Option<String>,
    },
    /// Show one key and its steps
    Show {
        #[command(flatten)]
        target: Target,
        /// Also print the stored headers and body, or value
        #[arg(long)]
        body: bool,
        /// Also print an unfinished key's saved input, and the values of its steps
        #[arg(long)]
        values: bool,
    },
    /// Give an unfinished key, or one of its steps, the result that retries will get
    Resolve {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        answer: Answer,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Let a key, or one of its steps, run again on the next retry
    Forget {
        #[command(flatten)]
        target: Target,
        /// Forget only this step
        #[arg(long, value_name = "NAME")]
        step: Option<String>,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Stop a key's work: a running step ends, and no other starts
    Cancel {
        #[command(flatten)]
        target: Target,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Let recovery or the next retry resume keys that are parked, held or cancelled, and start their limits again
    #[command(mut_group("record", |group| group.arg("parked")))]
    Retry {
        #[command(flatten)]
        target: Target,
        /// More ids
        #[arg(value_name = "ID")]
        more: Vec<RecordId>,
        /// Every parked key of one operation
        #[arg(long, requires = "operation", conflicts_with_all = ["scope", "function", "layer"])]
        parked: bool,
        /// That operation, as `unfinished` names it
        #[arg(long, conflicts_with_all = ["id", "key"], value_name = "NAME")]
        operation: Option<String>,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
    /// Create the tables, or bring what an earlier release stored up to date
    Migrate,
    /// Delete expired records
    Sweep,
    /// Say what about the store could lose a record
    Check,
}

#[derive(Args)]
#[command(group(ArgGroup::new("record").required(true).args(["id", "key"])))]
pub struct Target {
    /// The record's id, from `unfinished`, a log or a problem's `instance`
    id: Option<RecordId>,
    /// The client's key instead, of an annotated handler unless one of the options below says otherwise
    #[arg(long)]
    key: Option<String>,
    /// The scope that the key was used under
    #[arg(long, conflicts_with = "id")]
    scope: Option<String>,
    /// The key is of the function or operation with this name
    #[arg(long, conflicts_with_all = ["id", "layer"], value_name = "NAME")]
    function: Option<String>,
    /// The key is of a route under IdempotencyLayer
    #[arg(long, conflicts_with = "id")]
    layer: bool,
}

impl Target {
    pub fn id(&self) -> RecordId {
        let of_requests = if self.layer { Namespace::Layer } else { Namespace::Handlers };
        let namespace = self.function.as_deref().map_or(of_requests, Namespace::Function);
        self.id
            .unwrap_or_else(|| RecordId::new(namespace, self.scope.as_deref(), self.key.as_deref().unwrap_or_default()))
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("result").required(true).args(["status", "value"])))]
pub struct Answer {
    /// The status of a request's response
    #[arg(long, value_parser = clap::value_parser!(u16).range(200..600))]
    pub status: Option<u16>,
    /// A header of it. Without Content-Type, a body that is JSON gets application/json
    #[arg(long, conflicts_with = "value", value_name = "NAME: VALUE")]
    pub header: Vec<String>,
    /// Its body
    #[arg(long, conflicts_with_all = ["value", "body_file"], value_name = "TEXT", allow_hyphen_values = true)]
    pub body: Option<String>,
    /// Its body, from a file
    #[arg(long, conflicts_with = "value", value_name = "FILE")]
    pub body_file: Option<PathBuf>,
    /// A function's or a step's value. It must have the shape of the Rust type; () is null
    #[arg(long, value_name = "JSON", allow_hyphen_values = true)]
    pub value: Option<String>,
    /// Resolve this step, and let the next retry resume
    #[arg(long, conflicts_with = "status", value_name = "NAME")]
    pub step: Option<String>,
    /// The function has `codec = Json`
    #[arg(long, conflicts_with_all = ["status", "step"])]
    pub json_codec: bool,
}
