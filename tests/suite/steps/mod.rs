//! Steps: a retry resumes after those that have a result.

mod crashes;
mod faults;
mod fronts;
mod generated;
mod messages;
mod network;
mod parked;
mod paths;
mod rules;
pub(crate) mod transactions;

use std::sync::Mutex;

use once::{Error, Namespace, Once, Operation, RecordId};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("the work's own")]
    Own,
    #[error(transparent)]
    Once(#[from] Error),
}

pub(crate) type Outcome<T = usize> = Result<T, Failure>;

/// The effects that have happened, in order.
#[derive(Default)]
pub(crate) struct Effects(Mutex<Vec<String>>);

impl Effects {
    /// Returns the effect's place, from 1.
    pub(crate) fn add(&self, name: impl ToString) -> Outcome {
        let mut effects = self.0.lock().unwrap();
        effects.push(name.to_string());
        Ok(effects.len())
    }

    /// Has the effect, and then fails.
    pub(crate) fn fail(&self, name: &str) -> Outcome {
        self.add(name).and(Err(Failure::Own))
    }

    pub(crate) fn all(&self) -> Vec<String> {
        self.0.lock().unwrap().clone()
    }

    pub(crate) async fn step(&self, name: &str) -> Outcome {
        once::step(name, async |_| self.add(name)).await
    }

    pub(crate) async fn at_most_once(&self, name: &str) -> Outcome {
        once::step_at_most_once(name, async |_| self.add(name)).await
    }
}

/// One key that no other test uses.
#[derive(Clone)]
pub(crate) struct Key {
    pub(crate) id: RecordId,
    pub(crate) once: Once,
    text: String,
}

impl Key {
    pub(crate) fn new(once: Result<Once, once::ConfigError>) -> Self {
        let text = uuid::Uuid::new_v4().to_string();
        Self { id: RecordId::new(Namespace::Function("checkout"), None, &text), once: once.unwrap(), text }
    }

    /// The same key, as another instance serves it.
    pub(crate) fn on(&self, once: Result<Once, once::ConfigError>) -> Self {
        Self { once: once.unwrap(), ..self.clone() }
    }

    pub(crate) fn operation(&self) -> Operation {
        self.once.operation("checkout")
    }

    pub(crate) async fn run(&self, work: impl Future<Output = Outcome>) -> Outcome {
        self.run_with(0, work).await
    }

    pub(crate) async fn run_with(&self, input: u32, work: impl Future<Output = Outcome>) -> Outcome {
        self.operation().execute(&self.text, &input, || work).await
    }

    /// Runs `steps`, and fails after them.
    pub(crate) async fn fail_after(&self, steps: impl Future<Output = Outcome>) {
        let result = self.run(async { steps.await.and(Err(Failure::Own)) }).await;
        assert!(matches!(result, Err(Failure::Own)), "{result:?}");
    }
}

#[track_caller]
pub(crate) fn assert_misuse<T: std::fmt::Debug>(result: Outcome<T>, words: &[&str]) {
    let Err(Failure::Once(Error::Config(error))) = result else { panic!("{result:?}") };
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[track_caller]
pub(crate) fn refusal<T: std::fmt::Debug>(result: Outcome<T>) -> Error {
    let Err(Failure::Once(error)) = result else { panic!("{result:?}") };
    error
}
