//! Batches on a SQL table. Anything but the common case is left unanswered, for a single call.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;

use super::dialect::{Dialect, Statement, Table, Values};
use super::driver::{Driver, Row};
use super::error::{SqlResult, failure};
use super::session::{ConnectionState, Session, decode_entry};
use crate::store::StoreResult;
use crate::store::batch::{Answer, Batch, Call, CallKind};

type IdsAndOwners = HashSet<(Vec<u8>, Vec<u8>)>;

impl<D: Driver> Session<D> {
    pub(super) async fn batch(&mut self, Batch { kind, calls }: &mut Batch) -> StoreResult<()> {
        let statements = self.statements.clone();
        if *kind == CallKind::Append {
            self.require_journal().await?;
        }
        let ends_journals = *kind == CallKind::Complete
            && statements.has_journal.load(Relaxed)
            && calls.iter().any(|call| call.claim.has_journal);
        let statement =
            if ends_journals { &statements.journal.complete_batch } else { &statements.batches[*kind as usize] };
        let result = match (statement, *kind) {
            (Some(statement), CallKind::Claim) => self.claim_all(statement, calls).await,
            (Some(statement), CallKind::Append) => self.append_all(statement, calls).await,
            (Some(statement), _) => self.write_all(statement, calls).await,
            (None, CallKind::Renew | CallKind::Release) => self.write_each(*kind, calls).await,
            (None, CallKind::Claim | CallKind::Complete | CallKind::Append) => Ok(()),
        };
        match result {
            // The server undid the batch, perhaps because of one row. Single calls will show which.
            Err(error) if error.is_from_server() && self.state != ConnectionState::Broken => Ok(()),
            result => result.map_err(failure),
        }
    }

    async fn claim_all(&mut self, statement: &Statement, calls: &mut [Call]) -> SqlResult<()> {
        let mut entries = HashMap::with_capacity(calls.len());
        for row in self.run(statement, Values { batch: Some(calls), ..Values::default() }).await?.rows {
            match row.bytes(4)? {
                Some(id) => entries.extend(decode_entry(&row).ok().map(|(entry, _)| (id, entry))),
                None => self.statements.note_table_size(Table::Records, row.integer(2)?.unwrap_or_default()),
            }
        }
        for call in calls {
            // There is no entry where the row has expired, is damaged, or was written during the statement.
            let outcome = entries.get(&call.claim.id.as_bytes()[..]).map(|entry| call.claim.judge(entry.clone()));
            call.answer = outcome.filter(|outcome| !outcome.replaces_an_owner()).map(Answer::Claimed);
        }
        Ok(())
    }

    async fn append_all(&mut self, statement: &Statement, calls: &mut [Call]) -> SqlResult<()> {
        let mut added = HashSet::with_capacity(calls.len());
        for row in self.run(statement, Values { batch: Some(calls), ..Values::default() }).await?.rows {
            let number = row.integer(2)?.unwrap_or_default();
            match row.bytes(0)?.zip(row.bytes(1)?) {
                Some(id_and_owner) => _ = added.insert((id_and_owner, number)),
                None => self.statements.note_table_size(Table::Journal, number),
            }
        }
        for call in calls {
            call.answer = added.remove(&(id_and_owner(call), call.number.into())).then_some(Answer::Done);
        }
        Ok(())
    }

    async fn write_all(&mut self, statement: &Statement, calls: &mut [Call]) -> SqlResult<()> {
        let done = ids_and_owners(self.run(statement, Values { batch: Some(calls), ..Values::default() }).await?.rows)?;
        calls.iter_mut().for_each(|call| call.answer = is_among(call, &done).then_some(Answer::Done));
        Ok(())
    }

    /// Without arrays: one transaction, which locks the rows that are free and writes them in one message.
    async fn write_each(&mut self, kind: CallKind, calls: &mut [Call]) -> SqlResult<()> {
        let statements = self.statements.clone();
        let select = |lock| statements.select_running::<D::Dialect>(calls, lock);
        let statement = if kind == CallKind::Renew { &statements.renew } else { &statements.release };
        // A release of an entry that is not running is done already.
        let running = match kind {
            CallKind::Release => Some(ids_and_owners(self.fetch_text(select(false)).await?)?),
            _ => None,
        };
        self.begin(D::Dialect::BEGIN).await?;
        let locked = ids_and_owners(self.fetch_text(select(true)).await?)?;
        let writes = calls.iter().filter(|call| is_among(call, &locked));
        let writes = writes.map(|call| statement.inlined::<D::Dialect>(Values::claim(&call.claim)));
        self.fetch_text(writes.collect::<Vec<_>>().join(";")).await?;
        self.commit().await?;
        self.in_transaction = false;
        for call in calls {
            let is_done = is_among(call, &locked) || running.as_ref().is_some_and(|running| !is_among(call, running));
            call.answer = is_done.then_some(Answer::Done);
        }
        Ok(())
    }
}

fn ids_and_owners(rows: Vec<impl Row>) -> SqlResult<IdsAndOwners> {
    rows.iter().map(|row| Ok((row.bytes(0)?.unwrap_or_default(), row.bytes(1)?.unwrap_or_default()))).collect()
}

fn id_and_owner(Call { claim, .. }: &Call) -> (Vec<u8>, Vec<u8>) {
    (claim.id.as_bytes().to_vec(), claim.owner.as_bytes().to_vec())
}

fn is_among(call: &Call, rows: &IdsAndOwners) -> bool {
    rows.contains(&id_and_owner(call))
}
