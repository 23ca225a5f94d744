//! Recovery: work is finished without its caller.

mod accepted;
mod background;
mod cancel;
mod counting;
mod detached_limit;
mod failures;
mod fairness;
mod faults;
mod fronts;
mod inputs;
mod jobs;
mod nested;
mod nested_crashes;
mod outbox;
mod parking;
mod retry_after;
mod rules;
mod timing;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use once::admin::KeyReport;
use once::recovery::{ManualRecovery, Recoverable, Recovery};
use once::store::{ManualClock, MemoryStore, State};
use once::{Namespace, Once, OnceBuilder, RecordId, Status};
use once_tests::{Faulty, Work};

use crate::HOUR;
use crate::steps::{Effects, Failure, Outcome};

const KEY: &str = "key";
const INPUT: u32 = 7;

/// What a job's closure is given.
#[derive(Clone, Default)]
struct Shop {
    effects: Arc<Effects>,
    gate: Work,
}

/// A closure under a name that no other test uses.
#[derive(Clone)]
struct Job {
    name: String,
    shop: Shop,
    work: Arc<dyn Fn(Shop, u32) -> BoxFuture<'static, Outcome> + Send + Sync>,
}

/// One instance that has a job.
struct Instance {
    once: Once,
    job: Recoverable<u32, usize, Failure>,
    recovery: Option<ManualRecovery>,
    id: RecordId,
}

impl Job {
    fn new<F>(work: impl Fn(Shop, u32) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let work = Arc::new(move |shop, input| Box::pin(work(shop, input)) as BoxFuture<'static, Outcome>);
        Self { name: uuid::Uuid::new_v4().to_string(), shop: Shop::default(), work }
    }

    /// Charges its input, passes the gate, and mails.
    fn checkout() -> Self {
        Self::new(async |Shop { effects, gate }, input| {
            effects.step(&format!("charge {input}")).await?;
            gate.run().await;
            effects.at_most_once("mail").await
        })
    }

    fn effects(&self) -> Vec<String> {
        self.shop.effects.all()
    }

    /// No lease lapses unless a test says so.
    fn register(&self, builder: OnceBuilder) -> (Instance, Recovery) {
        let (once, Self { shop, work, .. }) = (builder.lease(HOUR).build().unwrap(), self.clone());
        let job = once.operation(&self.name).recover(move |input| work(shop.clone(), input)).unwrap();
        let (recovery, id) =
            (once.recovery().only([&self.name]), RecordId::new(Namespace::Function(&self.name), None, KEY));
        (Instance { once, job, recovery: None, id }, recovery)
    }

    /// An instance that recovers only in [`Instance::run_due`].
    fn on(&self, builder: OnceBuilder) -> Instance {
        let (instance, recovery) = self.register(builder);
        Instance { recovery: Some(recovery.manual().unwrap()), ..instance }
    }

    fn started_on(&self, builder: OnceBuilder) -> Instance {
        let (instance, recovery) = self.register(builder);
        recovery.start().unwrap();
        instance
    }

    /// Makes a first call, and leaves its key at the gate as a process that has died does.
    async fn die_on(&self, builder: OnceBuilder) {
        let dying = Self { shop: Shop { gate: Work::held(), ..self.shop.clone() }, ..self.clone() };
        let instance = dying.on(builder);
        let mut call = Box::pin(instance.call());
        tokio::select! { _ = &mut call => unreachable!(), () = dying.shop.gate.started(1) => {} }
        std::mem::forget(call);
    }
}

impl Instance {
    async fn call(&self) -> Outcome {
        self.job.execute(KEY, INPUT).await
    }

    async fn run_due(&self) -> usize {
        let attempts = self.recovery.as_ref().unwrap().run_due().await.unwrap();
        self.once.drain().await;
        attempts
    }

    async fn status(&self) -> Status<usize> {
        self.job.operation().status::<_, Failure>(KEY).await.unwrap()
    }

    async fn report(&self) -> KeyReport {
        self.once.describe(self.id).await.unwrap().unwrap()
    }

    async fn assert_parked(&self, reason: &str, attempts: u32) {
        let report = self.report().await;
        assert!(matches!(report.state, State::Parked(_)) && report.due_in.is_none(), "{report:?}");
        assert_eq!((report.park_reason.map(|reason| reason.as_str()), report.attempts), (Some(reason), Some(attempts)));
        assert_eq!((self.status().await, self.run_due().await), (Status::Parked, 0));
    }
}

/// A store that the engine takes for a shared one.
fn on_a_manual_clock() -> (impl Fn() -> OnceBuilder, ManualClock, Faulty) {
    let clock = ManualClock::new();
    let store = Faulty::over(MemoryStore::builder().clock(clock.clone()).build());
    let shared = store.clone();
    (move || Once::builder().store(shared.clone()), clock, store)
}
