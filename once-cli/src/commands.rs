//! Each command: a call to the library, and what it prints.

use std::collections::BTreeSet;
use std::future::ready;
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
            Command::Unfinished { older_than, input } => self.list(*older_than, input.as_deref()).await?,
            Command::Show { target, body, values } => self.show(target.id(), *body, *values).await?,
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
            Command::Cancel { target, yes } => {
                let key = self.key(target.id()).await?;
                if let State::Completed(_) = key.state {
                    return Err(Error::AlreadyComplete.into());
                }
                // Running work changes while the question is open, so the answer counts whatever has become of it.
                ask(*yes, &output::details(&key).join("\n"), "No further step will start, and nothing is undone.")?;
                once.cancel(key.id).await?;
                self.say(format_args!("cancelled {}", key.id), json!({ "cancelled": key.id.to_string() }));
            }
            Command::Retry { target, more, operation, yes, .. } => {
                let mut keys = Vec::new();
                if let Some(name) = operation {
                    let is_chosen = |key: &KeyReport| key.park_reason.is_some() && key.operation.as_ref() == Some(name);
                    keys = once.unfinished().try_filter(|key| ready(is_chosen(key))).try_collect().await?;
                } else {
                    for id in std::iter::once(target.id()).chain(more.iter().copied()).collect::<BTreeSet<_>>() {
                        keys.push(self.key_to_settle(id, None).await?);
                    }
                }
                self.retry(&keys, *yes).await?;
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

    async fn list(&self, older_than: Option<Duration>, input: Option<&str>) -> Outcome {
        let (mut keys, mut is_first) = (self.once.unfinished(), true);
        while let Some(key) = keys.try_next().await? {
            let is_running = matches!(key.state, State::Running(_));
            // Alerts use this option, and a cancelled key needs nobody.
            let is_too_young = |least| output::age(&key).map_or(is_running, |age| age < least);
            if older_than.is_some_and(|least| key.is_cancelled || is_too_young(least)) {
                continue;
            }
            if let Some(text) = input
                && !self.has_in_its_input(&key, text).await?
            {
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

    /// An input that cannot be read may be the one that is wanted, so that is an error and no miss.
    async fn has_in_its_input(&self, key: &KeyReport, text: &str) -> Outcome<bool> {
        let input = self.once.saved_values(key.id).await?.input;
        Ok(input.iter().any(|(_, bytes)| {
            // MessagePack holds a string or a body as it is, and JSON has the numbers and the shape.
            String::from_utf8_lossy(bytes).contains(text) || output::saved_value(bytes).to_string().contains(text)
        }))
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

    async fn show(&self, id: RecordId, with_content: bool, with_values: bool) -> Outcome {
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
        if with_values {
            let saved = self.once.saved_values(id).await?;
            for (field, label, values) in [("input", "input", &saved.input), ("values", "value", &saved.steps)] {
                json[field] = values.iter().map(|(name, bytes)| (name.clone(), output::saved_value(bytes))).collect();
                lines.extend(output::value_details(label, &json[field]));
            }
        }
        self.say(lines.join("\n"), json);
        Ok(())
    }

    /// Asks once for all. A key that has changed since it was shown is left alone, and the others go on.
    async fn retry(&self, keys: &[KeyReport], yes: bool) -> Outcome {
        let subject: Vec<_> = match keys {
            [] => return Err(Error::NotFound("parked key").into()),
            _ if keys.iter().any(|key| key.is_resolved) => return Err(Error::AlreadyComplete.into()),
            [key] => output::details(key),
            _ => std::iter::once(output::heading()).chain(keys.iter().map(output::row)).collect(),
        };
        let consequence = "Whatever has no saved result will run. A provider may have forgotten its key.";
        ask(yes, &subject.join("\n"), consequence)?;
        let mut changed = Vec::new();
        for key @ KeyReport { id, .. } in keys {
            if !self.is_unchanged(key).await? {
                changed.push(id.to_string());
                continue;
            }
            match self.once.retry(*id).await {
                Ok(()) => self.say(format_args!("{id} may resume"), json!({ "retry": id.to_string() })),
                Err(Error::InProgress | Error::AlreadyComplete) => changed.push(id.to_string()),
                Err(error) => return Err(error.into()),
            }
        }
        if changed.is_empty() {
            return Ok(());
        }
        Err(Exit::WrongState.because(format!("changed meanwhile, and so left alone: {}", changed.join(" "))))
    }

    async fn is_unchanged(&self, shown: &KeyReport) -> Outcome<bool> {
        let now = self.once.describe(shown.id).await?;
        Ok(now.is_some_and(|now| (&now.state, &now.steps) == (&shown.state, &shown.steps)))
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
        if !self.is_unchanged(shown).await? {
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
