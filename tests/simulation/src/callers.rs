//! Callers: when they come, and one call from its start to its answer.

use fastrand::Rng;
use once::recovery::Recoverable;
use once::{Namespace, Once, RecordId};

use crate::checks::keep_unfinished_of;
use crate::settings::{DAY, LEASE, Millis, Recovery, duration, pick};
use crate::tally::Event;
use crate::work::{self, Failure};
use crate::world::{CallId, Key, Process, Shared, note};

const OPERATION: &str = "work";

pub(crate) fn record_id(key: Key) -> RecordId {
    RecordId::new(Namespace::Function(OPERATION), None, &key.to_string())
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    pub(crate) key: Key,
    pub(crate) input: u8,
    pub(crate) wait: Millis,
    leaves_after: Option<Millis>,
}

impl Request {
    pub(crate) fn plain(key: Key, input: u8) -> Self {
        Self { key, input, wait: 0, leaves_after: None }
    }
}

/// A key's first call and its retries, with their times. A retry does not wait for the last call's answer.
pub(crate) fn draw_requests(rng: &mut Rng, key: Key, recovery: Option<Recovery>) -> Vec<(Millis, Request)> {
    let never_returns = recovery.is_some() && rng.bool();
    let (count, mut at) = (if never_returns { 1 } else { rng.usize(2..7) }, rng.u64(..4));
    let draw = |_| {
        let patience = pick(rng, &[10, 40, LEASE]);
        let request = Request {
            key,
            input: u8::from(rng.u8(..8) == 0),
            wait: recovery.map_or_else(|| pick(rng, &[0, 0, 0, 0, 0, LEASE / 4, LEASE * 3 / 2]), |it| it.wait),
            leaves_after: (rng.u8(..6) == 0).then(|| rng.u64(1..patience)),
        };
        let gap = match rng.u8(..16) {
            0 | 1 if recovery.is_some() => rng.u64(..LEASE * 4),
            0 => DAY * 2,
            // Less than `resume_within`, but two are more.
            1 => DAY * 3 / 5,
            2..4 => rng.u64(..6),
            4..8 => rng.u64(..LEASE / 4),
            _ => rng.u64(LEASE / 2..LEASE * 2),
        };
        at += gap;
        (at - gap, request)
    };
    (0..count).map(draw).collect()
}

tokio::task_local! {
    /// Recovery's tasks have none.
    static CALLER: CallId;
}

/// The application in one process.
#[derive(Clone)]
pub(crate) struct Service {
    pub(crate) once: Once,
    pub(crate) process: Process,
    world: Shared,
    recoverable: Option<Recoverable<(Key, u8), u32, Failure>>,
}

impl Service {
    /// Starts recovery too, on the current runtime, if the history has it.
    pub(crate) fn start(once: Once, world: &Shared, process: Process) -> Self {
        let recovery = world.lock().settings.recovery;
        let recoverable = recovery.map(|Recovery { wait, max_attempts }| {
            let world = world.clone();
            let work = move |(key, input)| {
                let world = world.clone();
                async move {
                    let call = world.lock().find_attempt(process, CALLER.try_get().ok(), key, input);
                    let result = work::run(&world, call, key).await;
                    world.lock().note_result(key, &result);
                    result
                }
            };
            let operation = once.operation(OPERATION).wait(duration(wait)).max_attempts(max_attempts);
            let recoverable = operation.keep_unfinished(keep_unfinished_of(0)).recover(work).unwrap();
            once.recovery().only([OPERATION]).start().unwrap();
            recoverable
        });
        Self { once, process, world: world.clone(), recoverable }
    }

    pub(crate) async fn call(self, request: Request) {
        let (Self { once, process, world, recoverable }, Request { key, input, wait, .. }) = (self, request);
        let call = world.lock().begin_call(process, request);
        let operation = once.operation(OPERATION).wait(duration(wait)).keep_unfinished(keep_unfinished_of(call));
        let execution = async {
            match &recoverable {
                Some(recoverable) => CALLER.scope(call, recoverable.attempt(&key, (key, input))).await,
                None => operation.attempt(&key, &input, || work::run(&world, call, key)).await,
            }
        };
        let execution = match request.leaves_after {
            Some(patience) => tokio::time::timeout(duration(patience), execution).await.ok(),
            None => Some(execution.await),
        };
        let mut world = world.lock();
        match execution {
            Some(execution) => world.check_answer(call, &execution),
            None => {
                note!(world, "call {call}: its caller leaves");
                world.count(Event::CallerLeft);
            }
        }
    }

    /// The scheduler then replaces the process.
    pub(crate) async fn shut_down(self) {
        let Self { once, process, world, .. } = self;
        world.with(|world| {
            note!(world, "process {process} is told to stop");
            world.has_had_faults = true;
        });
        once.shutdown().await;
        world.lock().note_shutdown(process);
    }
}
