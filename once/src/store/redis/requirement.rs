//! Something that must be true of the servers before work runs, and what they last said about it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::background;

pub(super) const TIMEOUT: Duration = Duration::from_secs(1);
/// A fail-over or an operator can change the answer. The shorter time is for a problem, or a server that did not answer.
const RECHECK_AFTER: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

pub(super) enum ServerAnswer {
    Met,
    /// What is wrong, and the fix.
    Unmet(String),
    /// A server will not say.
    Hidden,
    /// A server could not be reached.
    Silent,
}

/// It is empty until the servers have been asked.
#[derive(Default)]
pub(super) struct Requirement(OnceCell<Mutex<LastAnswer>>);

struct LastAnswer {
    problem: Option<String>,
    has_had_answer: bool,
    ask_again_at: Instant,
}

impl LastAnswer {
    /// The last problem stands until the servers say that it has gone.
    fn update(&mut self, answer: ServerAnswer) {
        let is_answer = !matches!(answer, ServerAnswer::Silent);
        match answer {
            ServerAnswer::Met => self.problem = None,
            ServerAnswer::Unmet(problem) => self.problem = Some(problem),
            ServerAnswer::Hidden | ServerAnswer::Silent => {}
        }
        self.has_had_answer |= is_answer;
        self.ask_again_at =
            Instant::now() + if is_answer && self.problem.is_none() { RECHECK_AFTER } else { RETRY_AFTER };
    }
}

impl Requirement {
    /// Why no work may start, as far as is known.
    pub(super) fn problem(&self) -> Option<String> {
        self.0.get()?.lock().problem.clone()
    }

    /// Whether the servers have named no problem, and it is not yet time to ask again.
    pub(super) fn is_met_at(&self, now: Instant) -> bool {
        let last = self.0.get().map(Mutex::lock);
        last.is_some_and(|last| last.has_had_answer && last.problem.is_none() && last.ask_again_at > now)
    }

    pub(super) fn has_been_asked(&self) -> bool {
        self.0.initialized()
    }

    pub(super) fn has_had_answer(&self) -> bool {
        self.0.get().is_some_and(|last| last.lock().has_had_answer)
    }

    /// Only the first call waits for the servers. Later ones ask in the background when that is due.
    pub(super) async fn refresh<F>(self: &Arc<Self>, ask: impl Fn() -> F)
    where
        F: Future<Output = ServerAnswer> + Send + 'static,
    {
        let first = || {
            let answer = in_time(ask());
            Box::pin(async {
                let mut last = LastAnswer { problem: None, has_had_answer: false, ask_again_at: Instant::now() };
                last.update(answer.await);
                Mutex::new(last)
            })
        };
        let mut last = self.0.get_or_init(first).await.lock();
        if last.ask_again_at > Instant::now() {
            return;
        }
        last.ask_again_at = Instant::now() + RECHECK_AFTER;
        let requirement = self.clone();
        let answer = in_time(ask());
        let recheck = async move {
            let answer = answer.await;
            if let Some(last) = requirement.0.get() {
                last.lock().update(answer);
            }
        };
        drop(background::runtime().map(|runtime| runtime.spawn(recheck)));
    }
}

async fn in_time(answer: impl Future<Output = ServerAnswer>) -> ServerAnswer {
    tokio::time::timeout(TIMEOUT, answer).await.unwrap_or(ServerAnswer::Silent)
}
