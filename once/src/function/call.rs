//! One call of a guarded function, for the attribute and the executor alike.

use bytes::Bytes;

use super::codec::{Codec, ErrorPolicy};
use crate::engine::{Admission, ClaimRequest, Options, OutcomeCounter, Ticket, WorkName, WorkResult};
use crate::format::input::Text;
use crate::format::record::{self, Kind};
use crate::format::{Fingerprints, check_key_length};
use crate::instance::{Context, unsettled};
use crate::observe::Outcome;
use crate::{BoxError, Error, Namespace, Once, RecordId};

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

/// A call's id and fingerprint. It borrows nothing, so the arguments can then move into the work.
#[derive(Debug)]
pub struct PreparedCall {
    pub(super) once: Once,
    request: ClaimRequest,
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

/// Runs or replays a call. The outer error is `once`'s own.
pub(super) async fn run<K: Ticket, T, E, F: Future<Output = Result<T, E>>>(
    call: Result<PreparedCall, Error>,
    codec: &impl Codec<T>,
    errors: &impl ErrorPolicy<E>,
    work: impl FnOnce(K::Connection) -> F,
) -> Result<Execution<T, E>, Error> {
    let PreparedCall { once, mut request } = call?;
    let (engine, id) = (once.engine(), request.id);
    let _drain_token = engine.tasks.token();
    let mut counter = OutcomeCounter::new(&engine.monitor, None);
    let admission = engine.admit::<K>(&mut request).await;
    Context::note_call(id, admission.as_ref().is_err_and(Error::is_retryable));
    let report = |error: &Error| unsettled::report(id, None, error);
    let mut ticket = match admission.inspect_err(report).map_err(|error| counter.refuse(error))? {
        Admission::Run(ticket, outcome) => {
            counter.outcome = Some(outcome);
            ticket
        }
        Admission::Replay(record) => {
            let result = replay(record, codec, errors).inspect_err(report).map_err(|error| counter.refuse(error))?;
            counter.outcome = Some(Outcome::Replayed);
            return Ok(Execution { result, replayed: true });
        }
    };
    let connection = ticket.lend_connection().await;
    let work = async {
        let result = work(connection).await;
        let refusals = result.is_err().then(|| (Context::has_refused_call(), unsettled::take()));
        (result, refusals.unwrap_or_default())
    };
    let (result, (has_refused_call, unsettled)) = Context::of_work(once.clone(), &request, &ticket).over(work).await;
    ticket.work_done();
    let work_result = match &result {
        Ok(value) => WorkResult::Succeeded(encode(id, Kind::Value, codec.encode(value))),
        Err(_) if has_refused_call => {
            Context::note_call(id, true);
            WorkResult::Failed
        }
        Err(error) => errors
            .encode(error)
            .map_or(WorkResult::Failed, |bytes| WorkResult::Declined(encode(id, Kind::Error, bytes))),
    };
    if let Err(error) = ticket.settle(work_result).await {
        Context::note_call(id, true);
        return Err(counter.refuse(error));
    }
    unsettled.into_iter().for_each(unsettled::keep);
    Ok(Execution { result, replayed: false })
}

fn encode(id: RecordId, kind: Kind, encoded: Result<Vec<u8>, BoxError>) -> Vec<u8> {
    let Ok(bytes) = encoded else {
        // The codec's message may quote the value, so it stays out of the log.
        tracing::error!(%id, "a result cannot be encoded, or would be decoded as another value; retries will get an error");
        return record::not_replayable();
    };
    record::wrap(kind, &bytes)
}

fn replay<T, E>(record: Bytes, codec: &impl Codec<T>, errors: &impl ErrorPolicy<E>) -> Result<Result<T, E>, Error> {
    match record::decode(record)? {
        (Kind::Value, bytes) => codec.decode(&bytes).map(Ok).map_err(Error::Codec),
        (Kind::Error, bytes) => errors.decode(&bytes).map(Err).map_err(Error::Codec),
        (Kind::NotReplayable, _) => Err(Error::Codec("the first call's result could not be stored".into())),
        (Kind::Response | Kind::ResponseTooLarge | Kind::JournalEntry, _) => Err(Error::RecordUnreadable),
    }
}
