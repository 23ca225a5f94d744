//! Real database servers, each in a temporary directory and on a free port.
//!
//! Programs are found on `PATH`. `ONCE_TEST_REDIS` and `ONCE_TEST_MYSQL` name others in place of
//! `redis-server` and `mariadbd`, such as Valkey's or MySQL's.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Signal, geteuid};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{Kind, Process, Proxy, eventually};

/// PostgreSQL, PgBouncer and MariaDB refuse to run as root.
const NOBODY: u32 = 65534;

#[derive(Debug)]
struct Node {
    command: Command,
    process: Process,
    log: PathBuf,
    /// What it logs once it takes connections.
    ready: &'static str,
    /// Ends it at once, with no clean shutdown.
    crash: Signal,
}

#[derive(Debug)]
pub struct Server {
    kind: Kind,
    /// The ports that clients use.
    ports: Vec<u16>,
    pub proxies: Vec<Proxy>,
    nodes: Vec<Node>,
    proxied: bool,
    directory: TempDir,
}

impl Server {
    pub async fn start(kind: Kind) -> Self {
        Self::launch(kind, false).await
    }

    /// With a [`Proxy`] before each node. Redis also keeps an append-only file, to survive a restart.
    pub async fn start_for_faults(kind: Kind) -> Self {
        Self::launch(kind, true).await
    }

    /// PgBouncer, with `settings` in place of the usual ones. Its database `roomy` has a large pool of its own.
    pub async fn start_pgbouncer(settings: &str) -> Self {
        let mut server = Self::empty(Kind::PgBouncer, false);
        server.add_pgbouncer(settings).await;
        server
    }

    /// MariaDB or MySQL, with these options as well.
    pub async fn start_mysql(options: &str) -> Self {
        let mut server = Self::empty(Kind::MySql, false);
        server.add_mysql(options).await;
        server
    }

    /// A Cluster that a plain connection can use, as it can one behind a proxy.
    pub async fn start_cluster_of_one() -> Self {
        let mut server = Self::empty(Kind::Redis, false);
        server.add_cluster(&["0 16383"]).await;
        server
    }

    pub fn url(&self) -> String {
        self.url_for(self.kind)
    }

    /// The URL that reaches this server through the driver of another kind.
    pub fn url_for(&self, driver: Kind) -> String {
        let port = self.ports.first().copied().unwrap_or_default();
        let url = match self.kind {
            Kind::Redis => format!("redis://127.0.0.1:{port}"),
            Kind::Cluster => format!("cluster+redis://127.0.0.1:{port}"),
            Kind::Postgres | Kind::SeaOrm | Kind::Diesel | Kind::DieselBb8 | Kind::TokioPostgres => {
                format!("postgres://once@127.0.0.1:{port}/postgres")
            }
            Kind::PgBouncer => format!("postgres://once@127.0.0.1:{port}/pooled"),
            Kind::MySql => format!("mysql://root@127.0.0.1:{port}/once"),
            Kind::Sqlite => format!("sqlite://{}?mode=rwc", self.path("once.db")),
        };
        format!("{}{url}", driver.scheme_prefix())
    }

    pub fn address(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.ports[0]).into()
    }

    /// Of every node.
    pub fn ports(&self) -> &[u16] {
        &self.ports
    }

    /// Sends an inline command to every Redis node, and returns the start of each reply.
    pub async fn tell_redis(&self, command: &str) -> Vec<String> {
        let mut replies = Vec::new();
        for port in &self.ports {
            replies.push(tell(*port, command).await);
        }
        replies
    }

    /// Waits until PgBouncer has logged the end of every client that logged in.
    pub async fn pooler_has_no_clients(&self) {
        eventually("the pooler has no clients", async || {
            let log = fs::read_to_string(&self.nodes.last()?.log).unwrap();
            let count = |event| log.lines().filter(|line| line.contains(" C-") && line.contains(event)).count();
            (count("login attempt") == count("closing because")).then_some(())
        })
        .await;
    }

    pub fn crash(&mut self) {
        self.nodes.iter_mut().rev().for_each(|node| node.process.end(node.crash));
    }

    pub async fn restart(&mut self) {
        self.crash();
        for node in &mut self.nodes {
            node.process = Node::spawn(&mut node.command, &node.log);
            node.wait_until_ready().await;
        }
    }

    fn empty(kind: Kind, proxied: bool) -> Self {
        let directory = tempfile::Builder::new().prefix("once-").tempdir().unwrap();
        if geteuid().is_root() {
            std::os::unix::fs::chown(&directory, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        Self { kind, ports: Vec::new(), proxies: Vec::new(), nodes: Vec::new(), proxied, directory }
    }

    async fn launch(kind: Kind, proxied: bool) -> Self {
        let mut server = Self::empty(kind, proxied);
        match kind {
            Kind::Redis => drop(server.add_redis(None).await),
            Kind::Cluster => server.add_cluster(&["0 5460", "5461 10922", "10923 16383"]).await,
            Kind::Postgres | Kind::SeaOrm | Kind::Diesel | Kind::DieselBb8 | Kind::TokioPostgres => {
                let port = server.add_postgres().await;
                server.publish(port).await;
            }
            Kind::PgBouncer => server.add_pgbouncer("").await,
            Kind::MySql => server.add_mysql("").await,
            Kind::Sqlite => {}
        }
        server
    }

    async fn add_redis(&mut self, bus: Option<u16>) -> u16 {
        let port = free_port();
        let public = self.publish(port).await;
        let durable = if self.proxied { "yes" } else { "no" };
        // With `everysec`, a busy disk makes Redis reply before it has written, and killing it then loses keys.
        let mut settings =
            format!("--bind 127.0.0.1 --port {port} --appendonly {durable} --appendfsync no --appenddirname {port}");
        if let Some(bus) = bus {
            settings += &format!(
                " --cluster-enabled yes --cluster-config-file {port}.conf --cluster-port {bus} \
                 --cluster-announce-ip 127.0.0.1 --cluster-announce-port {public} --cluster-announce-bus-port {bus}"
            );
        }
        let mut command = self.command(&std::env::var("ONCE_TEST_REDIS").unwrap_or("redis-server".into()), &settings);
        command.args(["--save", ""]);
        self.add(command, "Ready to accept connections", Signal::KILL).await;
        port
    }

    async fn add_cluster(&mut self, slots_of_each: &[&str]) {
        let mut first = None;
        for slots in slots_of_each {
            let bus = free_port();
            let port = self.add_redis(Some(bus)).await;
            tell(port, &format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
            match first {
                Some((first, bus)) => drop(tell(port, &format!("CLUSTER MEET 127.0.0.1 {first} {bus}")).await),
                None => first = Some((port, bus)),
            }
        }
        let is_whole =
            async || self.tell_redis("CLUSTER INFO").await.iter().all(|info| info.contains("cluster_state:ok"));
        eventually("the cluster has formed", async || is_whole().await.then_some(())).await;
    }

    async fn add_postgres(&mut self) -> u16 {
        let port = free_port();
        run(self.command("initdb", "-D data -U once -A trust --no-sync --no-locale -E UTF8"));
        let command = self.command("postgres", &format!("-D data -h 127.0.0.1 -p {port} -c unix_socket_directories="));
        // SIGQUIT takes the backends down too, with no checkpoint, so the next start recovers from the log.
        self.add(command, "ready to accept connections", Signal::QUIT).await;
        port
    }

    async fn add_pgbouncer(&mut self, settings: &str) {
        let (upstream, port) = (self.add_postgres().await, free_port());
        let settings = format!(
            "[databases]\npooled = host=127.0.0.1 port={upstream} dbname=postgres user=once\n\
             roomy = host=127.0.0.1 port={upstream} dbname=postgres user=once pool_size=40\n\
             [pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n\
             pool_mode = transaction\ndefault_pool_size = 4\nserver_round_robin = 1\n\
             ignore_startup_parameters = extra_float_digits\n{settings}\n"
        );
        fs::write(self.path("pgbouncer.ini"), settings).unwrap();
        self.add(self.command("pgbouncer", "pgbouncer.ini"), "process up", Signal::KILL).await;
        self.publish(port).await;
    }

    async fn add_mysql(&mut self, options: &str) {
        let (port, program) = (free_port(), std::env::var("ONCE_TEST_MYSQL").unwrap_or("mariadbd".into()));
        let common = format!("--no-defaults --datadir={} --tmpdir={}", self.path("data"), self.path(""));
        let own = if program.ends_with("mariadbd") {
            // Without accounts it needs no system tables, which take seconds to make.
            run(self.command("mkdir", "data"));
            run(self.command(&program, &format!("{common} --bootstrap --innodb-log-file-size=16M")));
            "--skip-grant-tables --innodb-log-file-size=16M --innodb-stats-persistent=0"
        } else {
            run(self.command(&program, &format!("{common} --initialize-insecure")));
            "--mysqlx=off"
        };
        fs::write(self.path("init.sql"), "CREATE DATABASE IF NOT EXISTS once;\n").unwrap();
        let (socket, init) = (self.path("socket"), self.path("init.sql"));
        let settings = format!(
            "{common} {own} {options} --bind-address=127.0.0.1 --port={port} --socket={socket} --init-file={init}"
        );
        self.add(self.command(&program, &settings), "ready for connections", Signal::KILL).await;
        self.publish(port).await;
    }

    async fn publish(&mut self, mut port: u16) -> u16 {
        if self.proxied {
            let proxy = Proxy::to(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).await;
            port = proxy.address.port();
            self.proxies.push(proxy);
        }
        self.ports.push(port);
        port
    }

    async fn add(&mut self, mut command: Command, ready: &'static str, crash: Signal) {
        let log = self.directory.path().join(format!("{}.log", self.nodes.len()));
        let mut node = Node { process: Node::spawn(&mut command, &log), command, log, ready, crash };
        node.wait_until_ready().await;
        self.nodes.push(node);
    }

    fn command(&self, program: &str, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(&self.directory);
        if geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn path(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
    }
}

impl Node {
    fn spawn(command: &mut Command, log: &Path) -> Process {
        let log = File::create(log).unwrap();
        Process::start(command.stdout(log.try_clone().unwrap()).stderr(log))
    }

    async fn wait_until_ready(&mut self) {
        eventually("the server is ready", async || {
            let log = fs::read_to_string(&self.log).unwrap();
            assert!(!self.process.has_exited(), "{:?} stopped:\n{log}", self.command);
            log.contains(self.ready).then_some(())
        })
        .await;
    }
}

fn run(mut command: Command) {
    let output =
        command.output().unwrap_or_else(|error| panic!("{command:?}: {error}; scripts/test-all installs the servers"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

async fn tell(port: u16, command: &str) -> String {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.unwrap();
    stream.write_all(format!("{command}\r\n").as_bytes()).await.unwrap();
    let mut reply = Vec::with_capacity(1 << 16);
    stream.read_buf(&mut reply).await.unwrap();
    String::from_utf8_lossy(&reply).into_owned()
}

/// Below the ephemeral range, so that no outgoing connection takes it while its server restarts.
fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || {
        10_000
            + (std::process::id().wrapping_mul(997).wrapping_add(TRIED.fetch_add(1, Ordering::Relaxed)) % 20_000) as u16
    };
    std::iter::repeat_with(next)
        .take(1000)
        .find(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok())
        .unwrap()
}
