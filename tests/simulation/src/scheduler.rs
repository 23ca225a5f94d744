//! Runs one history: whatever is next in simulated time, until every key is finished.
//!
//! An instance's clock cannot go back, and runs ahead to its next timer. So calls and an operator's rounds are on an
//! agenda that is known beforehand, and no instance runs ahead of the agenda's next item.

use std::collections::VecDeque;
use std::sync::Arc;

use fastrand::Rng;

use crate::callers::{self, Request};
use crate::instance::Instance;
use crate::operator;
use crate::settings::{DAY, LEASE, Millis, Settings, pick};
use crate::tally::Event;
use crate::work::Work;
use crate::world::{Key, Log, Shared, World, note};

/// Longer than a call without faults takes.
const ROUND: Millis = LEASE * 20;
/// Longer than a late write, a batch's timeout, or a lease that either has started.
const SETTLING: Millis = 40_000;
/// One round can be spent on a held key, and one on each of the work's steps.
const MAX_ROUNDS: u64 = 10;

enum Item {
    Call(Request),
    Operator,
    StopFaults,
    /// Retries each key that has given no answer `since` faults stopped, after an operator's help if it needs that.
    Finish {
        since: Millis,
    },
}

struct Scheduler {
    world: Shared,
    instances: Vec<Instance>,
    works: Vec<Arc<Work>>,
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
        let (settings, keys) = (Settings::draw(&mut rng), pick(&mut rng, &[1, 1, 1, 2]));
        let works: Vec<_> = (0..keys).map(|_| Arc::new(Work::draw(&mut rng))).collect();
        let mut agenda = Vec::new();
        for key in 0..keys {
            for (at, request) in callers::draw_requests(&mut rng, key) {
                agenda.push((at, Item::Call(request)));
                if rng.u8(..4) == 0 {
                    agenda.push((at + rng.u64(..LEASE * 3), Item::Operator));
                }
            }
        }
        agenda.sort_by_key(|(at, _)| *at);
        agenda.push((agenda.last().map_or(0, |(at, _)| *at) + LEASE * 3, Item::StopFaults));
        let mut world = World::new(rng, settings, (0..keys).map(callers::record_id).collect(), is_printed);
        note!(world, "{settings:?}");
        works.iter().enumerate().for_each(|(key, work)| note!(world, "key {key}: {work:?}"));
        let world = Shared::new(world);
        let instances = (0..settings.instances).map(|_| Instance::start(&world)).collect();
        Self { world, instances, works, agenda: agenda.into() }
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
            (instance.process, world.settings.odds, std::mem::take(&mut instance.was_active));
        if was_active && world.chance(odds.death) {
            note!(world, "process {process} dies");
            world.count(Event::Death);
            world.has_had_faults = true;
            drop(world);
            *instance = Instance::start(&self.world);
        } else if was_active && world.chance(odds.pause) {
            let pause = match world.rng.u8(..20) {
                0 => DAY * 2,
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
        }
    }

    fn start(&mut self, item: Item, now: Millis) {
        match item {
            Item::Call(request) => self.call(request),
            Item::Operator => self.send_operator(),
            Item::StopFaults => {
                self.world.lock().stop_faults();
                let pauses_end = self.instances.iter().map(|instance| instance.wakes_at).fold(now, Millis::max);
                self.agenda.push_back((pauses_end + SETTLING, Item::Finish { since: pauses_end + SETTLING }));
            }
            Item::Finish { since } => {
                let keys: Vec<_> =
                    (0..self.works.len()).filter(|key| !self.world.lock().is_finished(*key, since)).collect();
                let Some(&first) = keys.first() else { return };
                self.world
                    .lock()
                    .require(now < since + MAX_ROUNDS * ROUND, format_args!("key {first} cannot be finished"));
                self.finish(&keys);
                self.agenda.push_back((now + ROUND, Item::Finish { since }));
            }
        }
    }

    fn finish(&self, keys: &[Key]) {
        for &key in keys {
            let (needs_operator, input) = self.world.with(|world| (world.needs_operator(key), world.bound_input(key)));
            let (instance, work) = (self.any_instance(), self.works[key].clone());
            let (once, world) = (instance.once.clone(), self.world.clone());
            let retry = callers::call(once.clone(), world.clone(), instance.process, Request::plain(key, input), work);
            instance.spawn(async move {
                if needs_operator {
                    operator::make_round(once, world, Some(key)).await;
                }
                retry.await;
            });
        }
    }

    fn any_instance(&self) -> &Instance {
        &self.instances[self.world.lock().rng.usize(..self.instances.len())]
    }

    fn call(&self, request: Request) {
        let (instance, work) = (self.any_instance(), self.works[request.key].clone());
        instance.spawn(callers::call(instance.once.clone(), self.world.clone(), instance.process, request, work));
    }

    fn send_operator(&self) {
        let instance = self.any_instance();
        instance.spawn(operator::make_round(instance.once.clone(), self.world.clone(), None));
    }
}
