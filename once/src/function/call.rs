//! One call of a guarded function, for the attribute and the executor alike.

use bytes::Bytes;

use super::codec::{Codec, ErrorPolicy};
use crate::engine::{Admission, Bid, Options, Tally, Ticket, Verdict};
use crate::format::input::Text;
use crate::format::record::{self, Kind};
use crate::format::{Fingerprints, check_key_length};
use crate::instance::Context;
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

/// A call whose identity is settled, and which no longer borrows its arguments.
#[derive(Debug)]
pub struct Prepared {
    once: Once,
    bid: Bid,
}

impl Prepared {
    pub(super) fn new(
        once: Once,
        name: Result<&str, Error>,
        options: &Options,
        key: &Text,
        scope: Option<&Text>,
        fingerprints: Result<Fingerprints, Error>,
    ) -> Result<Self, Error> {
        let engine = once.engine();
        let terms = engine.terms.with(options);
        let identify = || {
            terms.check()?;
            let key = key.as_key()?;
            check_key_length(key.as_bytes(), engine.max_key_len)?;
            let scope = scope.map(Text::as_scope).transpose()?;
            Ok((RecordId::new(Namespace::Function(name?), scope, key), fingerprints?))
        };
        let (id, fingerprints) = identify().inspect_err(|error: &Error| engine.monitor.count(error.outcome()))?;
        Ok(Self { once, bid: Bid::new(id, None, fingerprints, terms) })
    }
}

/// Runs or replays a call. The outer error is `once`'s own.
pub(super) async fn run<K: Ticket, T, E, F: Future<Output = Result<T, E>>>(
    call: Result<Prepared, Error>,
    codec: &impl Codec<T>,
    errors: &impl ErrorPolicy<E>,
    work: impl FnOnce(K::Loan) -> F,
) -> Result<Execution<T, E>, Error> {
    let Prepared { once, mut bid } = call?;
    let (engine, id) = (once.engine(), bid.id);
    let mut tally = Tally::new(&engine.monitor, None);
    let admission = engine.admit::<K>(&mut bid).await;
    Context::note_call(id, admission.as_ref().is_err_and(Error::is_retryable));
    let mut ticket = match admission.map_err(|error| tally.refuse(error))? {
        Admission::Run(ticket, outcome) => {
            tally.outcome = Some(outcome);
            ticket
        }
        Admission::Replay(record) => {
            let result = replay(record, codec, errors).map_err(|error| tally.refuse(error))?;
            tally.outcome = Some(Outcome::Replayed);
            return Ok(Execution { result, replayed: true });
        }
    };
    let loan = ticket.lend().await;
    let work = async { (work(loan).await, Context::has_refused_call()) };
    let (result, has_refused_call) = Context::new(once.clone(), Some(id)).over(work).await;
    ticket.work_done();
    let verdict = match &result {
        Ok(value) => Verdict::Succeeded(seal(id, Kind::Value, codec.encode(value))),
        Err(_) if has_refused_call => {
            Context::note_call(id, true);
            Verdict::Failed
        }
        Err(error) => {
            errors.encode(error).map_or(Verdict::Failed, |bytes| Verdict::Declined(seal(id, Kind::Error, bytes)))
        }
    };
    if let Err(error) = ticket.settle(verdict).await {
        Context::note_call(id, true);
        return Err(tally.refuse(error));
    }
    Ok(Execution { result, replayed: false })
}

fn seal(id: RecordId, kind: Kind, encoded: Result<Vec<u8>, BoxError>) -> Vec<u8> {
    let Ok(bytes) = encoded else {
        // The codec's message may quote the value, so it stays out of the log.
        tracing::error!(%id, "a result cannot be encoded, or would be decoded as another value; retries will get an error");
        return record::not_replayable();
    };
    record::seal(kind, bytes.len(), |payload| payload.extend_from_slice(&bytes))
}

fn replay<T, E>(record: Bytes, codec: &impl Codec<T>, errors: &impl ErrorPolicy<E>) -> Result<Result<T, E>, Error> {
    match record::open(record)? {
        (Kind::Value, bytes) => codec.decode(&bytes).map(Ok).map_err(Error::Codec),
        (Kind::Error, bytes) => errors.decode(&bytes).map(Err).map_err(Error::Codec),
        (Kind::NotReplayable, _) => Err(Error::Codec("the first call's result could not be stored".into())),
        (Kind::Response | Kind::ResponseTooLarge, _) => Err(Error::RecordUnreadable),
    }
}
