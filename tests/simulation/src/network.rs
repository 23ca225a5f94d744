//! The way from an instance to the store and back, and what goes wrong on it.

use std::collections::BTreeMap;

use once::RecordId;
use once::store::{Capabilities, Finding, Listing, Page, Store, StoreError, Stored, Write, Written};
use tokio::sync::oneshot;

use crate::settings::{LEASE, Millis, duration, pick};
use crate::tally::Event;
use crate::world::{Process, Shared, World, note};

type Arrival = Box<dyn FnOnce(&mut World) + Send>;

#[derive(Default)]
pub(crate) struct Network {
    /// Requests by their time of arrival, and then in order of sending.
    in_flight: BTreeMap<(Millis, usize), Arrival>,
    sent: usize,
    cut_off_until: BTreeMap<Process, Millis>,
}

impl Network {
    pub(crate) fn next_arrival(&self) -> Option<Millis> {
        self.in_flight.first_key_value().map(|((at, _), _)| *at)
    }

    fn send(&mut self, arrives_at: Millis, arrival: impl FnOnce(&mut World) + Send + 'static) {
        self.sent += 1;
        self.in_flight.insert((arrives_at, self.sent), Box::new(arrival));
    }
}

/// What becomes of one call. Its times count from the sending.
#[derive(Debug, Clone, Copy, Default)]
struct Fate {
    /// When the request arrives whose reply the caller may get.
    arrives: Option<Millis>,
    /// When a copy arrives, which may be earlier.
    copy_arrives: Option<Millis>,
    /// When the caller gets the reply or an error, if ever.
    returns: Option<Millis>,
    failure: Option<Failure>,
    /// Whether the store may find keys locked, or fail single writes.
    is_contended: bool,
}

#[derive(Debug, Clone, Copy)]
enum Failure {
    Unknown,
    NotApplied,
}

impl World {
    pub(crate) fn deliver_next(&mut self) {
        if let Some((_, arrival)) = self.network.in_flight.pop_first() {
            arrival(self);
        }
    }

    /// `Err` is a fate with a fault.
    fn draw_fate(&mut self, sender: Process) -> Result<Fate, Fate> {
        let (there, back) = (self.rng.u64(1..4), self.rng.u64(..3));
        let usual = Fate { arrives: Some(there), returns: Some(there + back), ..Fate::default() };
        let is_cut_off = self.network.cut_off_until.get(&sender).is_some_and(|until| self.now < *until);
        if !is_cut_off && !self.chance(self.settings.odds.store_fault) {
            return Ok(usual);
        }
        self.has_had_faults = true;
        let longest = pick(&mut self.rng, &[30, self.settings.store_timeout * 2, LEASE, LEASE * 4]);
        let late = there + self.rng.u64(1..longest);
        let no_reply =
            Fate { returns: usual.returns.filter(|_| self.rng.bool()), failure: Some(Failure::Unknown), ..usual };
        let (event, fate) = match if is_cut_off { 0 } else { self.rng.u8(..12) } {
            0 => (Some(Event::LostRequest), Fate { arrives: None, ..no_reply }),
            1 => {
                self.network.cut_off_until.insert(sender, self.now + late);
                (Some(Event::Outage), Fate { arrives: None, ..no_reply })
            }
            2 => (None, Fate { arrives: None, failure: Some(Failure::NotApplied), ..usual }),
            3 | 4 => (Some(Event::LostReply), no_reply),
            5 => (Some(Event::LostReply), Fate { arrives: Some(late), ..no_reply }),
            6 => (None, Fate { arrives: Some(late), returns: Some(late + back), ..usual }),
            7 => (None, Fate { returns: Some(late), ..usual }),
            8 => (Some(Event::Repeat), Fate { copy_arrives: Some(late), ..usual }),
            // A driver has sent it again, and gives the second reply.
            9 | 10 => {
                let again = pick(&mut self.rng, &[there + 1, late]);
                (
                    Some(Event::Repeat),
                    Fate { copy_arrives: Some(there), arrives: Some(again), returns: Some(again), ..usual },
                )
            }
            _ => (None, Fate { is_contended: true, ..usual }),
        };
        event.into_iter().for_each(|event| self.count(event));
        Err(fate)
    }

    fn apply_all(&mut self, writes: &[Write], sender: Process, sent_at: Millis, is_contended: bool) -> Vec<Written> {
        let mut answers: Vec<_> = writes.iter().map(|_| Written::Busy).collect();
        let mut order: Vec<_> = (0..writes.len()).collect();
        self.rng.shuffle(&mut order);
        for at in order {
            match if is_contended { self.rng.u8(..5) } else { u8::MAX } {
                0 => answers[at] = Written::Failed(StoreError::new("this write failed")),
                1..4 => self.count(Event::Busy),
                _ => answers[at] = self.apply(&writes[at], sender),
            }
            if matches!(answers[at], Written::Applied) {
                let delay = self.now - sent_at;
                let events = [
                    (Event::LateWrite, delay > self.settings.store_timeout),
                    (Event::WriteAfterLease, delay > LEASE),
                    (Event::WriteAfterDeath, !self.processes[sender].is_alive),
                ];
                events.into_iter().filter(|(_, happened)| *happened).for_each(|(event, _)| self.count(event));
            }
        }
        answers
    }
}

/// One process's connection to the store.
pub(crate) struct Link {
    pub(crate) world: Shared,
    pub(crate) process: Process,
}

impl Link {
    /// Has the store run `request`, which is told whether it is contended. It arrives even if this is dropped.
    async fn call<T: Send + 'static>(
        &self,
        describe: impl FnOnce(&World) -> String,
        request: impl Fn(&mut World, bool) -> T + Clone + Send + 'static,
    ) -> Result<T, StoreError> {
        let (reply, mut replied) = oneshot::channel();
        let fate = self.world.with(|world| {
            let (process, now) = (self.process, world.now);
            assert!(world.processes[process].is_alive, "a dead process sends nothing");
            let fate = world.draw_fate(process);
            note!(
                world,
                "process {process} sends {}{}",
                describe(world),
                fate.err().map_or(String::new(), |fate| format!(": {fate}"))
            );
            let (Ok(fate) | Err(fate)) = fate;
            if let Some(delay) = fate.copy_arrives {
                let request = request.clone();
                world.network.send(now + delay, move |world| drop(request(world, false)));
            }
            if let Some(delay) = fate.arrives {
                world.network.send(now + delay, move |world| drop(reply.send(request(world, fate.is_contended))));
            }
            fate
        });
        let Some(delay) = fate.returns else { return std::future::pending().await };
        tokio::time::sleep(duration(delay)).await;
        match fate.failure {
            Some(Failure::Unknown) => Err(StoreError::new("the connection broke")),
            Some(Failure::NotApplied) => Err(StoreError::not_applied("the store is read-only")),
            None => Ok(replied.try_recv().expect("a request arrives before its reply")),
        }
    }
}

impl Store for Link {
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        let (process, sent) = (self.process, writes.to_vec());
        let sent_at = self.world.with(|world| {
            writes.iter().for_each(|write| world.note_sent(write, process));
            if writes.len() > 1 {
                world.count(Event::Batch);
            }
            world.now
        });
        let describe = |world: &World| writes.iter().map(|write| world.describe(write)).collect();
        let apply = move |world: &mut World, is_contended| world.apply_all(&sent, process, sent_at, is_contended);
        let answers = self.call(describe, apply).await?;
        self.world.with(|world| {
            note!(world, "process {process} has the reply to {}", describe(world));
            writes.iter().zip(&answers).for_each(|(write, answer)| world.note_reply(&write.change, answer));
        });
        Ok(answers)
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        let (process, id) = (self.process, *id);
        self.call(|world| format!("[read key {:?}]", world.find_key(&id)), move |world, _| world.read(&id, process))
            .await
    }

    async fn read_many(&self, ids: &[RecordId]) -> Result<Vec<(RecordId, Stored)>, StoreError> {
        let (process, ids) = (self.process, ids.to_vec());
        let read =
            move |world: &mut World, _| ids.iter().filter_map(|id| Some((*id, world.read(id, process)?))).collect();
        self.call(|_| "[read many]".into(), read).await
    }

    async fn unfinished(&self, listing: &Listing) -> Result<Page, StoreError> {
        let listing = listing.clone();
        self.call(|_| "[list]".into(), move |world, _| world.list(&listing)).await
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        self.call(|_| "[sweep]".into(), |_, _| 0).await
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        Ok(Vec::new())
    }

    fn capabilities(&self) -> Capabilities {
        let capabilities = Capabilities::default();
        if self.world.lock().settings.has_batches { capabilities.with_batches() } else { capabilities }
    }
}

impl std::fmt::Display for Fate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.arrives {
            Some(delay) => write!(f, "arrives in {delay} ms")?,
            None => f.write_str("never arrives")?,
        }
        self.copy_arrives.map_or(Ok(()), |delay| write!(f, ", a copy in {delay} ms"))?;
        if self.is_contended {
            f.write_str(", contended")?;
        }
        match (self.returns, self.failure) {
            (None, _) => f.write_str(", no reply"),
            (Some(delay), None) => write!(f, ", reply in {delay} ms"),
            (Some(delay), Some(failure)) => write!(f, ", error ({failure:?}) in {delay} ms"),
        }
    }
}
