//! A TCP proxy that fails on request.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinHandle, JoinSet};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Link {
    Up,
    Stalled,
    Cut,
}

/// Which request is to meet a fault: one that contains `marker`, after `to_pass` others that do.
#[derive(Debug)]
struct Trap {
    marker: Vec<u8>,
    to_pass: usize,
    /// How late it reaches the server, with its reply lost. With `None` the whole link stalls before it.
    delay: Option<Duration>,
}

impl Trap {
    fn catches(&mut self, request: &[u8]) -> bool {
        let is_marked = self.marker.is_empty() || request.windows(self.marker.len()).any(|part| part == self.marker);
        let is_its_turn = self.to_pass == 0;
        self.to_pass -= usize::from(is_marked && !is_its_turn);
        is_marked && is_its_turn
    }
}

type ArmedTrap = Arc<Mutex<Option<Trap>>>;

#[derive(Debug)]
pub struct Proxy {
    pub address: SocketAddr,
    link: watch::Sender<Link>,
    upstream: Arc<Mutex<SocketAddr>>,
    accepted: Arc<AtomicUsize>,
    round_trips: Arc<AtomicUsize>,
    trap: ArmedTrap,
    task: JoinHandle<()>,
}

impl Proxy {
    pub async fn to(upstream: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, link, trap) =
            (listener.local_addr().unwrap(), watch::Sender::new(Link::Up), ArmedTrap::default());
        let watched = link.clone();
        let upstream = Arc::new(Mutex::new(upstream));
        let accepted = Arc::<AtomicUsize>::default();
        let round_trips = Arc::<AtomicUsize>::default();
        let (shared, target, count, trips) = (trap.clone(), upstream.clone(), accepted.clone(), round_trips.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                count.fetch_add(1, Ordering::Relaxed);
                connections.spawn(relay(
                    client,
                    *target.lock().unwrap(),
                    watched.clone(),
                    shared.clone(),
                    trips.clone(),
                ));
            }
        });
        Self { address, link, upstream, accepted, round_trips, trap, task }
    }

    /// How many connections clients have opened.
    pub fn connections(&self) -> usize {
        self.accepted.load(Ordering::Relaxed)
    }

    /// How often a client has sent something and then had a reply.
    pub fn round_trips(&self) -> usize {
        self.round_trips.load(Ordering::Relaxed)
    }

    /// Sends new connections to another server, as after a change in DNS. Open ones stay.
    pub fn redirect(&self, upstream: SocketAddr) {
        *self.upstream.lock().unwrap() = upstream;
    }

    /// Holds all bytes back, and delivers them after `heal`.
    pub fn stall(&self) {
        self.link.send_replace(Link::Stalled);
    }

    /// Closes every connection, and each new one, until `heal`.
    pub fn cut(&self) {
        self.link.send_replace(Link::Cut);
    }

    pub fn heal(&self) {
        self.link.send_replace(Link::Up);
    }

    /// Delivers the next request that contains `marker`, and hangs up in place of its reply.
    pub fn lose_reply_to(&self, marker: &[u8]) {
        self.deliver_late(marker, Duration::ZERO);
    }

    /// Hangs up on the next request that contains `marker`, and delivers it after `delay`.
    pub fn deliver_late(&self, marker: &[u8], delay: Duration) {
        *self.trap.lock().unwrap() = Some(Trap { marker: marker.to_vec(), to_pass: 0, delay: Some(delay) });
    }

    /// The same for the request that follows `to_pass` others, whatever it contains.
    pub fn deliver_nth_late(&self, to_pass: usize, delay: Duration) {
        *self.trap.lock().unwrap() = Some(Trap { marker: Vec::new(), to_pass, delay: Some(delay) });
    }

    /// Stalls after `to_pass` requests, as if the client had been paused just before the next.
    pub fn stall_at_nth(&self, to_pass: usize) {
        *self.trap.lock().unwrap() = Some(Trap { marker: Vec::new(), to_pass, delay: None });
    }

    /// Returns whether it was armed.
    pub fn disarm(&self) -> bool {
        self.trap.lock().unwrap().take().is_some()
    }

    /// Whether one of those is still waiting for its request.
    pub fn is_armed(&self) -> bool {
        self.trap.lock().unwrap().is_some()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn relay(
    mut client: TcpStream,
    upstream: SocketAddr,
    control: watch::Sender<Link>,
    trap: ArmedTrap,
    round_trips: Arc<AtomicUsize>,
) -> Option<()> {
    let mut link = control.subscribe();
    let mut server = TcpStream::connect(upstream).await.ok()?;
    client.set_nodelay(true).and(server.set_nodelay(true)).ok()?;
    let (mut request, mut reply, mut doomed) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    let mut awaits_reply = false;
    loop {
        if *link.wait_for(|link| *link != Link::Stalled).await.ok()? == Link::Cut {
            return None;
        }
        tokio::select! {
            biased;
            _ = link.changed() => {}
            read = client.read(&mut request) => {
                let bytes = &request[..read.ok().filter(|read| *read > 0)?];
                awaits_reply = true;
                let caught = trap.lock().unwrap().take_if(|trap| trap.catches(bytes)).map(|trap| trap.delay);
                if caught == Some(None) {
                    control.send_replace(Link::Stalled);
                    link.wait_for(|link| *link != Link::Stalled).await.ok()?;
                }
                let delay = caught.flatten();
                doomed |= delay.is_some();
                if let Some(delay) = delay.filter(|delay| !delay.is_zero()) {
                    drop(client);
                    tokio::time::sleep(delay).await;
                    server.write_all(bytes).await.ok()?;
                    return server.read(&mut reply).await.ok().map(drop);
                }
                server.write_all(bytes).await.ok()?;
            }
            read = server.read(&mut reply) => {
                round_trips.fetch_add(std::mem::take(&mut awaits_reply).into(), Ordering::Relaxed);
                client.write_all(&reply[..read.ok().filter(|read| *read > 0 && !doomed)?]).await.ok()?;
            }
        }
    }
}
