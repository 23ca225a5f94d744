//! A `Run` against a scripted store. Each test reads as the actions that it asks for, in words.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::*;
use crate::engine::key::{Cause, Claim, FinalWrite, StoredKey};
use crate::engine::settings::CallSettings;
use crate::error::Error;
use crate::format::journal::{self, Header, Journal, Progress, StepEnd};
use crate::format::status::{NameTag, Status};
use crate::format::{Fingerprint, RecordId, record};
use crate::store::{Change, Found, Owner};

mod calls;
mod cancels;
mod endings;
mod failures;
mod ownership;
mod paths;
mod steps;

const SECOND: Duration = Duration::from_secs(1);
const LEASE: Duration = Duration::from_secs(10);
const NOTHING: [&str; 0] = [];

/// What the store does with a write, if it does not apply it.
#[derive(Clone, Copy)]
enum Script {
    Apply,
    /// It applies it, and the reply takes this long.
    Slow(Duration),
    Refuse(Option<Holder>),
    Fail,
}

const ABSENT: Script = Script::Refuse(None);
const OWN: Script = Script::Refuse(Some(Holder::ThisAttempt));
const TAKEN: Script = Script::Refuse(Some(Holder::Another));
const RESOLVED: Script = Script::Refuse(Some(Holder::Operator));

struct Rig {
    run: Run,
    now: Now,
    /// For the next writes.
    script: VecDeque<Script>,
    /// The entries that the store has.
    entries: Vec<(u32, EntryToWrite)>,
    log: Vec<String>,
    /// The failure that the store has, or that was only logged.
    failure: Option<FailureReport>,
}

fn plain() -> Claim {
    let settings = CallSettings { lease: LEASE, resume_within: SECOND * 100, ..CallSettings::default() };
    Claim::first(Fingerprint::from_bytes([1; 32]), Owner::random(), &settings)
}

fn recovering() -> Claim {
    plain().with_recovery(NameTag::of("work"), false, 0)
}

/// The claim of a first attempt that is also the last.
fn last() -> Claim {
    let settings = CallSettings { lease: LEASE, max_attempts: 1, ..CallSettings::default() };
    Claim::first(Fingerprint::from_bytes([1; 32]), Owner::random(), &settings).with_recovery(
        NameTag::of("work"),
        false,
        0,
    )
}

/// The key of `claim`, once its lease has lapsed.
fn lapsed(claim: &Claim, has_journal: bool) -> StoredKey {
    let Change::Insert { row, .. } = claim.insert(Bytes::new()) else { unreachable!() };
    let found = Found { row, elapsed: LEASE, age: LEASE, record: None };
    StoredKey { found, status: claim.status, has_journal, saved_steps: Some(0) }
}

fn saved(value: &'static str) -> Progress {
    Progress::Saved(value.into())
}

fn callee(byte: u8) -> RecordId {
    RecordId::from_bytes([byte; 32])
}

fn describe_status(status: &Status) -> String {
    let parked = status.retries.parks_for.map_or(String::new(), |reason| format!(" parked:{}", reason.as_str()));
    let cancelled = if status.retries.is_cancelled { " cancelled" } else { "" };
    format!("{:?} counted:{}{parked}{cancelled}", status.phase, status.counted_attempts())
}

fn describe_change(change: &Change) -> String {
    match change {
        Change::Renew { .. } => "renew".into(),
        Change::Insert { input, .. } => format!("insert {}", input.escape_ascii()),
        Change::Delete { .. } => "release".into(),
        Change::Replace { record: Some(record), .. } if *record == record::not_replayable() => {
            "complete unreplayable".into()
        }
        Change::Replace { record: Some(record), .. } => format!("complete {}", record.escape_ascii()),
        Change::Replace { row, .. } => {
            describe_status(&Status::decode(&row.status, row.owner.as_bytes()).unwrap().unwrap())
        }
        Change::Append { .. } | Change::Remove => unreachable!(),
    }
}

fn describe_entry(number: u32, entry: &EntryToWrite) -> String {
    match entry {
        EntryToWrite::Step(name, Progress::Saved(_)) => format!("#{number} {name} Saved"),
        EntryToWrite::Step(name, progress) => format!("#{number} {name} {progress:?}"),
        EntryToWrite::Path { start, items } => {
            let items: Vec<_> = items.iter().map(|(name, end)| format!("{name}:{end:?}")).collect();
            format!("#{number} path from {start} {}", items.join(" "))
        }
    }
}

impl Rig {
    fn with(time: Instant, run: Run) -> Self {
        Self {
            run,
            now: Now { time, is_shutting_down: false },
            script: VecDeque::new(),
            entries: Vec::new(),
            log: Vec::new(),
            failure: None,
        }
    }

    /// A first attempt whose claim has just been answered.
    fn claimed(claim: Claim, origin: Origin, is_store_shared: bool) -> Self {
        let time = Instant::now();
        let mut ownership = Ownership::new(claim, "input".into(), Some(time));
        ownership.began_at = Some(time);
        Self::with(time, Run::leased(ownership, origin, is_store_shared))
    }

    /// A first attempt whose work has begun.
    fn new(claim: Claim) -> Self {
        Self::claimed(claim, Origin::CALLER, true).prepared()
    }

    fn keyless(mode: Mode) -> Self {
        Self::with(Instant::now(), Run::unclaimed(mode, Origin::CALLER))
    }

    /// An attempt that has just taken `key` over.
    fn taking(key: &StoredKey, like: Claim, entries: Vec<(u32, EntryToWrite)>) -> Self {
        let time = Instant::now();
        let (claim, _, undo) = like.take_over(key);
        let mut ownership = Ownership::new(claim, "input".into(), Some(time));
        ownership.resume(key, undo, time);
        Self { entries, ..Self::with(time, Run::leased(ownership, Origin::CALLER, true)) }
    }

    /// The attempt after this one, which has died.
    fn retry(&self) -> Self {
        let claim = *self.run.claim().unwrap();
        Self::taking(&lapsed(&claim, !self.entries.is_empty()), claim, self.entries.clone()).prepared()
    }

    fn prepared(mut self) -> Self {
        self.perform(Task::prepare()).unwrap();
        self.log.clear();
        self
    }

    fn script(&mut self, script: impl IntoIterator<Item = Script>) -> &mut Self {
        self.script.extend(script);
        self
    }

    fn pass(&mut self, time: Duration) -> &mut Self {
        self.now.time += time;
        self
    }

    /// The actions and incidents since the last call.
    fn actions(&mut self) -> Vec<String> {
        self.log_incidents();
        std::mem::take(&mut self.log)
    }

    fn log_incidents(&mut self) {
        for (incident, step) in self.run.take_incidents() {
            self.log.push(format!("{}!{}", incident.as_str(), step.unwrap_or_default()));
        }
    }

    fn perform(&mut self, mut task: Task) -> Result<(), Error> {
        let mut reply = Reply::None;
        for _ in 0..100 {
            let action = self.run.advance(&mut task, reply, self.now);
            self.log_incidents();
            reply = match action {
                Action::Done(result) => return result,
                action => self.act(action)?,
            };
        }
        panic!("the task does not end: {:?}", self.log);
    }

    fn act(&mut self, action: Action) -> Result<Reply, Error> {
        let words = match action {
            Action::Write(change) => return self.write(describe_change(&change)),
            Action::Append(number, entry) => {
                let reply = self.write(describe_entry(number, &entry))?;
                self.entries.extend(matches!(reply, Reply::Applied).then_some((number, entry)));
                return Ok(reply);
            }
            Action::ReadJournal => {
                self.log.push("read".into());
                return Ok(Reply::Journal(Box::new(self.journal())));
            }
            Action::ReportFailure(report) => {
                self.failure = Some(*report);
                return Ok(Reply::None);
            }
            Action::DeleteFailure => "delete failure".into(),
            Action::SavePath => return self.perform(Task::save_path()).map(|()| Reply::None),
            Action::WaitForTurn { order, is_first } => {
                format!("wait {}{}", order as i64, if is_first { " first" } else { "" })
            }
            Action::Sleep(time) => format!("sleep {time:?}"),
            Action::StopRenewals => "stop".into(),
            Action::Done(_) => unreachable!(),
        };
        self.log.push(words);
        Ok(Reply::None)
    }

    fn write(&mut self, words: String) -> Result<Reply, Error> {
        self.log.push(words);
        match self.script.pop_front().unwrap_or(Script::Apply) {
            Script::Apply => Ok(Reply::Applied),
            Script::Slow(time) => {
                self.pass(time);
                Ok(Reply::Applied)
            }
            Script::Refuse(holder) => Ok(Reply::Refused(holder)),
            Script::Fail => Err(crate::error::StoreError::new("down").into()),
        }
    }

    fn journal(&self) -> Journal {
        let header = Header { is_http: false, operation: "work".into(), first_started: 0, attempt: 1 };
        let mut entries = self.entries.clone();
        entries.sort_by_key(|(number, _)| *number);
        let mut journal = Journal::default();
        for (number, entry) in &entries {
            journal.read(*number, journal::encode(&header, entry.borrowed()).into()).unwrap();
        }
        journal
    }

    fn call(&mut self, name: &str, kind: StepKind) -> StepId {
        self.run.call_step(name, kind, self.now.time).unwrap()
    }

    /// Calls a step and starts it. If that fails, the step is ended as the library ends it.
    fn start(&mut self, name: &str, kind: StepKind) -> Result<StepId, Error> {
        let step = self.call(name, kind);
        self.perform(Task::start_step(step)).map(|()| step).inspect_err(|error| self.refuse(step, error))
    }

    fn refuse(&mut self, step: StepId, error: &Error) {
        self.end_step(
            step,
            if error.is_retryable() || matches!(error, Error::Cancelled) {
                StepResult::Refusal
            } else {
                StepResult::Misuse
            },
        );
    }

    fn begin(&mut self, name: &str) -> StepId {
        self.start(name, StepKind::Plain).unwrap()
    }

    fn end_step(&mut self, step: StepId, result: StepResult) {
        self.run.end_step(step, result, false, self.now.time);
    }

    fn save(&mut self, step: StepId, progress: Progress) -> Result<(), Error> {
        self.run.note_progress(step, progress);
        self.perform(Task::save_step(step))
    }

    fn succeed(&mut self, step: StepId) -> Result<(), Error> {
        self.save(step, saved("value")).inspect_err(|error| self.refuse(step, error))?;
        self.end_step(step, StepResult::Value);
        Ok(())
    }

    fn fail(&mut self, step: StepId) {
        self.run.note_failure(step, false);
        let _ = self.perform(Task::save_step(step));
        self.end_step(step, StepResult::Failure);
    }

    /// A plain step whose closure succeeds. Returns whether it ran, or what it got instead.
    fn step(&mut self, name: &str) -> &'static str {
        let result = self.start(name, StepKind::Plain).and_then(|step| match self.run.replay_of(step) {
            None => self.succeed(step).map(|()| "ran"),
            Some(Replay { fails, .. }) => {
                self.end_step(step, if fails { StepResult::SavedFailure } else { StepResult::Value });
                Ok(if fails { "saved failure" } else { "replayed" })
            }
        });
        result.unwrap_or_else(|error| error.outcome().as_str())
    }

    fn failing_step(&mut self, name: &str) {
        let step = self.begin(name);
        self.fail(step);
    }

    /// Ends the attempt, and returns the actions of that alone.
    fn end(&mut self, result: Result<&'static str, Cause>) -> Vec<String> {
        self.actions();
        self.run.end(result.map(Bytes::from));
        self.last_writes()
    }

    fn last_writes(&mut self) -> Vec<String> {
        let _ = self.perform(Task::end());
        self.actions()
    }
}
