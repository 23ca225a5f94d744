//! A side effect that counts its runs, and can be held at a gate.

use tokio::sync::watch;

use crate::PATIENCE;

#[derive(Debug, Clone, Default)]
pub struct Work {
    runs: watch::Sender<usize>,
    held: watch::Sender<bool>,
}

impl Work {
    /// Work that waits after its side effect, until [`open`](Self::open).
    pub fn held() -> Self {
        let work = Self::default();
        work.hold();
        work
    }

    /// Has the side effect, waits at the gate, and returns which run this was, from 1.
    pub async fn run(&self) -> usize {
        let mut run = 0;
        self.runs.send_modify(|runs| {
            *runs += 1;
            run = *runs;
        });
        self.pass().await;
        run
    }

    /// Waits at the gate, with no side effect.
    pub async fn pass(&self) {
        self.held.subscribe().wait_for(|held| !held).await.unwrap();
    }

    /// [`run`](Self::run), as the text `run 1`.
    pub async fn answer(&self) -> String {
        format!("run {}", self.run().await)
    }

    pub fn hold(&self) {
        self.held.send_replace(true);
    }

    pub fn open(&self) {
        self.held.send_replace(false);
    }

    pub fn runs(&self) -> usize {
        *self.runs.borrow()
    }

    /// Waits until this many runs have begun.
    pub async fn started(&self, count: usize) {
        let mut runs = self.runs.subscribe();
        tokio::time::timeout(PATIENCE, runs.wait_for(|runs| *runs >= count))
            .await
            .expect("the work never began")
            .unwrap();
    }
}
