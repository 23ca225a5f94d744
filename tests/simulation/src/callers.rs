//! Callers: when they come, and one call from its start to its answer.

use std::sync::Arc;

use fastrand::Rng;

use crate::router;
use crate::service::Service;
use crate::settings::{DAY, Front, LEASE, Millis, Settings, duration, pick};
use crate::tally::Event;
use crate::work::{Failure, Work};
use crate::world::{Key, note};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Request {
    pub(crate) key: Key,
    pub(crate) input: u8,
    pub(crate) wait: Millis,
    /// Whether it lacks its `Content-Type`, so that the handler's extractor rejects it.
    pub(crate) is_malformed: bool,
    leaves_after: Option<Millis>,
}

impl Request {
    pub(crate) fn plain(key: Key, input: u8) -> Self {
        Self { key, input, wait: 0, is_malformed: false, leaves_after: None }
    }
}

/// What a caller gets.
pub(crate) enum Reply {
    Result {
        result: Result<u32, Failure>,
        is_replay: bool,
    },
    /// A 202.
    Accepted,
    /// A 415.
    Rejected,
}

/// A key's first call and its retries, with their times. A retry does not wait for the last call's answer.
pub(crate) fn draw_requests(rng: &mut Rng, key: Key, work: &Work, settings: &Settings) -> Vec<(Millis, Request)> {
    let never_returns = work.recovers && rng.bool();
    let count = if never_returns { 1 } else { rng.usize(2..7) };
    let has_own_wait = work.front == Front::Executor && !work.recovers;
    let mut at = rng.u64(..4);
    let draw = |_| {
        let patience = pick(rng, &[10, 40, LEASE]);
        let request = Request {
            key,
            input: u8::from(rng.u8(..8) == 0),
            wait: if has_own_wait { pick(rng, &[0, 0, 0, 0, 0, LEASE / 4, LEASE * 3 / 2]) } else { settings.wait },
            is_malformed: work.front == Front::Handler && rng.u8(..5) == 0,
            leaves_after: (rng.u8(..6) == 0).then(|| rng.u64(1..patience)),
        };
        let gap = match rng.u8(..16) {
            0 | 1 if !settings.spans_days() => rng.u64(..LEASE * 4),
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

pub(crate) async fn call(service: Arc<Service>, request: Request) {
    let call = service.world.lock().begin_call(service.process, request);
    let reply = async {
        if let Some(router) = &service.router {
            return router::send(router, call, request).await;
        }
        let execution = service.execute(call, request).await;
        Reply::Result { result: execution.result, is_replay: execution.replayed }
    };
    let reply = match request.leaves_after {
        Some(patience) => tokio::time::timeout(duration(patience), reply).await.ok(),
        None => Some(reply.await),
    };
    let mut world = service.world.lock();
    match reply {
        Some(Reply::Result { result, is_replay }) => world.check_answer(call, &result, is_replay),
        Some(Reply::Accepted) => world.check_acceptance(call),
        Some(Reply::Rejected) => world.check_rejection(call),
        None => {
            note!(world, "call {call}: its caller leaves");
            world.count(Event::CallerLeft);
        }
    }
}
