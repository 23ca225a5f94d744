//! An observer that tests can read and wait on.

use std::sync::{Arc, Mutex};

use once::observe::{Event, Observer};
use tokio::sync::watch;

use crate::PATIENCE;

/// The names of outcomes, incidents and store operations, in order. Those of steps' outcomes are apart.
#[derive(Debug, Clone, Default)]
pub struct Events(watch::Sender<Vec<&'static str>>, Arc<Mutex<Vec<&'static str>>>);

impl Observer for Events {
    fn observe(&self, event: &Event) {
        let name = match event {
            Event::Request { outcome, .. } => outcome.as_str(),
            Event::Incident { kind, .. } => kind.as_str(),
            Event::StoreCall { operation, .. } => operation,
            Event::Step { outcome, .. } => return self.1.lock().unwrap().push(outcome.as_str()),
            Event::Intervention { action, .. } => action.as_str(),
            _ => return,
        };
        self.0.send_modify(|names| names.push(name));
    }
}

impl Events {
    pub fn count(&self, name: &str) -> usize {
        self.0.borrow().iter().filter(|seen| **seen == name).count()
    }

    pub fn steps(&self) -> Vec<&'static str> {
        self.1.lock().unwrap().clone()
    }

    pub async fn seen(&self, name: &str, times: usize) {
        let mut names = self.0.subscribe();
        let seen = names.wait_for(|names| names.iter().filter(|seen| **seen == name).count() >= times);
        let in_time = tokio::time::timeout(PATIENCE, seen).await.is_ok();
        assert!(in_time, "never saw {name} {times} times: {:?}", *self.0.borrow());
    }
}
