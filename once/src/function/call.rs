//! One call of a guarded function, for the attribute and the executor alike.

use bytes::Bytes;

use super::caller::{CallState, ReportOnDrop, begin_call};
use super::codec::contract::Codec;
use super::errors::{CarriesRefusal, ErrorPolicy};
use crate::engine::{ClaimRequest, Options, Ticket, WorkName, WorkResult};
use crate::error::{BoxError, Error};
use crate::format::input::Text;
use crate::format::record::{self, Kind};
use crate::format::{Fingerprints, Namespace, RecordId, check_key_length};
use crate::instance::{NotRun, Once, Runner, unsettled};
use crate::observe::Outcome;

/// A call's result, and whether it was a replay. Returned by [`Operation::attempt`](crate::Operation::attempt).
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct Execution<T, E> {
    /// What the work returned, now or the first time, or why it was refused.
    pub result: Result<T, E>,
    /// Whether `result` came from the store.
    pub replayed: bool,
}

impl<T, E: CarriesRefusal> Execution<T, E> {
    fn refused(record: Option<RecordId>, error: Error) -> Self {
        Self { result: Err(unsettled::deliver(record, None, error, E::from_refusal)), replayed: false }
    }
}

/// A call's id and fingerprint. It borrows nothing, so the arguments can then move into the work.
#[derive(Debug)]
pub struct PreparedCall {
    pub(crate) once: Once,
    pub(crate) request: ClaimRequest,
}

impl PreparedCall {
    pub(super) fn new(
        once: Once,
        name: Result<(&str, WorkName), Error>,
        options: &Options,
        key: &Text,
        scope: Option<&Text>,
        fingerprints: Result<Fingerprints, Error>,
    ) -> Result<Self, Error> {
        let engine = once.engine();
        let settings = engine.defaults.with(options);
        let identify = || {
            settings.check()?;
            let key = key.as_key()?;
            check_key_length(key.as_bytes(), engine.max_key_len)?;
            let scope = scope.map(Text::as_scope).transpose()?;
            let (name, work_name) = name?;
            Ok((RecordId::new(Namespace::Function(name), scope, key), fingerprints?, work_name))
        };
        let (id, fingerprints, name) = identify().inspect_err(|error: &Error| engine.monitor.count(error.outcome()))?;
        Ok(Self { once, request: ClaimRequest::new(id, None, fingerprints, settings, name) })
    }
}

/// Runs or replays a call. With `recovered`, its key is claimed already.
pub(crate) async fn run<K: Ticket, T, E: CarriesRefusal, F: Future<Output = Result<T, E>>>(
    call: Result<PreparedCall, Error>,
    recovered: Option<K>,
    codec: &impl Codec<T>,
    errors: &impl ErrorPolicy<E>,
    work: impl FnOnce(K::Connection) -> F,
) -> Execution<T, E> {
    let PreparedCall { once, mut request } = match call {
        Ok(call) => call,
        Err(error) => return Execution::refused(None, error),
    };
    let id = request.id;
    // Before the runner, so that an attempt which is dropped has ended when this asks how.
    let mut report = ReportOnDrop::new(id);
    let admitted = match (recovered, begin_call()) {
        (Some(ticket), _) => Ok(Runner::recovered(&once, ticket)),
        (None, Ok(origin)) => {
            request.origin = origin;
            request.may_store_error = errors.may_store();
            Runner::<K>::admit(&once, &request).await
        }
        (None, Err(error)) => Err(NotRun::Refused(id, error)),
    };
    drop(request);
    let runner = match admitted {
        Ok(runner) => runner,
        Err(not_run) => {
            let result = match not_run {
                NotRun::Replay(_, record) => replay(record, codec, errors),
                NotRun::Accepted(..) => Err(Error::InProgress),
                NotRun::Refused(_, error) => Err(error),
            };
            once.engine().monitor.count(result.as_ref().map_or_else(Error::outcome, |_| Outcome::Replayed));
            if !result.as_ref().is_err_and(Error::may_still_succeed) {
                report.state = CallState::Finished;
            }
            return result.map_or_else(
                |error| Execution::refused(Some(id), error),
                |result| Execution { result, replayed: true },
            );
        }
    };
    report.attempt = Some(runner.attempt().clone());
    report.state = CallState::AsItsAttemptEnds;
    let connection = runner.lend_connection().await;
    let result = runner.context().over(async { work(connection).await }).await;
    runner.note_work_done();
    let work_result = runner.keep(result.is_ok()).and_then(|keep| match &result {
        Ok(value) => Some(keep(encode(id, Kind::Value, codec.encode(value)))),
        Err(error) => errors.encode(error).map(|bytes| keep(encode(id, Kind::Error, bytes))),
    });
    report.state = CallState::Unfinished;
    if let Err(error) = runner.settle(work_result.unwrap_or(WorkResult::Failed)).await {
        return Execution::refused(Some(id), error);
    }
    report.state = if result.is_ok() { CallState::Finished } else { CallState::AsItsAttemptEnds };
    Execution { result, replayed: false }
}

fn encode(id: RecordId, kind: Kind, encoded: Result<Vec<u8>, BoxError>) -> Vec<u8> {
    let Ok(bytes) = encoded else {
        // The codec's message may quote the value, so it stays out of the log.
        tracing::error!(%id, "a result cannot be encoded, or would be decoded as another value; retries will get an error");
        return record::not_replayable();
    };
    record::wrap(kind, &bytes)
}

pub(crate) fn replay<T, E>(
    record: Bytes,
    codec: &impl Codec<T>,
    errors: &impl ErrorPolicy<E>,
) -> Result<Result<T, E>, Error> {
    match record::decode(record)? {
        (Kind::Value, bytes) => codec.decode(&bytes).map(Ok).map_err(Error::Codec),
        (Kind::Error, bytes) => errors.decode(&bytes).map(Err).map_err(Error::Codec),
        (Kind::NotReplayable, _) => Err(Error::Codec("the first call's result could not be stored".into())),
        (Kind::Response | Kind::ResponseTooLarge | Kind::JournalEntry | Kind::Failure, _) => {
            Err(Error::RecordUnreadable)
        }
    }
}
