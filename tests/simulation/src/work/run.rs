//! One attempt's way through its stages.

use futures_util::future::join;
use once::{Error, Step};
use serde::{Deserialize, Serialize};

use super::plan::{CHARGE, OnFailure, Stage, StepSpec, UNDO, Work};
use crate::checks::Ending;
use crate::service::Service;
use crate::settings::{LEASE, Millis, duration};
use crate::world::{CallId, Key, Shared};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Failure {
    Once(Error),
    /// Of a step's closure, of code between steps, or of a callee.
    Own,
    /// It is final, and so is stored like an answer.
    Declined(u32),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Once(error)
    }
}

pub(crate) async fn run(service: &Service, call: CallId, key: Key) -> Result<u32, Failure> {
    let world = &service.world;
    let works = world.lock().works.clone();
    world.lock().begin_run(call);
    let mut run = Run { service, world, call, ending: Ending::Interrupted };
    let result = run.stages(&works[key]).await.map(|()| world.lock().new_value());
    run.ending = result.as_ref().map_or(Ending::Failed, |answer| Ending::Answered(*answer));
    result
}

/// What work does under `fail_open`. Its step must just run, and write nothing.
pub(crate) async fn run_unguarded(world: &Shared) -> Result<u32, Failure> {
    once::step("unguarded", async |_| Ok(world.lock().new_value())).await
}

/// Tells the world how the work ended when it is dropped, so that a cancellation is seen too.
pub(super) struct Run<'a> {
    pub(super) service: &'a Service,
    pub(super) world: &'a Shared,
    pub(super) call: CallId,
    ending: Ending,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.world.lock().end_run(self.call, self.ending);
    }
}

impl Run<'_> {
    async fn stages(&self, work: &Work) -> Result<(), Failure> {
        for stage in &work.stages {
            match *stage {
                Stage::Code => {
                    self.take_time().await;
                    self.may_fail().map_err(|failure| self.may_be_final(work, failure))?;
                }
                Stage::Step(step) => self.step(step).await?,
                Stage::Optional(step) => _ = self.step(step).await,
                Stage::SideBySide(one, other, delay) => {
                    let later = async {
                        sleep(delay).await;
                        self.step(other).await
                    };
                    let (one, other) = join(self.step(one), later).await;
                    one.and(other)?;
                }
                Stage::Charge if self.step(CHARGE).await.is_ok() => {}
                Stage::Charge => return self.step(UNDO).await,
                Stage::Call(call, on_failure) => {
                    let Err(failure) = self.place_call(call).await else { continue };
                    match on_failure {
                        OnFailure::GoOn => {}
                        OnFailure::PassUp => return Err(failure),
                        OnFailure::UndoAtLast if !gives_up(&failure) => return Err(failure),
                        OnFailure::Undo | OnFailure::UndoAtLast => return self.undo(call.callee).await,
                    }
                }
                Stage::FanOut { calls, is_concurrent } => self.fan_out(calls, is_concurrent).await?,
            }
        }
        Ok(())
    }

    async fn step(&self, spec: StepSpec) -> Result<(), Failure> {
        let effect = |step| self.effect(spec, step);
        let result = match spec.is_at_most_once {
            true => once::step_at_most_once(spec.name, effect).await,
            false => once::step(spec.name, effect).await,
        };
        self.world.lock().check_step_result(self.call, spec, &result);
        result.map(drop)
    }

    pub(super) async fn effect(&self, spec: StepSpec, step: Step) -> Result<u32, Failure> {
        self.world.lock().begin_step(self.call, spec);
        self.take_time().await;
        let result = self.may_fail();
        let mut world = self.world.lock();
        // A call that failed may have had its effect.
        let effect = (result.is_ok() || world.rng.u8(..3) == 0).then(|| world.new_value());
        let allows_retry = spec.is_at_most_once && effect.is_none() && world.rng.bool();
        if allows_retry {
            step.allow_retry();
        }
        let value = effect.filter(|_| result.is_ok());
        world.end_step(self.call, spec, effect, value.is_some(), allows_retry);
        value.ok_or(Failure::Own)
    }

    async fn take_time(&self) {
        let time = self.world.with(|world| match world.rng.u8(..12) {
            0 => world.rng.u64(LEASE / 3..LEASE * 3 / 2),
            1..3 => 0,
            _ => world.rng.u64(1..30),
        });
        sleep(time).await;
    }

    fn may_fail(&self) -> Result<(), Failure> {
        if self.world.with(|world| world.chance(world.settings.odds.failure)) { Err(Failure::Own) } else { Ok(()) }
    }

    fn may_be_final(&self, work: &Work, failure: Failure) -> Failure {
        let mut world = self.world.lock();
        if work.is_callee && world.chance(30) { Failure::Declined(world.new_value()) } else { failure }
    }
}

fn gives_up(failure: &Failure) -> bool {
    once::attempt().is_last() || matches!(failure, Failure::Once(Error::StepFailed(_)) | Failure::Declined(_))
}

/// Zero is no wait at all, as the engine sees it.
pub(super) async fn sleep(time: Millis) {
    if time > 0 {
        tokio::time::sleep(duration(time)).await;
    }
}
