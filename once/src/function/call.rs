//! One call of a guarded function, for the attribute and the executor alike.

use bytes::Bytes;

use super::attribute::CarriesRefusal;
use super::codec::{Codec, ErrorPolicy};
use crate::engine::{Admission, ClaimRequest, Options, OutcomeCounter, Ticket, WorkName, WorkResult, detached_limit};
use crate::error::{BoxError, Error};
use crate::format::input::Text;
use crate::format::record::{self, Kind};
use crate::format::{Fingerprints, Namespace, RecordId, check_key_length};
use crate::instance::unsettled::{self, Call};
use crate::instance::{Context, Once};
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
    let (engine, id) = (once.engine(), request.id);
    let _drain_token = engine.tasks.token();
    let _progress = NoteProgressOnDrop;
    let mut counter = OutcomeCounter::new(&engine.monitor, None);
    request.is_under_way = Context::is_in_work();
    let admission = match recovered {
        Some(ticket) => Ok(Admission::Run(ticket, Outcome::Recovered)),
        None => engine.admit::<K>(&mut request).await,
    };
    Context::note_call(Call::Function(id), admission.as_ref().is_err_and(Error::is_retryable));
    let mut ticket = match admission {
        Ok(Admission::Run(ticket, outcome)) => {
            counter.outcome = Some(outcome);
            ticket
        }
        Ok(Admission::Replay(record)) => {
            counter.outcome = Some(Outcome::Replayed);
            return match replay(record, codec, errors) {
                Ok(result) => Execution { result, replayed: true },
                Err(error) => Execution::refused(Some(id), counter.refuse(error)),
            };
        }
        Ok(Admission::Accepted(_)) => return Execution::refused(Some(id), counter.refuse(Error::InProgress)),
        Err(error) => return Execution::refused(Some(id), counter.refuse(error)),
    };
    let connection = ticket.lend_connection().await;
    let work = async { (work(connection).await, Context::take_refusals()) };
    let (result, refusals) = Context::of_work(once.clone(), &request, &ticket).over(work).await;
    let has_refused_call = refusals.as_ref().is_some_and(|refusals| refusals.has_call_to_retry());
    refusals.into_iter().for_each(|refusals| refusals.pass_records_up());
    ticket.work_done();
    let work_result = match &result {
        Ok(value) => WorkResult::Succeeded(encode(id, Kind::Value, codec.encode(value))),
        Err(_) if has_refused_call => {
            Context::note_call(Call::Function(id), true);
            WorkResult::Failed
        }
        Err(error) => errors
            .encode(error)
            .map_or(WorkResult::Failed, |bytes| WorkResult::Declined(encode(id, Kind::Error, bytes))),
    };
    if let Err(error) = ticket.settle(work_result).await {
        Context::note_call(Call::Function(id), true);
        return Execution::refused(Some(id), counter.refuse(error));
    }
    Execution { result, replayed: false }
}

/// The end of a guarded call is progress for the work that made it.
struct NoteProgressOnDrop;

impl Drop for NoteProgressOnDrop {
    fn drop(&mut self) {
        detached_limit::note_progress();
    }
}

fn encode(id: RecordId, kind: Kind, encoded: Result<Vec<u8>, BoxError>) -> Vec<u8> {
    let Ok(bytes) = encoded else {
        // The codec's message may quote the value, so it stays out of the log.
        tracing::error!(%id, "a result cannot be encoded, or would be decoded as another value; retries will get an error");
        return record::not_replayable();
    };
    record::wrap(kind, &bytes)
}

pub(super) fn replay<T, E>(
    record: Bytes,
    codec: &impl Codec<T>,
    errors: &impl ErrorPolicy<E>,
) -> Result<Result<T, E>, Error> {
    match record::decode(record)? {
        (Kind::Value, bytes) => codec.decode(&bytes).map(Ok).map_err(Error::Codec),
        (Kind::Error, bytes) => errors.decode(&bytes).map(Err).map_err(Error::Codec),
        (Kind::NotReplayable, _) => Err(Error::Codec("the first call's result could not be stored".into())),
        (Kind::Response | Kind::ResponseTooLarge | Kind::JournalEntry, _) => Err(Error::RecordUnreadable),
    }
}
