//! Each command: a call to the library, and what it prints.

use std::time::Duration;

use futures_util::TryStreamExt;
use once::admin::KeyReport;
use once::store::{Finding, State};
use once::{Error, Once, RecordId};
use serde_json::{Value, json};

use crate::arguments::Command;
use crate::failure::{Exit, Failure};
use crate::output::{self, print, print_json};

type Outcome<T = ()> = Result<T, Failure>;

pub struct Session {
    pub once: Once,
    pub json: bool,
    /// What `check` cannot see from this connection.
    pub unchecked: Option<&'static str>,
}

impl Session {
    pub async fn run(&self, command: &Command) -> Outcome {
        let once = &self.once;
        match command {
            Command::Unfinished { older_than } => self.list(*older_than).await?,
            Command::Show { target, body } => self.show(target.id(), *body).await?,
            Command::Resolve { target, answer, yes } => {
                let (id, resolution) = (target.id(), answer.resolution()?);
                let key = self.key_to_settle(id, answer.step.as_deref()).await?;
                let replacing = if key.is_resolved { ", in place of an operator's earlier one" } else { "" };
                self.confirm(&key, *yes, &format!("Retries will get the result that you gave{replacing}.")).await?;
                match &answer.step {
                    Some(step) => once.resolve_step(id, step, resolution).await?,
                    None if key.is_resolved => once.replace_resolution(id, resolution).await?,
                    None => once.resolve(id, resolution).await?,
                }
                self.say(format_args!("resolved {id}"), json!({ "resolved": id.to_string(), "step": answer.step }));
            }
            Command::Forget { target, step, yes } => {
                let id = target.id();
                match step {
                    Some(step) => {
                        self.confirm(
                            &self.key_to_settle(id, Some(step)).await?,
                            *yes,
                            "The next retry will run this step again.",
                        )
                        .await?;
                        once.forget_step(id, step).await?;
                    }
                    None => self.forget(id, *yes).await?,
                }
                self.say(format_args!("forgot {id}"), json!({ "forgot": id.to_string(), "step": step }));
            }
            Command::Retry { target, yes } => {
                let id = target.id();
                let key = self.key_to_settle(id, None).await?;
                if key.is_resolved {
                    return Err(Error::AlreadyComplete.into());
                }
                let consequence =
                    "The next retry will run whatever has no saved result. A provider may have forgotten its key.";
                self.confirm(&key, *yes, consequence).await?;
                once.retry(id).await?;
                self.say(format_args!("the next retry resumes {id}"), json!({ "retry": id.to_string() }));
            }
            Command::Migrate => self.say("the store is up to date", json!({ "migrated": true })),
            Command::Sweep => {
                let swept = once.sweep().await?;
                self.say(format_args!("deleted {swept} expired records"), json!({ "swept": swept }));
            }
            Command::Check => self.check().await?,
        }
        Ok(())
    }

    fn say(&self, text: impl std::fmt::Display, json: Value) {
        if self.json { print_json(&json) } else { print(text) }
    }

    async fn list(&self, older_than: Option<Duration>) -> Outcome {
        let (mut keys, mut is_first) = (self.once.unfinished(), true);
        while let Some(key) = keys.try_next().await? {
            let is_running = matches!(key.state, State::Running(_));
            if older_than.is_some_and(|least| output::age(&key).map_or(is_running, |age| age < least)) {
                continue;
            }
            if std::mem::take(&mut is_first) && !self.json {
                print(output::heading());
            }
            self.say(output::row(&key), output::to_json(&key));
        }
        if is_first && !self.json {
            print("no unfinished keys");
        }
        Ok(())
    }

    async fn key(&self, id: RecordId) -> Outcome<KeyReport> {
        Ok(self.once.describe(id).await?.ok_or(Error::NotFound("key"))?)
    }

    /// The library checks all this again. It is checked here so that nobody is asked to confirm what cannot be done.
    async fn key_to_settle(&self, id: RecordId, step: Option<&str>) -> Outcome<KeyReport> {
        let key = self.key(id).await?;
        Err(Failure::from(match (&key.state, step) {
            (State::Running(_), _) => Error::InProgress,
            (State::Completed(_), None) if key.is_resolved => return Ok(key),
            (State::Completed(_), _) => Error::AlreadyComplete,
            _ if key.is_unreadable => Error::RecordUnreadable,
            (_, Some(name)) if key.steps.iter().all(|step| step.name != name) => Error::NotFound("step"),
            _ => return Ok(key),
        }))
    }

    async fn show(&self, id: RecordId, with_content: bool) -> Outcome {
        let key = self.key(id).await?;
        let (mut lines, mut json) = (output::details(&key), output::to_json(&key));
        match self.once.stored_result(id).await {
            Ok(None) => {}
            Err(Error::RecordUnreadable) if !with_content => {
                (json["result"], json["unreadable"]) = (json!({ "kind": "unreadable" }), true.into());
            }
            Ok(Some(result)) => json["result"] = output::result_to_json(result, with_content).await,
            Err(error) => return Err(error.into()),
        }
        lines.extend(json.get("result").into_iter().flat_map(output::result_details));
        self.say(lines.join("\n"), json);
        Ok(())
    }

    async fn forget(&self, id: RecordId, yes: bool) -> Outcome {
        const CONSEQUENCE: &str = "The next retry will run all of the work again.";
        match self.once.describe(id).await {
            Ok(Some(KeyReport { state: State::Running(_), .. })) => return Err(Error::InProgress.into()),
            Err(Error::RecordUnreadable) => ask(yes, "The key's entry is damaged.", CONSEQUENCE)?,
            key => self.confirm(&key?.ok_or(Error::NotFound("key"))?, yes, CONSEQUENCE).await?,
        }
        Ok(self.once.forget(id).await?.then_some(()).ok_or(Error::NotFound("key"))?)
    }

    /// Shows the key and asks. The answer counts only if the key is still as it was shown.
    async fn confirm(&self, shown: &KeyReport, yes: bool, consequence: &str) -> Outcome {
        ask(yes, &output::details(shown).join("\n"), consequence)?;
        let now = self.key(shown.id).await?;
        if (&now.state, &now.steps) != (&shown.state, &shown.steps) {
            return Err(Exit::WrongState.because("the key has changed meanwhile; look at it again"));
        }
        Ok(())
    }

    async fn check(&self) -> Outcome {
        let findings = self.once.check().await?;
        let unchecked = self.unchecked.map(|message| Finding::new("unchecked", message));
        for finding in findings.iter().chain(&unchecked) {
            self.say(
                output::escaped(&finding.to_string()),
                json!({ "code": finding.code, "message": finding.message }),
            );
        }
        if !findings.is_empty() {
            return Err(Exit::Findings.because("the store could lose records, or refuse them"));
        }
        if !self.json {
            print("found nothing that could lose a record");
        }
        Ok(())
    }
}

/// Uses standard error, so that standard output has only the outcome.
fn ask(yes: bool, subject: &str, consequence: &str) -> Outcome {
    if yes {
        return Ok(());
    }
    eprint!("{subject}\n{consequence} Go on? [y/N] ");
    let reply = std::io::stdin().lines().next().and_then(Result::ok).unwrap_or_default();
    if matches!(reply.trim().to_lowercase().as_str(), "y" | "yes") {
        return Ok(());
    }
    Err(Exit::NotConfirmed.because("nothing was changed; answer y, or pass --yes"))
}
