//! The application in one process: its `Once`, and the way from a call to its work.

use std::sync::{Arc, Weak};

use axum::Router;
use once::codec::{KeepErrors, MessagePack};
use once::observe::{Event, Incident};
use once::recovery::Recoverable;
use once::{Compare, Execution, Namespace, Once, OnceBuilder, Operation, RecordId};
use serde::{Deserialize, Serialize};

use crate::callers::Request;
use crate::checks::keep_unfinished_of;
use crate::jobs::Workers;
use crate::network::Link;
use crate::router;
use crate::settings::{Front, KEEP_UNFINISHED, LEASE, RESUME_WITHIN, duration};
use crate::work::{self, Failure, Work};
use crate::world::{CallId, Key, Process, Shared};

tokio::task_local! {
    /// Recovery's tasks have none, and nor has `background` work.
    pub(crate) static CALLER: CallId;
}

type KeepDeclines = KeepErrors<fn(&Failure) -> bool>;
type RecoverableWork = Recoverable<Order, u32, Failure, MessagePack, KeepDeclines>;

/// A struct, since only a struct's fingerprint depends on `compare`.
#[derive(Serialize, Deserialize)]
struct Order {
    input: u8,
}

pub(crate) struct Service {
    once: Once,
    /// The operator's. A request's claim has the builder's `keep_unfinished`, which must differ from an operator's.
    pub(crate) admin: Once,
    pub(crate) process: Process,
    pub(crate) world: Shared,
    /// `None` if callers use the executor.
    pub(crate) router: Option<Router>,
    /// `None` unless it is a history of jobs.
    pub(crate) workers: Option<Arc<Workers>>,
    /// By key.
    recoverables: Vec<Option<RecoverableWork>>,
}

/// The service as its own work holds it. A strong reference would keep a dead process in memory.
#[derive(Clone)]
pub(crate) struct Handle(Weak<Service>);

impl Handle {
    pub(crate) async fn work(self, key: Key, input: u8) -> Result<u32, Failure> {
        self.0.upgrade().expect("a dead process runs nothing").work(key, input).await
    }
}

pub(crate) fn record_id(key: Key, work: &Work) -> RecordId {
    let name = operation_name(key);
    let namespace = match work.front {
        Front::Executor => Namespace::Function(&name),
        Front::Handler | Front::Background => Namespace::Handlers,
        Front::Layer => Namespace::Layer,
    };
    RecordId::new(namespace, None, &key.to_string())
}

fn operation_name(key: Key) -> String {
    format!("work {key}")
}

impl Service {
    /// Starts recovery too, on the current runtime, if the history has it.
    pub(crate) fn start(world: &Shared, process: Process) -> Arc<Self> {
        let settings = world.lock().settings;
        let works = world.lock().works.clone();
        let admin = builder(world, process).build().unwrap();
        let once = match settings.front {
            Front::Executor => admin.clone(),
            _ => builder(world, process).keep_unfinished(keep_unfinished_of(0)).build().unwrap(),
        };
        let service = Arc::new_cyclic(|service| {
            let handle = Handle(service.clone());
            let register = |(key, work): (Key, &Work)| {
                let handle = handle.clone();
                (work.recovers && work.front == Front::Executor).then(|| {
                    let operation = operation(&once, key, work).keep_unfinished(keep_unfinished_of(0));
                    operation.recover(move |order: Order| handle.clone().work(key, order.input)).unwrap()
                })
            };
            let recoverables = works.iter().enumerate().map(register).collect();
            let router = works.first().and_then(|work| router::build(work, &once, handle));
            let workers = settings.has_jobs.then(|| Workers::start(&once, world, process));
            Self { once, admin, process, world: world.clone(), router, workers, recoverables }
        });
        if settings.has_recovery && !settings.has_jobs {
            service.start_recovery(&works);
        }
        service
    }

    fn start_recovery(self: &Arc<Self>, works: &[Work]) {
        let recovered = works.iter().enumerate().filter(|(_, work)| work.recovers);
        let names = recovered.map(|(key, work)| router::handler_name(work).map_or(operation_name(key), String::from));
        let recovery = self.once.recovery().provide(Handle(Arc::downgrade(self))).only(names);
        // With one slot on the first instance and none on the others, `background` work is often queued.
        let is_first = self.world.lock().processes[self.process].is_first;
        let slots = if works[0].front == Front::Background && works.len() <= 2 { usize::from(is_first) } else { 64 };
        recovery.concurrency(slots).start().unwrap();
    }

    /// Calls a key's work through the executor.
    pub(crate) async fn execute(&self, call: CallId, request: Request) -> Execution<u32, Failure> {
        let Request { key, input, wait, .. } = request;
        if let Some(recoverable) = &self.recoverables[key] {
            return CALLER.scope(call, recoverable.attempt(&key, Order { input })).await;
        }
        let operation = operation(&self.once, key, &self.world.lock().works[key]);
        let operation = operation.wait(duration(wait)).keep_unfinished(keep_unfinished_of(call));
        CALLER.scope(call, operation.attempt(&key, &Order { input }, || self.work(key, input))).await
    }

    async fn work(&self, key: Key, input: u8) -> Result<u32, Failure> {
        let caller = CALLER.try_get().ok();
        if caller.is_some_and(|caller| self.world.lock().begins_unguarded(caller)) {
            return work::run_unguarded(&self.world).await;
        }
        let call = self.world.lock().find_attempt(self.process, caller, key, input);
        let result = work::run(self, call, key).await;
        self.world.lock().note_result(key, &result);
        result
    }

    /// The scheduler then replaces the process.
    pub(crate) async fn shut_down(self: Arc<Self>) {
        self.world.lock().jobs.note_shutdown();
        self.world.lock().begin_shutdown(self.process);
        self.once.shutdown().await;
        self.world.lock().note_shutdown(self.process);
    }
}

fn builder(world: &Shared, process: Process) -> OnceBuilder {
    let settings = world.lock().settings;
    let compare = world.lock().compare_of(process);
    let observed = world.clone();
    Once::builder()
        .store(Link { world: world.clone(), process })
        .runtime(tokio::runtime::Handle::current())
        .observer(move |event: &Event| observe(&observed, process, event))
        .lease(duration(LEASE))
        .ttl(duration(settings.ttl))
        .resume_within(duration(RESUME_WITHIN))
        .keep_unfinished(duration(KEEP_UNFINISHED))
        .store_timeout(duration(settings.store_timeout))
        .auto_sweep(duration(settings.auto_sweep))
        .on_interrupt(settings.on_interrupt)
        .wait(duration(settings.wait))
        .max_attempts(settings.max_attempts)
        .fail_open(settings.fail_open)
        .compare(compare)
}

fn operation(once: &Once, key: Key, work: &Work) -> Operation<MessagePack, KeepDeclines> {
    let is_final: fn(&Failure) -> bool = |failure| matches!(failure, Failure::Declined(_));
    let operation = once.operation(&operation_name(key)).max_attempts(work.max_attempts).store_err(is_final);
    // A mismatch is an ordinary failure, so a caller would undo a callee that another instance had finished.
    if work.is_callee { operation.compare(Compare::Bytes) } else { operation }
}

fn observe(world: &Shared, process: Process, event: &Event) {
    match (event, CALLER.try_get()) {
        _ if world.lock().settings.has_jobs => {}
        (Event::Incident { kind: Incident::Parked, id, .. }, _) => world.lock().note_parked_incident(process, id),
        (Event::StoreCall { failed, .. }, Ok(call)) => world.lock().note_store_call(call, *failed),
        _ => {}
    }
}
