//! The one loop that does what a `Run` asks for.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::time::Instant;

use super::turns::{QueuePosition, Turns};
use crate::engine::core::Engine;
use crate::engine::io::answer::Answer;
use crate::engine::request::WorkName;
use crate::engine::run::{
    Action, EntryToWrite, FailureReport, Holder, Mode, Now, Origin, ReplayOrder, Reply, Run, Task,
};
use crate::error::{Error, StoreError};
use crate::format::failure::{self, Failure};
use crate::format::journal::{self, Header};
use crate::format::sealing::Place;
use crate::format::{Fingerprint, Namespace, RecordId};
use crate::store::{Change, Found, Owner, Write};

/// What an attempt's ticket, its renewals, its steps and its guarded calls share.
pub struct ActiveAttempt {
    pub(crate) engine: Arc<Engine>,
    /// For work without a key, these are random stand-ins from which its steps' keys are derived.
    pub(crate) id: RecordId,
    pub(crate) fingerprint: Fingerprint,
    has_key: bool,
    /// The lease's owner, and what a journal calls the work. `None` for work that has no lease.
    lease: Option<(Owner, WorkName)>,
    locked: Mutex<Locked>,
}

struct Locked {
    run: Run,
    turns: Turns,
    /// What each journal entry repeats. Made for the first.
    header: Option<Box<Header>>,
    /// The write of the path that is under way. Steps that start together share it.
    path_write: Option<WeakShared<PathWrite>>,
}

type PathWrite = BoxFuture<'static, Result<(), Arc<Error>>>;

impl ActiveAttempt {
    #[inline]
    pub(crate) fn leased(engine: &Arc<Engine>, id: RecordId, name: WorkName, run: Run) -> Arc<Self> {
        let key = run.claim().map(|claim| (id, claim.fingerprint));
        let lease = run.claim().map(|claim| (claim.owner, name));
        Self::new(engine, key, lease, run)
    }

    /// An attempt that writes nothing: its work has no key, runs under `fail_open`, or is a transaction.
    pub(crate) fn unclaimed(
        engine: &Arc<Engine>,
        key: Option<(RecordId, Fingerprint)>,
        mode: Mode,
        origin: Origin,
    ) -> Arc<Self> {
        Self::new(engine, key, None, Run::unclaimed(mode, origin))
    }

    #[inline]
    fn new(
        engine: &Arc<Engine>,
        key: Option<(RecordId, Fingerprint)>,
        lease: Option<(Owner, WorkName)>,
        run: Run,
    ) -> Arc<Self> {
        let (id, fingerprint) = key.unwrap_or_else(|| {
            let id = RecordId::new(Namespace::Handlers, None, &uuid::Uuid::new_v4().to_string());
            (id, Fingerprint::from_bytes([0; 32]))
        });
        let locked = Mutex::new(Locked { run, turns: Turns::default(), header: None, path_write: None });
        Arc::new(Self { engine: engine.clone(), id, fingerprint, has_key: key.is_some(), lease, locked })
    }

    /// The record of the work, if it has a key.
    pub(crate) fn record_id(&self) -> Option<RecordId> {
        self.has_key.then_some(self.id)
    }

    /// Which attempt at its key this is, from 1.
    pub(crate) fn number(&self) -> u32 {
        self.lock_run().claim().map_or(1, |claim| claim.status.attempts)
    }

    pub(crate) fn has_lease(&self) -> bool {
        self.lease.is_some()
    }

    /// Do not hold it across an await.
    #[inline]
    pub(crate) fn lock_run(&self) -> MappedMutexGuard<'_, Run> {
        MutexGuard::map(self.locked.lock(), |locked| &mut locked.run)
    }

    pub(crate) async fn perform(self: &Arc<Self>, task: Task) -> Result<(), Error> {
        self.perform_within(self.engine.monitor.store_timeout, task).await
    }

    /// Does each action of a task, and hands its reply back. A failure of the store ends the task.
    pub(super) async fn perform_within(self: &Arc<Self>, deadline: Duration, mut task: Task) -> Result<(), Error> {
        let mut reply = Reply::None;
        loop {
            reply = match self.advance(&mut task, reply) {
                Action::Done(result) => return result,
                Action::Write(change) => self.write(deadline, change).await?,
                Action::Append(number, entry) => self.write(deadline, self.append(number, &entry)).await?,
                Action::ReadJournal => Box::pin(self.read_journal()).await?,
                Action::SavePath => Box::pin(self.join_path_write()).await?,
                Action::WaitForTurn { order, is_first } => self.wait_for_turn(order, is_first).await,
                Action::Sleep(duration) => Box::pin(self.sleep(duration)).await?,
                Action::ReportFailure(report) => Box::pin(self.report_failure(*report)).await,
                Action::DeleteFailure => Box::pin(self.engine.delete_failure(self.id)).map(|()| Reply::None).await,
                Action::StopRenewals => self.stop_renewals(),
            };
        }
    }

    fn advance(&self, task: &mut Task, reply: Reply) -> Action {
        let now = Now { time: Instant::now().into_std(), is_shutting_down: self.engine.shutdown.initialized() };
        let mut run = self.lock_run();
        let action = run.advance(task, reply, now);
        self.report_incidents(run);
        action
    }

    /// Unlocks the run first, since an observer is the user's code.
    #[inline]
    pub(crate) fn report_incidents(&self, mut run: MappedMutexGuard<'_, Run>) {
        let incidents = run.take_incidents();
        drop(run);
        incidents.into_iter().for_each(|(kind, step)| self.engine.monitor.incident_at_step(kind, self.id, step));
    }

    async fn write(&self, deadline: Duration, change: Change) -> Result<Reply, Error> {
        let write = self.write_of(change);
        Ok(match self.engine.transport.write_within(deadline, &write).await? {
            Answer::Applied => Reply::Applied,
            Answer::Refused(found) => Reply::Refused(found.map(|found| self.holder_of(found, &write.change))),
        })
    }

    pub(crate) fn write_of(&self, change: Change) -> Write {
        Write { id: self.id, change, may_have_journal: self.lock_run().may_have_journal() }
    }

    /// The owner that claimed the key. Its renewals stay under that after a cancel.
    fn first_owner(&self) -> Owner {
        self.lease.as_ref().map_or(Owner::from_bytes([0; 16]), |(owner, _)| *owner)
    }

    fn holder_of(&self, found: Found, refused: &Change) -> Holder {
        if Some(found.row.owner) == refused.owner() {
            Holder::ThisAttempt
        } else if found.row.owner == self.first_owner().after_cancel() {
            Holder::Cancelled
        } else if self.engine.key(found, None).is_ok_and(|key| key.is_resolved()) {
            Holder::Operator
        } else {
            Holder::Another
        }
    }

    pub(crate) fn seal_record(&self, record: Vec<u8>) -> Bytes {
        self.engine.sealing.seal(Place::Record(self.id), record).into()
    }

    /// The change that adds `entry` to the journal.
    pub(crate) fn append(&self, number: u32, entry: &EntryToWrite) -> Change {
        let entry = journal::encode(&self.header(), entry.borrowed());
        let entry = self.engine.sealing.seal(Place::JournalEntry(self.id, number), entry);
        let owner = self.lock_run().claim().map_or(self.first_owner(), |claim| claim.owner);
        Change::Append { owner, number, entry: entry.into() }
    }

    fn header(&self) -> Header {
        let attempt = self.number();
        let header = &mut self.locked.lock().header;
        let name = self.lease.as_ref().map_or(&WorkName::Function(""), |(_, name)| name);
        Header { attempt, ..Header::clone(header.get_or_insert_with(|| Box::new(name.first_header()))) }
    }

    /// If the key is another's, it is in progress.
    async fn read_journal(&self) -> Result<Reply, Error> {
        let owners = [self.first_owner(), self.first_owner().after_cancel()];
        let own = self.engine.read(self.id).await?.filter(|(key, _)| owners.contains(&key.found.row.owner));
        let (_, journal) = own.ok_or(Error::InProgress)?;
        let mut journal = journal?;
        if let Some(header) = journal.header.take() {
            self.locked.lock().header = Some(Box::new(header));
        }
        Ok(Reply::Journal(Box::new(journal)))
    }

    async fn report_failure(&self, FailureReport { error, attempt, step, keep_for }: FailureReport) -> Reply {
        let mut text = error.message;
        if !error.has_caller {
            // As `Debug`, so that a line break in it cannot forge a line of the log.
            tracing::warn!(id = %self.id, attempt, step, error = ?text, "an attempt failed, and no caller gets its error");
        }
        if !error.body.is_empty() {
            text = text + ": " + &error.body;
        }
        text.truncate(text.floor_char_boundary(failure::MAX_TEXT));
        if let Some(keep_for) = keep_for {
            let failure = Failure { time: SystemTime::now(), attempt, step, text };
            let _ = self.engine.save_failure(self.id, &failure, keep_for).await;
        }
        Reply::None
    }

    /// Whichever step is polled drives the write, so a step that the work has set aside blocks no other.
    fn join_path_write(self: &Arc<Self>) -> impl Future<Output = Result<Reply, Error>> + Send {
        let mut locked = self.locked.lock();
        let under_way = locked.path_write.as_ref().and_then(WeakShared::upgrade);
        let write =
            under_way.filter(|write| write.peek().is_none()).unwrap_or_else(|| self.clone().write_path().shared());
        locked.path_write = write.downgrade();
        write.map(|written| match written {
            Ok(()) => Ok(Reply::None),
            Err(error) if matches!(*error, Error::InProgress) => Err(Error::InProgress),
            Err(error) => Err(StoreError::new(error).into()),
        })
    }

    fn write_path(self: Arc<Self>) -> PathWrite {
        Box::pin(async move { self.perform(Task::save_path()).await.map_err(Arc::new) })
    }

    /// A call that `is_first` of all only yields once, so that the others can join the queue.
    async fn wait_for_turn(&self, order: ReplayOrder, is_first: bool) -> Reply {
        let position = self.locked.lock().turns.arrive(order);
        let _leave = LeaveQueueOnDrop { attempt: self, position };
        let mut has_yielded = false;
        poll_fn(|cx| {
            if has_yielded || self.locked.lock().turns.poll(position, cx.waker()) {
                return Poll::Ready(Reply::None);
            }
            if is_first {
                has_yielded = true;
                cx.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    /// Call it whenever the whole work returns `Pending`. Returns whether the work must be polled again at once.
    pub(crate) fn work_is_pending(&self) -> bool {
        let mut locked = self.locked.lock();
        if locked.turns.is_empty() {
            locked.run.note_wait();
            return false;
        }
        let granted = locked.turns.grant();
        drop(locked);
        granted.into_iter().for_each(std::task::Waker::wake);
        true
    }

    /// Uses the background runtime's timer, since the work's runtime may have none.
    async fn sleep(&self, duration: Duration) -> Result<Reply, Error> {
        let sleep = {
            let runtime = self.engine.transport.runtime()?;
            let _entered = runtime.enter();
            tokio::time::sleep(duration)
        };
        sleep.await;
        Ok(Reply::None)
    }

    pub(crate) fn start_renewals(self: &Arc<Self>, lease: Duration, since: Instant) {
        let attempt = Arc::downgrade(self);
        let renew = move || attempt.upgrade().map(|attempt| attempt.renew().boxed());
        self.engine.transport.start_renewals((self.id, self.first_owner()), lease, since, renew);
    }

    async fn renew(self: Arc<Self>) {
        let sent_at = Instant::now();
        let answered_since = self.perform(Task::renew()).await.ok().map(|()| sent_at);
        if !self.engine.transport.schedule_next_renewal((self.id, self.first_owner()), answered_since) {
            let _ = self.perform(Task::release_reclaimed_key()).await;
        }
    }

    pub(super) fn stop_renewals(&self) -> Reply {
        self.engine.transport.stop_renewals((self.id, self.first_owner()));
        Reply::None
    }
}

struct LeaveQueueOnDrop<'a> {
    attempt: &'a ActiveAttempt,
    position: QueuePosition,
}

impl Drop for LeaveQueueOnDrop<'_> {
    fn drop(&mut self) {
        self.attempt.locked.lock().turns.leave(self.position);
    }
}
