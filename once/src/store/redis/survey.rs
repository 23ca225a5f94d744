//! Checking the settings of every primary.

use redis::aio::ConnectionLike;
use redis::{RedisResult, Value, cmd};

use super::link::is_refusal;
use super::requirement::ServerAnswer;
use super::slots::Slots;
use super::store::RedisStore;
use crate::store::Finding;

/// What `check` reads from `INFO`, and what an operator must confirm if a server leaves it out.
const INFO_FIELDS: [(&str, &str); 3] = [
    ("maxmemory_policy", "`maxmemory-policy` is `noeviction`"),
    ("aof_enabled", "`appendonly` is `yes`"),
    ("role", "the server is a primary"),
];

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn key_of_each_primary(&self) -> RedisResult<Vec<String>> {
        Slots::ask(&self.link).await?.key_of_each_primary(&self.prefix)
    }

    pub(super) async fn findings(&self) -> RedisResult<Vec<Finding>> {
        // A Cluster's client asks every primary for this.
        let info = unless_refused(self.link.send(&cmd("INFO")).await)?.map(texts);
        let lines: Vec<_> = info.iter().flatten().flat_map(|text| text.lines()).collect();
        let mut findings = Vec::new();
        if info.is_none() {
            let message = "`INFO` was refused, so eviction, persistence and replication are unknown; allow it";
            findings.push(Finding::new("unchecked", message));
        }
        for (name, advice) in INFO_FIELDS {
            if info.as_ref().is_some_and(|infos| !all_show(infos, name)) {
                findings.push(Finding::new("unchecked", format!("`INFO` did not show `{name}`; see that {advice}")));
            }
        }
        let mut policies = lines.iter().filter_map(|line| line.strip_prefix("maxmemory_policy:"));
        if let Some(policy) = policies.find(|policy| *policy != "noeviction") {
            let message = format!("`maxmemory-policy` is `{policy}`, so a full server drops records; set `noeviction`");
            findings.push(Finding::new("eviction", message));
        }
        if lines.contains(&"aof_enabled:0") {
            let message = "a restart loses the records since the last snapshot; set `appendonly yes`";
            findings.push(Finding::new("persistence", message));
        } else {
            findings.extend(self.fsync_findings().await?);
        }
        if lines.contains(&"role:slave") && !lines.contains(&"role:master") {
            findings.push(Finding::new("replica", "this server is a replica; connect to the primary"));
        }
        match self.ask_permissions().await? {
            ServerAnswer::Met => {}
            ServerAnswer::Unmet(problem) => findings.push(Finding::new("permissions", problem)),
            ServerAnswer::Hidden | ServerAnswer::Silent => {
                let message =
                    "the server did not say which commands this user may run; compare with docs/reference/stores.md";
                findings.push(Finding::new("unchecked", message));
            }
        }
        Ok(findings)
    }

    async fn fsync_findings(&self) -> RedisResult<Vec<Finding>> {
        let mut settings = Vec::new();
        for key in &self.key_of_each_primary().await? {
            let reply = self.link.send_to_server_of(key, cmd("CONFIG").arg("GET").arg("appendfsync")).await;
            settings.push(unless_refused(reply)?.and_then(|reply| texts(reply).pop()));
        }
        let mut findings = Vec::new();
        if settings.iter().flatten().any(|setting| setting != "always") {
            let message = "a crash of the host loses the latest records; set `appendfsync always`";
            findings.push(Finding::new("persistence", message));
        }
        // Hosted servers often have no `CONFIG`, or leave this setting out.
        if settings.contains(&None) {
            let message = "`CONFIG GET` did not show `appendfsync` on every primary; see that it is `always`";
            findings.push(Finding::new("unchecked", message));
        }
        Ok(findings)
    }
}

fn unless_refused<T>(reply: RedisResult<T>) -> RedisResult<Option<T>> {
    reply.map(Some).or_else(|error| if is_refusal(&error) { Ok(None) } else { Err(error) })
}

/// A field of one server's `INFO`.
pub(super) fn field<'a>(info: &'a str, name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
}

/// Whether every server's `INFO` has this field.
pub(super) fn all_show(infos: &[String], name: &str) -> bool {
    !infos.is_empty() && infos.iter().all(|info| field(info, name).is_some())
}

/// Every text in a reply. A Cluster gives a reply for each server.
pub(super) fn texts(reply: Value) -> Vec<String> {
    match reply {
        Value::Array(items) => items.into_iter().flat_map(texts).collect(),
        Value::Map(members) => members.into_iter().flat_map(|(_, value)| texts(value)).collect(),
        text => redis::from_redis_value(text).into_iter().collect(),
    }
}
