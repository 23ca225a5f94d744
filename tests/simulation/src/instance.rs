//! One process: a `Once` on a runtime of its own, which runs only when the scheduler says so.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};

use tokio::runtime::{Builder, Runtime};
use tokio::time::Instant;

use crate::service::Service;
use crate::settings::{Millis, duration, millis};
use crate::world::{ProcessFacts, Shared};

/// The time at which the runtime is running, and whom to wake when its clock moves on.
type ClockWatch = Arc<Mutex<Option<(Instant, Waker)>>>;

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// Tokio catches a task's panic, and nobody joins the engine's own tasks.
fn watch_for_panics() {
    static HOOK: std::sync::Once = std::sync::Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            print(panic);
        }));
    });
}

/// Dropping it is the process's death: its tasks' destructors run, but nothing that they spawn does.
pub(crate) struct Instance {
    pub(crate) service: Arc<Service>,
    /// When it runs next.
    pub(crate) wakes_at: Millis,
    /// Whether it did something when it last ran.
    pub(crate) was_active: bool,
    /// What its runtime's clock shows. It is behind `wakes_at` during a pause.
    clock: Millis,
    watch: ClockWatch,
    runtime: Runtime,
    world: Shared,
}

impl Instance {
    /// `position` is its place among the instances, which a process that replaces it takes.
    pub(crate) fn start(world: &Shared, position: usize) -> Self {
        let process = world.lock().processes.len();
        let now = world.lock().now;
        world.lock().processes.push(ProcessFacts { is_alive: true, is_stopping: false, is_first: position == 0 });
        watch_for_panics();
        let watch = ClockWatch::default();
        let watched = watch.clone();
        let wake_if_clock_moved = move || {
            if let Some((_, waker)) = watched.lock().unwrap().take_if(|(at, _)| *at < Instant::now()) {
                waker.wake();
            }
        };
        let mut builder = Builder::new_current_thread();
        let runtime = builder.enable_time().start_paused(true).on_thread_unpark(wake_if_clock_moved).build().unwrap();
        let service = {
            let _context = runtime.enter();
            Service::start(world, process)
        };
        Self { service, wakes_at: now, was_active: false, clock: now, watch, runtime, world: world.clone() }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }

    /// Runs all that is ready at `wakes_at`, and stops at its next timer or at `horizon`, before a task sees that time.
    ///
    /// Tokio does not tell when a runtime's next timer is due. But an idle runtime moves its paused clock there, and
    /// polls the future of `block_on` before the tasks that the timer has woken.
    pub(crate) fn run(&mut self, horizon: Millis) {
        let (now, paused_for, lines) = (self.wakes_at, self.wakes_at - self.clock, self.world.lock().log.len);
        let idle_for = self.runtime.block_on(async {
            if paused_for > 0 {
                tokio::time::advance(duration(paused_for)).await;
            }
            let (started, mut limit) = (Instant::now(), pin!(tokio::time::sleep(duration(horizon - now))));
            poll_fn(|cx| {
                let elapsed = started.elapsed();
                if !elapsed.is_zero() {
                    return Poll::Ready(millis(elapsed));
                }
                *self.watch.lock().unwrap() = Some((started, cx.waker().clone()));
                _ = limit.as_mut().poll(cx);
                Poll::Pending
            })
            .await
        });
        (self.clock, self.wakes_at) = (now + idle_for, now + idle_for);
        let mut world = self.world.lock();
        self.was_active = world.log.len > lines;
        world.require(!HAS_PANICKED.take(), format_args!("a task of process {} panicked", self.service.process));
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.world.lock().processes[self.service.process].is_alive = false;
    }
}
