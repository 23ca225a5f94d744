//! An operator who follows `docs/reference/runbook.md`, and can ask the world whether an effect happened.

use std::sync::Arc;

use axum::response::IntoResponse;
use futures_util::StreamExt;
use once::admin::{KeyReport, StepReport, StepState};
use once::store::State;
use once::{OnInterrupt, Resolution};

use crate::service::Service;
use crate::settings::Front;
use crate::work::Work;
use crate::world::{Key, World, note};

#[derive(Debug)]
enum Action<'a> {
    Resolve(u32),
    ResolveStep(&'a str, u32),
    ForgetStep(&'a str),
    Retry,
}

/// Lists the unfinished keys, and makes one change to each that needs it, or to `only` that one.
pub(crate) async fn make_round(service: Arc<Service>, only: Option<Key>) {
    let Service { admin: once, world, .. } = &*service;
    let mut reports = once.unfinished();
    while let Some(Ok(report)) = reports.next().await {
        let (id, key) = (report.id, world.lock().key(&report.id));
        let action = world.with(|world| only.is_none_or(|only| only == key).then(|| decide(world, key, &report))?);
        let Some(action) = action else { continue };
        world.with(|world| note!(world, "operator: key {key} is {:?}, so {action:?}", report.state));
        let is_request = world.lock().works[key].front != Front::Executor;
        let result = match action {
            Action::Resolve(answer) if is_request => {
                once.resolve(id, Resolution::response(answer.to_string().into_response())).await
            }
            Action::Resolve(answer) => once.resolve(id, Resolution::value(&answer)).await,
            Action::ResolveStep(step, value) => once.resolve_step(id, step, Resolution::value(&value)).await,
            Action::ForgetStep(step) => once.forget_step(id, step).await,
            Action::Retry => once.retry(id).await,
        };
        world.with(|world| {
            note!(world, "operator: {action:?} of key {key} gives {:?}", result.map_err(|error| error.to_string()))
        });
    }
}

fn decide<'a>(world: &mut World, key: Key, report: &'a KeyReport) -> Option<Action<'a>> {
    let is_blocked = match report.state {
        State::Parked(_) => true,
        State::Interrupted(_) => world.settings.on_interrupt == OnInterrupt::Hold,
        State::Suspended(_) => false,
        _ => return None,
    };
    // The key's work is finished by hand.
    if world.chance(20) {
        return Some(Action::Resolve(world.new_value()));
    }
    let Some(step) = report.steps.iter().find(|step| needs_settling(&world.works[key], step)) else {
        return is_blocked.then_some(Action::Retry);
    };
    match world.effect_of(key, &step.name) {
        Some(value) => Some(Action::ResolveStep(&step.name, value)),
        // Work that is only paused may yet have the effect.
        None if world.has_live_run(key) => None,
        None => Some(Action::ForgetStep(&step.name)),
    }
}

/// A failure that the work has undone something for must stand.
fn needs_settling(work: &Work, step: &StepReport) -> bool {
    step.state == StepState::OutcomeUnknown || step.saved_failures > 0 && !work.undoes(&step.name)
}
