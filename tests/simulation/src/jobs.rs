//! Histories of jobs: functions with `background`, which share a few slots, ask for waits, and are cancelled.

use std::sync::Arc;

use fastrand::Rng;
use once::recovery::Background;
use once::store::{Change, Write};
use once::{Error, Namespace, Once, RecordId, step};

use crate::format;
use crate::settings::{LEASE, Millis, duration, pick};
use crate::tally::Event;
use crate::world::{Process, Shared, World, note};

pub(crate) type JobNumber = usize;

/// The first has a backlog, and must not hold up the second.
const NAMES: [&str; 2] = ["bulk", "urgent"];
const SLOTS: usize = 4;
/// Three quarters of the slots.
const SHARE: usize = 3;
const URGENT_STARTS_WITHIN: Millis = 2000;

#[derive(Default)]
pub(crate) struct Jobs {
    jobs: Vec<Job>,
    bulk_limit: usize,
    /// The process and the name of each run that has begun and not ended.
    running: Vec<(Process, usize)>,
    has_had_shutdown: bool,
}

struct Job {
    id: RecordId,
    name: usize,
    step_takes: Millis,
    acknowledged_at: Option<Millis>,
    /// The process whose claim the store applied last.
    holder: Option<Process>,
    /// The time that its holder has asked for with `retry_after`, and the time that the store has been given.
    asked_for: Millis,
    not_before: Millis,
    /// Whether the store has applied a cancel.
    is_cancelled: bool,
    runs: usize,
    effects: [usize; 2],
}

pub(crate) enum Action {
    Save(JobNumber),
    Cancel(JobNumber),
}

impl Jobs {
    /// The jobs, and what is done to them when.
    pub(crate) fn draw(rng: &mut Rng) -> (Self, Vec<(Millis, Action)>) {
        let bulk = rng.usize(1..12);
        let (mut jobs, mut agenda) = (Vec::new(), Vec::new());
        for number in 0..bulk + 2 {
            let name = usize::from(number >= bulk);
            let at = if name == 0 { rng.u64(..50) } else { rng.u64(..LEASE * 3) };
            agenda.extend((0..rng.u64(1..3)).map(|repeat| (at + repeat * LEASE / 2, Action::Save(number))));
            if rng.u8(..4) == 0 {
                let latest = pick(rng, &[40, LEASE, LEASE * 6]);
                agenda.push((at + rng.u64(..latest), Action::Cancel(number)));
            }
            jobs.push(Job {
                id: RecordId::new(Namespace::Function(NAMES[name]), None, &number.to_string()),
                name,
                step_takes: if name == 0 { pick(rng, &[5, LEASE / 2, LEASE * 3]) } else { 5 },
                acknowledged_at: None,
                holder: None,
                asked_for: 0,
                not_before: 0,
                is_cancelled: false,
                runs: 0,
                effects: [0; 2],
            });
        }
        (Self { jobs, bulk_limit: pick(rng, &[1, 2, SLOTS]), ..Self::default() }, agenda)
    }

    pub(crate) fn number_of(&self, id: &RecordId) -> Option<JobNumber> {
        self.jobs.iter().position(|job| job.id == *id)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = RecordId> {
        self.jobs.iter().map(|job| job.id)
    }

    pub(crate) fn note_shutdown(&mut self) {
        self.has_had_shutdown = true;
    }
}

/// The jobs of one process.
pub(crate) struct Workers {
    once: Once,
    world: Shared,
    by_name: [Background<JobNumber, ()>; 2],
}

impl Workers {
    pub(crate) fn start(once: &Once, world: &Shared, process: Process) -> Arc<Self> {
        let limits = [world.lock().jobs.bulk_limit, SLOTS];
        let by_name = [0, 1].map(|name| {
            let world = world.clone();
            let operation = once.operation(NAMES[name]).concurrency(limits[name]);
            operation.background(move |number| run(world.clone(), process, number)).unwrap()
        });
        once.recovery().only(NAMES).concurrency(SLOTS).start().unwrap();
        Arc::new(Self { once: once.clone(), world: world.clone(), by_name })
    }

    pub(crate) async fn act(self: Arc<Self>, action: Action) {
        match action {
            Action::Save(number) => {
                let name = self.world.lock().jobs.jobs[number].name;
                let saved = self.by_name[name].job(&number, number).await;
                let mut world = self.world.lock();
                note!(world, "saving job {number} gives {:?}", saved.as_ref().map(drop).map_err(Error::to_string));
                let is_clear = saved.as_ref().err().is_none_or(Error::is_retryable);
                world.require(is_clear, format_args!("job {number} is refused for good"));
                if saved.is_ok() {
                    let now = world.now;
                    world.jobs.jobs[number].acknowledged_at.get_or_insert(now);
                    world.count(Event::JobSaved);
                }
            }
            Action::Cancel(number) => {
                let id = self.world.lock().jobs.jobs[number].id;
                let cancelled = self.once.cancel(id).await;
                let mut world = self.world.lock();
                note!(world, "cancelling job {number} gives {:?}", cancelled.as_ref().map_err(Error::to_string));
                let is_true = cancelled.is_err() || world.jobs.jobs[number].is_cancelled;
                world.require(is_true, format_args!("job {number} is said to be cancelled, and is not"));
            }
        }
    }
}

async fn run(world: Shared, process: Process, number: JobNumber) -> Result<(), Error> {
    let _running = Running::begin(&world, process, number);
    let mut must_stop = false;
    for at in 0..2 {
        let effect = async |_| {
            let takes = world.with(|world| {
                note!(world, "process {process} begins step {at} of job {number}");
                world.require(!must_stop, format_args!("a step of job {number} begins after its cancel"));
                world.jobs.jobs[number].step_takes
            });
            tokio::time::sleep(duration(takes)).await;
            let mut world = world.lock();
            must_stop = world.jobs.jobs[number].is_cancelled;
            if must_stop {
                world.count(Event::CancelledInAStep);
            }
            world.end_job_step(process, number, at)
        };
        step(at, effect).await?;
    }
    Ok(())
}

/// Counts a run for as long as its future lives.
struct Running(Shared, (Process, usize));

impl Running {
    fn begin(shared: &Shared, process: Process, number: JobNumber) -> Self {
        let mut world = shared.lock();
        let now = world.now;
        let is_calm = world.is_calm();
        let Jobs { jobs, bulk_limit, running, .. } = &mut world.jobs;
        let job = &mut jobs[number];
        let run = (process, job.name);
        running.push(run);
        job.runs += 1;
        let limit = if job.name == 0 { SHARE.min(*bulk_limit) } else { SHARE };
        let of_name = running.iter().filter(|other| **other == run).count();
        let in_all = running.iter().filter(|(other, _)| *other == process).count();
        let waited = job.acknowledged_at.filter(|_| job.name == 1 && job.runs == 1).map_or(0, |at| now - at);
        world.require(of_name <= limit && in_all <= SLOTS, format_args!("job {number} runs past a limit"));
        world.require(!is_calm || waited <= URGENT_STARTS_WITHIN, format_args!("job {number} waited {waited} ms"));
        if of_name == limit {
            world.count(Event::NameAtItsLimit);
        }
        Self(shared.clone(), run)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let running = &mut self.0.lock().jobs.running;
        running.swap_remove(running.iter().position(|run| *run == self.1).expect("it was counted"));
    }
}

impl World {
    fn is_calm(&self) -> bool {
        !self.has_had_faults && !self.jobs.has_had_shutdown
    }

    fn end_job_step(&mut self, process: Process, number: JobNumber, at: usize) -> Result<(), Error> {
        if !self.chance(self.settings.odds.failure) {
            self.jobs.jobs[number].effects[at] += 1;
            return Ok(());
        }
        let wait = pick(&mut self.rng, &[0, LEASE * 5, LEASE * 20]);
        note!(self, "job {number} fails in process {process}, and asks for {wait} ms");
        once::retry_after(duration(wait));
        let job = &mut self.jobs.jobs[number];
        if job.holder == Some(process) {
            job.asked_for = self.now + wait;
        }
        Err(Error::NotFound("provider"))
    }

    /// Checks a write that the store is about to apply to a job's key.
    pub(crate) fn check_job_write(&mut self, number: JobNumber, write: &Write, sender: Process) {
        let now = self.now;
        let job = &mut self.jobs.jobs[number];
        match (write.name(), &write.change) {
            (_, Change::Replace { owner, row, .. }) if row.owner != *owner && format::is_cancelled(row) => {
                job.is_cancelled = true;
                self.count(Event::Cancel);
            }
            ("claim" | "take_over", _) => {
                let (is_cancelled, not_before) = (job.is_cancelled, job.not_before);
                (job.holder, job.asked_for) = (Some(sender), 0);
                self.require(!is_cancelled, format_args!("job {number} is taken after its cancel"));
                self.require(now >= not_before, format_args!("job {number} is taken before its `retry_after`"));
            }
            ("suspend", _) if job.holder == Some(sender) && job.asked_for > now => {
                job.not_before = job.asked_for;
                self.count(Event::RetryAfter);
            }
            // It was sent before the failure, and has outlasted its timeout. The wait is then a lease.
            ("renew", _) if job.not_before > now + LEASE => {
                (job.not_before, job.asked_for) = (now + LEASE, 0);
                self.count(Event::WaitCutShort);
            }
            ("release" | "remove", _) => self.require(false, format_args!("job {number} is deleted")),
            _ => {}
        }
    }

    /// The first job that was acknowledged, and has neither finished nor been stopped, with its due time.
    pub(crate) fn unfinished_job(&mut self) -> Option<(JobNumber, Millis)> {
        for number in 0..self.jobs.jobs.len() {
            let Job { id, acknowledged_at, is_cancelled, effects, .. } = self.jobs.jobs[number];
            let slot = self.table.other(&id);
            let is_finished = slot.is_some_and(|slot| slot.record.is_some());
            let is_parked = self.has_had_faults && slot.is_some_and(|slot| format::says_parked(&slot.row));
            if acknowledged_at.is_some() && !(is_finished || is_cancelled || is_parked) {
                return Some((number, slot.map_or(0, |slot| slot.due_at())));
            }
            self.require(!is_finished || !effects.contains(&0), format_args!("job {number} has skipped a step"));
            let ran_twice = effects.iter().any(|count| *count > 1);
            self.require(self.has_had_faults || !ran_twice, format_args!("a step of job {number} ran twice"));
        }
        None
    }
}
