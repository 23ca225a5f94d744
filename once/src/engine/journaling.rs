//! An attempt's copy of its key's journal, and the writes that keep the store's in step with it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::attempt::Attempt;
use super::ending::NumberedEntry;
use super::path::{Exit, Path, Place as ReplayPlace, Plan};
use super::turns::Turns;
use super::{StepTransaction, WorkResult};
use crate::error::{Error, StoreError};
use crate::format::journal::{self, Header, Journal, NewEntry, Progress};
use crate::format::sealing::Place;

pub(super) struct Journaling {
    header: Header,
    state: Mutex<State>,
    pub(super) turns: Turns,
}

struct State {
    journal: Journal,
    path: Path,
    /// The write of the path that is under way. Steps that start together share it.
    path_write: Option<WeakShared<PathWrite>>,
    /// Steps whose progress in `journal` may not be in the store.
    unconfirmed: BTreeSet<String>,
    /// When a call that restarted the lease was last known to be sent.
    leased_at: Option<Instant>,
    is_lost: bool,
}

type PathWrite = BoxFuture<'static, Result<(), Arc<Error>>>;

/// One call of a step, and what it is to get.
#[derive(Clone, Copy)]
pub(crate) struct PlannedCall {
    pub(crate) plan: Plan,
    /// Whether it comes after a step that was told to retry. It may be undoing one that has succeeded.
    pub(crate) follows_a_refusal: bool,
    place: ReplayPlace,
}

impl Journaling {
    /// `journal` is what earlier attempts left.
    pub(super) fn new(attempt: &Attempt, mut journal: Journal) -> Self {
        let header = journal.header.take().unwrap_or_else(|| attempt.name.first_header());
        let state = State {
            path: Path::of(&journal),
            journal,
            path_write: None,
            unconfirmed: BTreeSet::new(),
            leased_at: attempt.claimed_at,
            is_lost: false,
        };
        Self {
            header: Header { attempt: attempt.number(), ..header },
            state: Mutex::new(state),
            turns: Turns::default(),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct JournalWriter<'a> {
    attempt: &'a Arc<Attempt>,
    journaling: &'a Journaling,
}

impl<'a> JournalWriter<'a> {
    pub(super) fn new(attempt: &'a Arc<Attempt>, journaling: &'a Journaling) -> Self {
        Self { attempt, journaling }
    }

    /// Reads the attempt's copy.
    pub(crate) fn read<T>(self, read: impl FnOnce(&Journal) -> T) -> T {
        read(&self.journaling.state.lock().journal)
    }

    /// Notes that the work calls a step. It must tell [`exit`](Self::exit) how that ends.
    pub(crate) fn call(self, name: &Arc<str>) -> PlannedCall {
        let State { journal, path, .. } = &mut *self.journaling.state.lock();
        let (plan, place) = path.call(name, journal.get(name).is_none_or(|progress| *progress == Progress::Failed));
        PlannedCall { plan, place, follows_a_refusal: path.goes_on_from_a_refusal(name) }
    }

    /// Waits for the calls that ended before this one in an earlier attempt.
    pub(crate) async fn wait_for_turn(self, call: PlannedCall) {
        let is_first = self.journaling.state.lock().path.is_first(call.place);
        if let Some(is_first) = is_first {
            self.journaling.turns.wait(call.place, is_first).await;
        }
    }

    pub(crate) fn exit(self, name: &Arc<str>, call: PlannedCall, exit: Exit) {
        self.journaling.state.lock().path.exit(name, call.place, exit);
    }

    pub(crate) fn path_len(self) -> usize {
        self.journaling.state.lock().path.len()
    }

    pub(super) fn missed_step(self) -> Option<String> {
        self.journaling.state.lock().path.missed_step().map(str::to_owned)
    }

    pub(super) fn has_steps(self) -> bool {
        self.read(|journal| journal.step_count() > 0)
    }

    pub(super) fn is_lost(self) -> bool {
        self.journaling.state.lock().is_lost
    }

    /// Notes a step that is about to run, without a write. If the work fails, its key stays bound.
    pub(crate) fn mention(self, name: &str) {
        self.journaling.state.lock().journal.set(name, Progress::Failed);
    }

    /// Writes a step's progress. If that fails or is cancelled, it is written before the next step or at
    /// the attempt's end.
    pub(crate) async fn save(self, name: &str, progress: Progress) -> Result<(), Error> {
        self.write(name, progress, None).await
    }

    /// Notes that an at-most-once step begins. Unless that is confirmed the step does not run, so it may run later.
    pub(crate) async fn begin(self, name: &str) -> Result<(), Error> {
        self.write(name, Progress::Begun, Some(Progress::Failed)).await?;
        let progress = Some(Progress::Failed);
        let mut not_begun = UnconfirmedOnDrop { journaling: self.journaling, name: Some(name), progress };
        self.check_in_time().await?;
        not_begun.name = None;
        Ok(())
    }

    async fn write(self, name: &str, progress: Progress, if_unconfirmed: Option<Progress>) -> Result<(), Error> {
        let (number, entry) = self.entry(NewEntry::Step(name, &progress));
        self.journaling.state.lock().journal.set(name, progress);
        let mut unconfirmed =
            UnconfirmedOnDrop { journaling: self.journaling, name: Some(name), progress: if_unconfirmed };
        self.append_as_owner(number, entry).await?;
        unconfirmed.name = None;
        Ok(())
    }

    async fn append_as_owner(self, number: u32, entry: Bytes) -> Result<(), Error> {
        if !self.append(number, entry.clone()).await? {
            // The store may have lost the key, which can then be taken back.
            Box::pin(self.confirm_ownership()).await?;
            if !self.append(number, entry).await? {
                return Err(self.lost());
            }
        }
        Ok(())
    }

    /// Makes sure that the store has the path that leads to the next step, and that the lease has not lapsed.
    pub(crate) async fn save_path(self) -> Result<(), Error> {
        loop {
            let write = {
                let state = &mut *self.journaling.state.lock();
                if state.path.unconfirmed().is_none() {
                    break;
                }
                // Whichever step is polled drives the write, so one that the work has set aside blocks no other.
                let under_way = state.path_write.as_ref().and_then(WeakShared::upgrade);
                let write = under_way.filter(|write| write.peek().is_none()).unwrap_or_else(|| {
                    let attempt = self.attempt.clone();
                    async move { attempt.writer().write_path().await.map_err(Arc::new) }.boxed().shared()
                });
                state.path_write = write.downgrade();
                write
            };
            write
                .await
                .map_err(|error| if self.is_lost() { Error::InProgress } else { StoreError::new(error).into() })?;
        }
        self.check_in_time().await
    }

    async fn write_path(self) -> Result<(), Error> {
        let Some((written, (number, entry))) = self.path_entry() else { return Ok(()) };
        self.append_as_owner(number, entry).await?;
        self.journaling.state.lock().path.confirm(written);
        Ok(())
    }

    fn path_entry(self) -> Option<(Range<usize>, NumberedEntry)> {
        let (start, items) =
            self.journaling.state.lock().path.unconfirmed().map(|(start, items)| (start, items.to_vec()))?;
        Some((start..start + items.len(), self.entry(NewEntry::Path { start, items: &items })))
    }

    /// Commits a transaction together with a step's progress. `number` is the same for each try at one
    /// step, so that only one can commit, even if the reply to an earlier one was lost.
    pub(crate) async fn save_in(
        self,
        transaction: impl StepTransaction,
        number: u32,
        (name, progress): (&str, Progress),
    ) -> Result<(), Error> {
        if self.is_lost() {
            return transaction.settle(WorkResult::Failed).await.and(Err(Error::InProgress));
        }
        let (claim, entry) = (&self.attempt.claim, self.encode(number, NewEntry::Step(name, &progress)));
        if !transaction.commit_step(&self.attempt.write_of(claim.append(number, entry)), claim.lease).await? {
            self.confirm_ownership().await?;
            return Err(Error::Commit(StoreError::new("the step's entry was refused, so its writes were undone")));
        }
        self.attempt.has_waited.store(false, Relaxed);
        self.journaling.state.lock().journal.set(name, progress);
        Ok(())
    }

    pub(crate) fn take_number(self) -> u32 {
        self.journaling.state.lock().journal.take_number()
    }

    /// Takes one step's progress from the store, after a commit whose reply never came.
    pub(crate) async fn reload(self, name: &str) -> Result<(), Error> {
        if let Some(progress) = self.attempt.read_journal().await?.get(name) {
            self.journaling.state.lock().journal.set(name, progress.clone());
        }
        Ok(())
    }

    /// Whether the store may lack a step's progress, so that the work must not go on from it yet.
    pub(crate) fn is_unconfirmed(self, name: &str) -> bool {
        let state = self.journaling.state.lock();
        state.is_lost || state.unconfirmed.contains(name)
    }

    /// Makes sure that the key is still this attempt's, and that the store has every earlier step.
    ///
    /// A step that directly follows the claim or a save needs no call for that.
    pub(crate) async fn catch_up(self) -> Result<(), Error> {
        let Attempt { claim, has_waited, .. } = &**self.attempt;
        let is_sure = {
            let state = self.journaling.state.lock();
            !state.is_lost
                && !has_waited.load(Relaxed)
                && state.leased_at.is_some_and(|at| at.elapsed() < claim.lease / 2)
        };
        if !is_sure {
            Box::pin(self.confirm_ownership()).await?;
        }
        while let Some((name, progress)) = self.pop_unconfirmed() {
            Box::pin(self.save(&name, progress)).await?;
        }
        Ok(())
    }

    /// Refuses a step that would start too late. A reply can be older than a lease, if it was slow or the process was paused,
    /// and the key may then be another's.
    async fn check_in_time(self) -> Result<(), Error> {
        let lease = self.attempt.claim.lease;
        let may_have_lapsed = || self.journaling.state.lock().leased_at.is_some_and(|at| at.elapsed() >= lease);
        if may_have_lapsed() {
            Box::pin(self.confirm_ownership()).await?;
            if may_have_lapsed() {
                return Err(StoreError::new("renewing the lease took longer than the lease lasts").into());
            }
        }
        // The error is one to retry, so that the work cannot go on from it. The retry finds the key parked.
        if self.attempt.resumes.load(Relaxed) && self.attempt.resumes_until.is_some_and(|end| Instant::now() >= end) {
            return Err(StoreError::new("`resume_within` has passed, so no more steps start").into());
        }
        Ok(())
    }

    async fn confirm_ownership(self) -> Result<(), Error> {
        let sent = self.attempt.claimed_at.map(|_| Instant::now());
        if self.is_lost() || !self.attempt.renew().await? {
            return Err(self.lost());
        }
        self.journaling.state.lock().leased_at = sent;
        self.attempt.has_waited.store(false, Relaxed);
        Ok(())
    }

    /// The key is another's, so to this caller it is in progress.
    fn lost(self) -> Error {
        self.journaling.state.lock().is_lost = true;
        self.attempt.report_loss();
        Error::InProgress
    }

    fn pop_unconfirmed(self) -> Option<(String, Progress)> {
        let state = &mut *self.journaling.state.lock();
        // The store lost the key, and the journal with it.
        if self.attempt.is_reclaimed.swap(false, Relaxed) {
            state.unconfirmed.extend(state.journal.steps().map(|(name, ..)| name.to_owned()));
            state.path.mark_unconfirmed();
        }
        let name = state.unconfirmed.pop_first()?;
        state.journal.get(&name).cloned().map(|progress| (name, progress))
    }

    pub(super) fn take_unconfirmed(self) -> Vec<NumberedEntry> {
        let steps = std::iter::from_fn(|| self.pop_unconfirmed());
        let mut entries: Vec<_> = steps.map(|(name, progress)| self.entry(NewEntry::Step(&name, &progress))).collect();
        entries.extend(self.path_entry().map(|(_, entry)| entry));
        entries
    }

    fn entry(self, entry: NewEntry) -> NumberedEntry {
        let number = self.take_number();
        (number, self.encode(number, entry))
    }

    fn encode(self, number: u32, entry: NewEntry) -> Bytes {
        if let NewEntry::Step(name, Progress::Saved(_)) = entry {
            self.journaling.state.lock().path.saving(name, number);
        }
        let entry = journal::encode(&self.journaling.header, entry);
        self.attempt.engine.sealing.seal(Place::JournalEntry(self.attempt.id, number), entry).into()
    }

    async fn append(self, number: u32, entry: Bytes) -> Result<bool, Error> {
        let is_added = self.attempt.write(self.attempt.claim.append(number, entry)).await?.is_applied();
        self.attempt.has_waited.store(!is_added, Relaxed);
        Ok(is_added)
    }
}

struct UnconfirmedOnDrop<'a> {
    journaling: &'a Journaling,
    /// `None` once the write is confirmed.
    name: Option<&'a str>,
    /// What the step then counts as. With `None` it keeps its progress, which may be newer than this write.
    progress: Option<Progress>,
}

impl Drop for UnconfirmedOnDrop<'_> {
    fn drop(&mut self) {
        let Some(name) = self.name else { return };
        let mut state = self.journaling.state.lock();
        if let Some(progress) = self.progress.take() {
            state.journal.set(name, progress);
        }
        state.unconfirmed.insert(name.to_owned());
    }
}
