//! The guarded work of a key, as an application would write it.

use fastrand::Rng;
use futures_util::future::join;
use once::{Error, Step};

use crate::checks::Ending;
use crate::settings::{LEASE, Millis, duration, pick};
use crate::world::{CallId, Key, Shared};

/// Every attempt goes through the same stages. Their failures and durations differ.
#[derive(Debug, Clone)]
pub(crate) struct Work(Vec<Stage>);

#[derive(Debug, Clone, Copy)]
enum Stage {
    /// Code that is no step. It takes time, and may fail.
    Code,
    /// Its error is passed up.
    Step(StepSpec),
    /// The work goes on after any error of it.
    Optional(StepSpec),
    /// The second starts after a delay, so it may follow the first one's failure.
    SideBySide(StepSpec, StepSpec, Millis),
    /// After any error of [`CHARGE`], the work calls [`UNDO`] and gives its final answer.
    Charge,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StepSpec {
    pub(crate) name: &'static str,
    pub(crate) is_at_most_once: bool,
}

impl std::fmt::Debug for StepSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.name, if self.is_at_most_once { " (at most once)" } else { "" })
    }
}

pub(crate) const CHARGE: StepSpec = StepSpec { name: "charge", is_at_most_once: false };
pub(crate) const UNDO: StepSpec = StepSpec { name: "undo", is_at_most_once: false };

#[derive(Debug)]
pub(crate) enum Failure {
    Once(Error),
    /// Of a step's closure, or of code between steps.
    Own,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Once(error)
    }
}

impl Work {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        if rng.u8(..5) == 0 {
            return Self(vec![Stage::Code]);
        }
        let (mut stages, mut has_charge) = (Vec::new(), false);
        for names in [["a", "b"], ["c", "d"], ["e", "f"]].into_iter().take(rng.usize(1..4)) {
            let [one, other] = names.map(|name| StepSpec { name, is_at_most_once: rng.u8(..3) == 0 });
            stages.extend(rng.bool().then_some(Stage::Code));
            stages.push(match rng.u8(..8) {
                0 => Stage::Optional(one),
                1 | 2 => Stage::SideBySide(one, other, pick(rng, &[0, 0, 20])),
                3 | 4 if !std::mem::replace(&mut has_charge, true) => Stage::Charge,
                _ => Stage::Step(one),
            });
        }
        stages.extend(rng.bool().then_some(Stage::Code));
        Self(stages)
    }
}

pub(crate) async fn run(world: &Shared, call: CallId, key: Key) -> Result<u32, Failure> {
    let work = world.lock().works[key].clone();
    world.lock().begin_run(call);
    let mut run = Run { world, call, ending: Ending::Interrupted };
    let result = run.stages(&work).await.map(|()| world.lock().new_value());
    run.ending = result.as_ref().map_or(Ending::Failed, |answer| Ending::Answered(*answer));
    result
}

/// Tells the world how the work ended when it is dropped, so that a cancellation is seen too.
struct Run<'a> {
    world: &'a Shared,
    call: CallId,
    ending: Ending,
}

impl Drop for Run<'_> {
    fn drop(&mut self) {
        self.world.lock().end_run(self.call, self.ending);
    }
}

impl Run<'_> {
    async fn stages(&self, work: &Work) -> Result<(), Failure> {
        for stage in &work.0 {
            match *stage {
                Stage::Code => {
                    self.take_time().await;
                    self.may_fail()?;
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

    async fn effect(&self, spec: StepSpec, step: Step) -> Result<u32, Failure> {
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
}

/// Zero is no wait at all, as the engine sees it.
async fn sleep(time: Millis) {
    if time > 0 {
        tokio::time::sleep(duration(time)).await;
    }
}
