//! Taking one key that is due, and running its work.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::Instrument;

use super::arguments::loading::{Loading, Unloadable};
use super::item::{LINK_IT, LoadedWork, Loader};
use super::observed::recovery_span;
use super::recovered::{RECOVERED, Recovered};
use crate::engine::{
    AbandonedKey, ActiveAttempt, Admission, CallSettings, ClaimRequest, Lease, RecoveryRequest, Start, Ticket, WorkName,
};
use crate::error::Error;
use crate::format::journal::Journal;
use crate::format::status::Phase;
use crate::format::{Fingerprints, RecordId};
use crate::instance::Once;
use crate::store::Stored;

/// After this many deaths in a row, a key runs beside no other such key. So an input that kills the process does not
/// get the keys that were recovered with it parked.
const SUSPECT_DEATHS: u8 = 3;

/// Why a key was not taken.
pub(super) enum Skip {
    /// It has changed since it was listed, and a later listing has it if it becomes due again.
    Changed,
    /// The store failed, or the key must wait for its turn.
    Later,
    /// This instance cannot run the key as it is.
    Declined,
}

/// Claims a key that is due within `horizon`, and returns its attempt with that attempt's `detached_limit`.
///
/// `read` is the key and a time from before it was read, if that has just been done.
pub(super) async fn take(
    once: &Once,
    id: RecordId,
    read: Option<(Stored, Instant)>,
    horizon: Duration,
    suspects: &Arc<Semaphore>,
) -> Result<(impl Future<Output = ()> + use<>, Duration), Skip> {
    let engine = once.engine();
    let (read_at, read) = match read {
        Some((stored, read_at)) => (read_at, engine.decode(id, stored).map(Some)),
        None => (Instant::now(), engine.read(id).await),
    };
    let (key, journal) = match read {
        Ok(read) => read.ok_or(Skip::Changed)?,
        Err(Error::RecordUnreadable) => return Err(decline(id, None, Unloadable::unreadable())),
        Err(_) => return Err(Skip::Later),
    };
    if !key.is_abandoned() {
        // On SQLite a heartbeat can put a lease's end off without a write, so no later listing would have the key.
        let is_nearly_due = key.recovered_in().is_some_and(|due_in| due_in < Duration::from_millis(2));
        return Err(if is_nearly_due { Skip::Later } else { Skip::Changed });
    }
    let Some(due_in) = key.recovered_in() else {
        // The key keeps its owner, whose late write can make it due again. So it must not be remembered as declined.
        engine.park(id, &key).await;
        return Err(Skip::Changed);
    };
    if due_in > horizon {
        return Err(Skip::Changed);
    }
    let (header, arguments) = match journal {
        Ok(Journal { header: Some(header), input: Some(arguments), .. }) => (header, arguments),
        other => {
            engine.decline(id, &key).await;
            let reason = other.map_or_else(|_| Unloadable::unreadable(), |_| Unloadable("its input is lost".into()));
            return Err(decline(id, None, reason));
        }
    };
    let name = Arc::<str>::from(header.operation.as_str());
    let registry = once.registry();
    if registry.leaves_out(&name) {
        return Err(Skip::Declined);
    }
    if engine.shutdown.initialized() && engine.is_shared() {
        return Err(Skip::Later);
    }
    let loader =
        registry.loader(&name).ok_or_else(|| Unloadable(format!("this build has no work of that name; {LINK_IT}")));
    let (work, options) = match loader.and_then(|loader| Ok((load(&loader, arguments.clone())?, loader.options))) {
        Ok(loaded) => loaded,
        // A shutdown empties the registry.
        Err(_) if engine.shutdown.initialized() => return Err(Skip::Later),
        Err(reason) => {
            engine.decline(id, &key).await;
            return Err(decline(id, Some(&name), reason));
        }
    };
    let is_suspect = key.status.phase == Phase::Running && key.deaths() >= SUSPECT_DEATHS;
    let turn = is_suspect.then(|| suspects.clone().try_acquire_owned()).transpose().map_err(|_| Skip::Later)?;

    let fingerprints = Fingerprints::new(key.found.row.fingerprint, []);
    let settings = engine.defaults.with(&options);
    let mut request = ClaimRequest::new(id, None, fingerprints, settings, WorkName::Operation(name));
    request.origin.is_unattended = true;
    let would_drop = Box::new(|_: &_, _: &_| false);
    request.recovery = Some(Box::new(RecoveryRequest { header, arguments, start: Start::Foreground, would_drop }));
    let claim = Box::pin(engine.take_over::<Lease>(&request, AbandonedKey { key, read_at }));
    let lease = match claim.await {
        Ok(Admission::Run(lease, _)) => lease,
        // A key that was only locked is in progress too, and has no new due time to be listed by.
        Err(Error::InProgress | Error::Store(_) | Error::Config(_)) => return Err(Skip::Later),
        _ => return Err(Skip::Changed),
    };
    let (attempt, limit) = attempt(once, request, lease, work);
    Ok((attempt.map(|()| drop(turn)), limit))
}

/// The attempt that runs `work` under a claim that has been won, and its `detached_limit`.
pub(super) fn attempt(
    once: &Once,
    request: ClaimRequest,
    lease: Lease,
    work: LoadedWork,
) -> (impl Future<Output = ()> + use<>, Duration) {
    let name = request.recovery.as_ref().map_or("", |recovery| &recovery.header.operation);
    let span = recovery_span(name, lease.attempt());
    let limit = detached_limit(lease.attempt(), &request.settings);
    let recovered = Cell::new(Some(Recovered { once: once.clone(), request, lease }));
    (RECOVERED.scope(recovered, work).instrument(span), limit)
}

/// How long this attempt may go on without a caller and without progress.
pub(super) fn detached_limit(attempt: &ActiveAttempt, settings: &CallSettings) -> Duration {
    attempt.lock_run().claim().map_or(settings.detached_limit, |claim| claim.detached_limit(settings.detached_limit))
}

fn decline(id: RecordId, name: Option<&str>, Unloadable(reason): Unloadable) -> Skip {
    tracing::warn!(%id, name, reason, "recovery leaves an idempotency key for another build");
    Skip::Declined
}

pub(super) fn load(loader: &Loader, arguments: bytes::Bytes) -> Result<LoadedWork, Unloadable> {
    let load = || {
        let mut loading = Loading::new(&loader.parameters, arguments)?;
        let work = (loader.load)(&mut loading)?;
        loading.finish().map(|()| work)
    };
    // Before the claim no attempt is counted, so a panic here would be repeated without end.
    catch_unwind(AssertUnwindSafe(load)).unwrap_or_else(|_| Err(Unloadable("decoding its input panics".into())))
}
