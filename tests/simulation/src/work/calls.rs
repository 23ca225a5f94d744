//! The guarded calls that work makes, and their undoing.

use futures_util::future::{BoxFuture, join};
use once::Step;

use super::plan::{CallSpec, Place, UNDO_CALL};
use super::run::{Failure, Run, sleep};
use crate::callers::Request;
use crate::settings::{LEASE, duration, pick};
use crate::tally::Event;
use crate::world::{CallId, Key, Shared};

/// The bit of a step's value which says that its call failed.
const SWALLOWED: u32 = 1 << 30;

/// Tells the world if it is dropped, by a timeout or with its caller.
struct OpenCall<'a> {
    world: &'a Shared,
    call: CallId,
    spec: CallSpec,
}

impl Drop for OpenCall<'_> {
    fn drop(&mut self) {
        self.world.lock().drop_inner_call(self.call, self.spec);
    }
}

impl Run<'_> {
    pub(super) async fn place_call(&self, spec: CallSpec) -> Result<(), Failure> {
        match spec.place {
            Place::BetweenSteps => self.call_with_repeat(spec).await,
            Place::StepUnderTimeout => self.step_under_timeout(spec).await,
            _ => self.step_around(spec).await,
        }
    }

    pub(super) async fn fan_out(&self, [one, other]: [CallSpec; 2], is_concurrent: bool) -> Result<(), Failure> {
        let (one, other) = match is_concurrent {
            true => join(self.place_call(one), self.place_call(other)).await,
            false => (self.place_call(one).await, self.place_call(other).await),
        };
        if one.is_err() && other.is_ok() {
            self.world.lock().count(Event::FanOutWentOn);
        }
        one.and(other)
    }

    pub(super) async fn undo(&self, callee: Key) -> Result<(), Failure> {
        let effect = |step| {
            self.world.lock().begin_undo(callee);
            self.effect(UNDO_CALL, step)
        };
        let result = once::step(UNDO_CALL.name, effect).await;
        self.world.lock().check_step_result(self.call, UNDO_CALL, &result);
        result.map(drop)
    }

    async fn step_under_timeout(&self, spec: CallSpec) -> Result<(), Failure> {
        let limit = self.world.with(|world| match world.chance(world.settings.odds.timeout) {
            true => {
                let longest = pick(&mut world.rng, &[30, 60, LEASE]);
                world.rng.u64(1..longest)
            }
            false => LEASE * 100,
        });
        let result = tokio::time::timeout(duration(limit), self.step_around(spec)).await;
        result.unwrap_or_else(|_| {
            self.world.lock().note_timeout(self.call, spec.callee);
            Err(Failure::Own)
        })
    }

    async fn step_around(&self, spec: CallSpec) -> Result<(), Failure> {
        let result = once::step(spec.step().name, |step| self.call_in_step(spec, step)).await;
        self.world.lock().check_step_result(self.call, spec.step(), &result);
        if result? & SWALLOWED == 0 { Ok(()) } else { Err(Failure::Own) }
    }

    async fn call_in_step(&self, spec: CallSpec, step: Step) -> Result<u32, Failure> {
        if spec.place == Place::AlwaysRetriedStep {
            step.always_retry();
        }
        self.world.lock().begin_step(self.call, spec.step());
        let result = self.call_with_repeat(spec).await;
        let mut world = self.world.lock();
        let value = world.new_value();
        world.end_step(self.call, spec.step(), result.is_ok().then_some(value), result.is_ok(), false);
        if result.is_err() && spec.place == Place::SwallowingStep {
            world.note_swallowed(self.call, spec.callee, value | SWALLOWED);
            return Ok(value | SWALLOWED);
        }
        result.map(|()| value)
    }

    async fn call_with_repeat(&self, spec: CallSpec) -> Result<(), Failure> {
        let result = self.call(spec).await;
        if result.is_ok() || !spec.is_repeated {
            return result;
        }
        let pause = self.world.with(|world| pick(&mut world.rng, &[0, 20, LEASE]));
        sleep(pause).await;
        self.call(spec).await
    }

    /// The callee's error is not passed on, so the engine cannot learn from it that the call is unfinished.
    fn call(&self, spec: CallSpec) -> BoxFuture<'_, Result<(), Failure>> {
        Box::pin(async move {
            let request = Request::plain(spec.callee, 0);
            let call = self.world.lock().begin_inner_call(self.call, request);
            let _open = OpenCall { world: self.world, call, spec };
            let execution = self.service.execute(call, request).await;
            let mut world = self.world.lock();
            world.check_answer(call, &execution.result, execution.replayed);
            world.end_inner_call(call, spec, &execution.result);
            match execution.result {
                Ok(_) => Ok(()),
                Err(Failure::Declined(_)) => Err(Failure::Declined(world.new_value())),
                Err(_) => Err(Failure::Own),
            }
        })
    }
}
