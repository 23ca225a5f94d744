//! Refusing a server that can evict records, whose work would then run again.

use redis::aio::ConnectionLike;
use redis::cmd;

use super::link::{Reconnecting, is_refusal};
use super::requirement::ServerAnswer;
use super::store::RedisStore;
use super::survey::{all_show, field, texts};

impl<C: ConnectionLike + Clone + Send + Sync + 'static> RedisStore<C> {
    pub(super) async fn refresh_eviction(&self) {
        let Some(no_eviction) = &self.no_eviction else { return };
        let ask = || {
            let link = self.link.clone();
            async move { ask(&link).await }
        };
        no_eviction.refresh(ask).await;
    }

    pub(super) fn eviction_problem(&self) -> Option<String> {
        self.no_eviction.as_ref()?.problem()
    }
}

async fn ask(link: &Reconnecting<impl ConnectionLike + Clone + Send + 'static>) -> ServerAnswer {
    let infos = match link.send(cmd("INFO").arg("memory")).await {
        Ok(reply) => texts(reply),
        Err(error) if is_refusal(&error) => {
            tracing::warn!(%error, "cannot see whether Redis evicts records; let this user run `INFO`");
            return ServerAnswer::Hidden;
        }
        Err(_) => return ServerAnswer::Silent,
    };
    if let Some(policy) = infos.iter().find_map(|info| evicting_policy(info)) {
        return ServerAnswer::Unmet(format!(
            "Redis has a `maxmemory` and the policy `{policy}`, so it can evict records, whose work would then run \
             again; set `maxmemory-policy noeviction`, or accept that with `RedisStore::allow_eviction()`"
        ));
    }
    if !all_show(&infos, "maxmemory_policy") {
        tracing::warn!(
            "cannot see whether Redis evicts records: its `INFO` has no `maxmemory_policy`; see that it is `noeviction`"
        );
        return ServerAnswer::Hidden;
    }
    ServerAnswer::Met
}

/// Records have a TTL, so the `volatile` policies evict them too. Some hosted servers have a limit and do not show it.
fn evicting_policy(info: &str) -> Option<&str> {
    field(info, "maxmemory_policy").filter(|policy| *policy != "noeviction" && field(info, "maxmemory") != Some("0"))
}
