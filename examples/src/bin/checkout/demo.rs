//! Runs the server twice. The first dies after the charge, and the second finishes the order with no request.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};
use sqlx::SqlitePool;
use sqlx::sqlite::SqliteConnectOptions;

use crate::bank::Bank;

const DIE: &str = "DIE_AFTER_CHARGE";

pub fn die_if_asked() {
    if std::env::var_os(DIE).is_some() {
        std::process::exit(1);
    }
}

pub async fn run() -> anyhow::Result<()> {
    let directory = Directory(std::env::temp_dir().join(format!("checkout-{}", uuid::Uuid::new_v4())));
    std::fs::create_dir(&directory.0)?;

    let first = Server::start(&directory.0, &[(DIE, "1")])?;
    println!("A client orders tea, once.");
    ensure!(first.order_tea().unwrap_or_default().is_empty(), "the server was meant to die");
    println!("The server dies after the charge, and the client never comes back.");
    let pool = SqlitePool::connect_with(SqliteConnectOptions::new().filename(directory.0.join("checkout.db"))).await?;
    let bank = Bank::open(pool.clone()).await?;
    let state = async || sqlx::query_scalar::<_, String>("SELECT state FROM orders").fetch_one(&pool).await;
    println!("  order: {}; bank: {:?}", state().await?, bank.statement().await?);

    let _second = Server::start(&directory.0, &[])?;
    println!("It starts again, and gets no request.");
    let finished = async {
        let unfinished = "SELECT count(*) FROM once_records WHERE record IS NULL";
        while sqlx::query_scalar::<_, i64>(unfinished).fetch_one(&pool).await? > 0 {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        state().await
    };
    let state = tokio::time::timeout(Duration::from_secs(60), finished).await??;
    println!("  order: {state}; bank: {:?}", bank.statement().await?);
    Ok(())
}

struct Directory(PathBuf);

impl Drop for Directory {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

struct Server {
    process: Child,
    address: String,
}

impl Server {
    fn start(directory: &Path, variables: &[(&str, &str)]) -> anyhow::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.current_dir(directory).env("PORT", "0").envs(variables.iter().copied()).stdout(Stdio::piped());
        let (mut server, mut line) = (Self { process: command.spawn()?, address: String::new() }, String::new());
        BufReader::new(server.process.stdout.as_mut().context("no output")?).read_line(&mut line)?;
        server.address = line.trim().split_once("http://").context("the server did not start")?.1.to_owned();
        Ok(server)
    }

    /// Returns whatever comes back.
    fn order_tea(&self) -> std::io::Result<String> {
        let (mut stream, mut answer) = (TcpStream::connect(&self.address)?, String::new());
        let body = r#"{"item": "tea", "amount": 100}"#;
        let headers = "Host: shop\r\nConnection: close\r\nIdempotency-Key: one\r\nContent-Type: application/json";
        write!(stream, "POST /checkout HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len())?;
        stream.read_to_string(&mut answer).map(|_| answer)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}
