//! Runs one history: whatever is next in simulated time, until every key is finished.
//!
//! An instance's clock cannot go back, and runs ahead to its next timer. So calls and an operator's rounds are on an
//! agenda that is known beforehand, and no instance runs ahead of the agenda's next item.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;

use crate::callers::{self, Request};
use crate::instance::Instance;
use crate::jobs::{self, Jobs};
use crate::operator;
use crate::service::Service;
use crate::settings::{DAY, LEASE, Millis, Settings, pick};
use crate::tally::Event;
use crate::work::Work;
use crate::world::{Key, Log, Shared, World, note};

/// Longer than a call without faults takes.
const ROUND: Millis = LEASE * 20;
/// Longer than a late write, a batch's timeout, or a lease that either has started.
const SETTLING: Millis = 40_000;
/// Long enough for recovery to make three attempts.
const SEVERAL_RECOVERIES: Millis = 9_000;
/// The longest that recovery waits after a failure.
const SLOWEST_RETRY: Millis = 300_000;
/// One round can be spent on a held key, and one on each of the work's steps.
const ROUNDS_PER_KEY: u64 = 10;

enum Item {
    Call(Request),
    Job(jobs::Action),
    Operator,
    Shutdown,
    StopFaults,
    /// Retries each key that has given no answer `since` faults stopped, after an operator's help if it needs that.
    /// With recovery, no caller comes back to a key before it is complete. Only its own caller comes to a callee.
    Finish {
        since: Millis,
        round: u64,
    },
}

struct Scheduler {
    world: Shared,
    instances: Vec<Instance>,
    /// In order of time.
    agenda: VecDeque<(Millis, Item)>,
}

pub(crate) fn run(seed: u64, is_printed: bool) -> Log {
    let mut scheduler = Scheduler::new(seed, is_printed);
    while scheduler.advance() {}
    scheduler.world.with(|world| {
        world.check_held_work();
        std::mem::take(&mut world.log)
    })
}

impl Scheduler {
    fn new(seed: u64, is_printed: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let settings = Settings::draw(&mut rng);
        let settings = if seed % 10 == 9 { settings.for_jobs() } else { settings };
        let works = if settings.has_jobs { Vec::new() } else { Work::draw_all(&mut rng, &settings) };
        let (jobs, actions) = if settings.has_jobs { Jobs::draw(&mut rng) } else { Default::default() };
        let mut agenda: Vec<_> = actions.into_iter().map(|(at, action)| (at, Item::Job(action))).collect();
        if settings.has_jobs && rng.u8(..4) == 0 {
            agenda.push((rng.u64(..LEASE * 4), Item::Shutdown));
        }
        for (key, work) in works.iter().enumerate().filter(|(_, work)| !work.is_callee) {
            for (at, request) in callers::draw_requests(&mut rng, key, work, &settings) {
                agenda.push((at, Item::Call(request)));
                if rng.u8(..4) == 0 {
                    agenda.push((at + rng.u64(..LEASE * 3), Item::Operator));
                }
                if settings.has_recovery && rng.u8(..5) == 0 {
                    let latest = pick(&mut rng, &[40, LEASE * 4]);
                    agenda.push((at + rng.u64(..latest), Item::Shutdown));
                }
            }
        }
        agenda.sort_by_key(|(at, _)| *at);
        let faults_go_on_for = if settings.has_recovery { SEVERAL_RECOVERIES } else { LEASE * 3 };
        agenda.push((agenda.last().map_or(0, |(at, _)| *at) + faults_go_on_for, Item::StopFaults));
        let mut world = World::new(rng, settings, works, is_printed);
        world.jobs = jobs;
        note!(world, "{settings:?}");
        world.works.clone().iter().enumerate().for_each(|(key, work)| note!(world, "key {key}: {work:?}"));
        let world = Shared::new(world);
        let instances = (0..settings.instances).map(|at| Instance::start(&world, at)).collect();
        Self { world, instances, agenda: agenda.into() }
    }

    /// Runs the next event. At one time the store goes first, so that a reply is there when its timer fires.
    fn advance(&mut self) -> bool {
        let Some(&(horizon, _)) = self.agenda.front() else { return false };
        let wakes = self.instances.iter().enumerate().map(|(at, instance)| (instance.wakes_at, at));
        let (wakes_at, instance) = wakes.min().expect("there is an instance");
        let mut world = self.world.lock();
        if world.log.violation.is_some() {
            return false;
        }
        let arrival = world.network.next_arrival().unwrap_or(Millis::MAX);
        world.now = arrival.min(horizon).min(wakes_at);
        world.expire_keys();
        if arrival == world.now {
            world.deliver_next();
            return true;
        }
        drop(world);
        if horizon > wakes_at {
            self.run_instance(instance, horizon);
        } else if let Some((_, item)) = self.agenda.pop_front() {
            self.start(item, horizon);
        }
        true
    }

    /// A fault strikes only an instance that has just done something, so that none is wasted on an idle one.
    fn run_instance(&mut self, at: usize, horizon: Millis) {
        let (instance, mut world) = (&mut self.instances[at], self.world.lock());
        let (process, odds, was_active) =
            (instance.service.process, world.settings.odds, std::mem::take(&mut instance.was_active));
        if was_active && world.chance(odds.death) {
            note!(world, "process {process} dies");
            world.count(Event::Death);
            world.has_had_faults = true;
            drop(world);
            *instance = Instance::start(&self.world, at);
        } else if was_active && world.chance(odds.pause) {
            let pause = match world.rng.u8(..20) {
                0 if world.settings.spans_days() => DAY * 2,
                1..7 => world.rng.u64(1..LEASE),
                _ => world.rng.u64(LEASE..LEASE * 4),
            };
            note!(world, "process {process} pauses for {pause} ms");
            world.count(if pause < LEASE { Event::ShortPause } else { Event::LongPause });
            world.has_had_faults = true;
            world.has_paused_for_days |= pause > DAY;
            instance.wakes_at += pause;
        } else {
            drop(world);
            instance.run(horizon);
            if self.world.lock().has_shut_down.take().is_some() {
                *instance = Instance::start(&self.world, at);
            }
        }
    }

    fn start(&mut self, item: Item, now: Millis) {
        match item {
            Item::Call(request) => self.spawn(|service| callers::call(service, request)),
            Item::Job(action) => self.spawn(|service| service.workers.clone().expect("it has jobs").act(action)),
            Item::Operator => self.spawn(|service| operator::make_round(service, None)),
            Item::Shutdown => self.spawn(Service::shut_down),
            Item::StopFaults => {
                self.world.lock().stop_faults();
                let pauses_end = self.instances.iter().map(|instance| instance.wakes_at).fold(now, Millis::max);
                self.agenda.push_back((pauses_end + SETTLING, Item::Finish { since: pauses_end + SETTLING, round: 0 }));
            }
            Item::Finish { since, round } => self.finish_keys(since, round, now),
        }
    }

    fn finish_keys(&mut self, since: Millis, round: u64, now: Millis) {
        let mut world = self.world.lock();
        if let Some((number, due_at)) = world.unfinished_job() {
            world.require(round < ROUNDS_PER_KEY, format_args!("job {number} is never finished"));
            return self
                .agenda
                .push_back((due_at.clamp(now, now + SLOWEST_RETRY) + ROUND, Item::Finish { since, round: round + 1 }));
        }
        let keys = 0..world.ids.len();
        keys.clone().for_each(|key| world.check_parking_is_reported(key));
        let Some(first) = keys.clone().find(|key| !world.is_finished(*key, since)) else { return };
        world.require(round < ROUNDS_PER_KEY * keys.len() as u64, format_args!("key {first} cannot be finished"));
        drop(world);
        let due_at = keys.map(|key| self.finish(key, since)).fold(now, Millis::max);
        self.agenda.push_back((due_at + ROUND, Item::Finish { since, round: round + 1 }));
    }

    /// Returns when recovery is due to take the key, if it is left to that.
    fn finish(&self, key: Key, since: Millis) -> Millis {
        let mut world = self.world.lock();
        let due_at = world.recovery_due_at(key);
        let needs_operator = world.needs_operator(key);
        let needs_caller = due_at.is_none() && !world.is_finished(key, since);
        let request = Request::plain(key, world.bound_input(key));
        // Only the first instance accepts both kinds of fingerprint.
        let at = if world.settings.has_mixed_compare { 0 } else { world.rng.usize(..self.instances.len()) };
        drop(world);
        let service = self.instances[at].service.clone();
        self.instances[at].spawn(async move {
            if needs_operator {
                operator::make_round(service.clone(), Some(key)).await;
            }
            if needs_caller {
                callers::call(service, request).await;
            }
        });
        due_at.unwrap_or(0)
    }

    /// On any instance.
    fn spawn<F: Future<Output = ()> + Send + 'static>(&self, task: impl FnOnce(Arc<Service>) -> F) {
        let instance = &self.instances[self.world.lock().rng.usize(..self.instances.len())];
        instance.spawn(task(instance.service.clone()));
    }
}
