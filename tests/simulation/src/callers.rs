//! Callers: when they come, and one call from its start to its answer.

use std::sync::Arc;

use fastrand::Rng;
use once::{Namespace, Once, RecordId};

use crate::checks::keep_unfinished_of;
use crate::settings::{DAY, LEASE, Millis, duration, pick};
use crate::tally::Event;
use crate::work::{self, Work};
use crate::world::{Key, Process, Shared, note};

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
pub(crate) fn draw_requests(rng: &mut Rng, key: Key) -> Vec<(Millis, Request)> {
    let (count, mut at) = (rng.usize(2..7), rng.u64(..4));
    let draw = |_| {
        let patience = pick(rng, &[10, 40, LEASE]);
        let request = Request {
            key,
            input: u8::from(rng.u8(..8) == 0),
            wait: pick(rng, &[0, 0, 0, 0, 0, LEASE / 4, LEASE * 3 / 2]),
            leaves_after: (rng.u8(..6) == 0).then(|| rng.u64(1..patience)),
        };
        let gap = match rng.u8(..16) {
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

pub(crate) async fn call(once: Once, world: Shared, process: Process, request: Request, work: Arc<Work>) {
    let call = world.lock().begin_call(process, request);
    let operation = once.operation(OPERATION).wait(duration(request.wait)).keep_unfinished(keep_unfinished_of(call));
    let execution = operation.attempt(&request.key, &request.input, || work::run(&world, call, &work));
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
