//! Refusing a user who lacks a command. Such a user could claim a key and then fail to renew it, so its work would
//! run again.

use std::sync::{Arc, mpsc};

use futures_util::future::join_all;
use redis::aio::ConnectionLike;
use redis::{RedisResult, cmd};

use super::keys::KeyNames;
use super::link::is_refusal;
use super::requirement::{self, ServerAnswer};
use super::slots::Slots;
use super::store::RedisStore;
use crate::background;
use crate::error::{StoreError, StoreResult};
use crate::format::RecordId;

/// Returns the commands that the user may not run, or that the server does not have.
///
/// Arguments: a key, a journal and the index, by name, and `1` if a slot can move to another primary. The list has
/// every command that the store sends or its scripts call, as does the rule in `docs/reference/stores.md`. Each has all of its
/// arguments, since the server looks for keys among them. The first call fails on a server that cannot check.
const MISSING_COMMANDS: &str = r"#!lua flags=no-writes,allow-stale
redis.acl_check_cmd('EVAL', '', '0')
local key, journal, index, slots_move = unpack(ARGV)
local commands = {
    {'EVALSHA', '', '1', key}, {'TIME'}, {'SCAN', '0'},
    {'GET', key}, {'GETRANGE', key, '0', '0'},
    {'SET', key, '', 'NX', 'GET'}, {'SETRANGE', key, '0', ''}, {'DEL', key, journal},
    {'PTTL', key}, {'PEXPIRE', key, '0'}, {'PEXPIREAT', journal, '0'}, {'PEXPIRETIME', key},
    {'HGET', journal, ''}, {'HGETALL', journal}, {'HSET', journal, '', ''},
    {'ZADD', index, '0', ''}, {'ZREM', index, ''}, {'ZSCORE', index, ''},
    {'ZCOUNT', index, '0', '0'}, {'ZRANGE', index, '0', '0'},
}
if slots_move == '1' then commands[#commands + 1] = {'ASKING'} end
local missing = {}
for _, command in ipairs(commands) do
    local exists, is_allowed = pcall(redis.acl_check_cmd, unpack(command))
    if not (exists and is_allowed) then missing[#missing + 1] = command[1] end
end
return missing";

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn refresh_permissions(&self) {
        let ask = || {
            let store = self.clone();
            async move { store.ask_permissions().await.unwrap_or(ServerAnswer::Silent) }
        };
        self.permissions.refresh(ask).await;
    }

    /// Fails unless work may start on this key. It costs a round trip only until every primary has once answered.
    pub(super) async fn require_permissions(&self, id: &RecordId) -> StoreResult<()> {
        self.refresh_permissions().await;
        let mut problem = self.permissions.problem();
        if !self.permissions.has_had_answer() {
            let name = KeyNames::of(&self.prefix, id, false).main;
            let missing = Box::pin(self.missing_commands(&name, false)).await;
            problem = self.describe(&missing.map_err(StoreError::not_applied)?.unwrap_or_default());
        }
        problem.map(StoreError::unsupported).map_or(Ok(()), Err)
    }

    /// What `build` should report. Permissions depend on the prefix, and neither `prefix` nor `build` can await, so
    /// this may block. It asks on the renewals' connection, which does not need the caller's thread.
    pub(super) fn permissions_problem(&self) -> Option<String> {
        if let Some(renewals) = self.renewals.as_ref().filter(|_| !self.permissions.has_been_asked())
            && let Ok(runtime) = background::runtime()
        {
            let store = Self { link: Arc::clone(renewals), ..self.clone() };
            let (done, wait) = mpsc::channel();
            runtime.spawn(async move {
                store.refresh_permissions().await;
                let _ = done.send(());
            });
            let _ = wait.recv_timeout(requirement::TIMEOUT);
        }
        self.permissions.problem()
    }

    /// Each node of a Cluster has its own ACL.
    pub(super) async fn ask_permissions(&self) -> RedisResult<ServerAnswer> {
        let slots = Slots::ask(&self.link).await?;
        let routes = slots.key_of_each_primary(&self.prefix)?;
        let asks = routes.iter().map(|route| self.missing_commands(route, slots.has_many_primaries()));
        let replies = join_all(asks).await;
        let mut missing = Vec::new();
        for command in replies.iter().flatten().flatten().flatten() {
            if !missing.contains(command) {
                missing.push(command.clone());
            }
        }
        if let Some(problem) = self.describe(&missing) {
            return Ok(ServerAnswer::Unmet(problem));
        }
        let replies: Vec<_> = replies.into_iter().collect::<RedisResult<_>>()?;
        Ok(if replies.contains(&None) { ServerAnswer::Hidden } else { ServerAnswer::Met })
    }

    /// Asks the server that has the key `route`. `None` if it cannot tell.
    async fn missing_commands(&self, route: &str, slots_move: bool) -> RedisResult<Option<Vec<String>>> {
        // `connect` asks before it knows the prefix, and declaring a forbidden key would show in the server's ACL log.
        let route = (!self.link.is_one_server()).then_some(route);
        let KeyNames { main, journal, .. } = KeyNames::of(&self.prefix, &RecordId::from_bytes([0; 32]), true);
        let mut command = cmd("EVAL");
        command.arg(MISSING_COMMANDS).arg(usize::from(route.is_some())).arg(route);
        command.arg((main, journal, self.index_name(), slots_move));
        match self.link.send(&command).await {
            Err(error) if error.code() == Some("NOPERM") => Ok(Some(vec!["EVAL".into()])),
            Err(error) if is_refusal(&error) => {
                tracing::warn!(%error, "cannot see whether the Redis user may run every command that the store needs");
                Ok(None)
            }
            reply => reply.map(Some),
        }
    }

    fn describe(&self, missing: &[String]) -> Option<String> {
        (!missing.is_empty()).then(|| {
            format!(
                "the Redis user may not run `{}` on keys that start with `{}`; allow that, as the ACL rule in \
                 docs/reference/stores.md does",
                missing.join("`, `"),
                self.prefix
            )
        })
    }
}
