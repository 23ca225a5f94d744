//! Refusing a server that can evict records, whose work would then run again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::aio::ConnectionLike;
use redis::{Value, cmd};
use tokio::sync::OnceCell;

use super::link::{Reconnecting, is_refusal};
use super::survey::{all_show, field, texts};
use crate::background;

const TIMEOUT: Duration = Duration::from_secs(1);
/// A fail-over or an operator can change the policy. The shorter time is for a server that evicts, or did not answer.
const RECHECK_AFTER: Duration = Duration::from_secs(60);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What the servers last said. It is empty until they have been asked.
#[derive(Default)]
pub(super) struct Eviction(OnceCell<Mutex<Verdict>>);

struct Verdict {
    /// The policy of a server that evicts.
    policy: Option<String>,
    ask_again_at: Instant,
}

impl Eviction {
    /// Why no key may be claimed, as far as is known.
    pub(super) fn problem(&self) -> Option<String> {
        self.0.get()?.lock().policy.as_ref().map(|policy| {
            format!(
                "Redis has a `maxmemory` and the policy `{policy}`, so it can evict records, whose work would then run \
                 again; set `maxmemory-policy noeviction`, or accept that with `RedisStore::allow_eviction()`"
            )
        })
    }

    /// Only the first call waits for the servers. Later ones ask in the background when that is due.
    pub(super) async fn refresh<C>(self: &Arc<Self>, link: &Arc<Reconnecting<C>>)
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        let first = || Box::pin(async { Mutex::new(ask(link, None).await) });
        let mut verdict = self.0.get_or_init(first).await.lock();
        if verdict.ask_again_at > Instant::now() {
            return;
        }
        verdict.ask_again_at = Instant::now() + RECHECK_AFTER;
        let (eviction, link, last) = (self.clone(), link.clone(), verdict.policy.clone());
        let recheck = async move {
            let verdict = ask(&link, last).await;
            if let Some(last) = eviction.0.get() {
                *last.lock() = verdict;
            }
        };
        drop(background::runtime().map(|runtime| runtime.spawn(recheck)));
    }
}

/// `last` stands if there is no answer.
async fn ask(link: &Reconnecting<impl ConnectionLike + Clone>, last: Option<String>) -> Verdict {
    let (policy, is_settled) = match tokio::time::timeout(TIMEOUT, link.send::<Value>(cmd("INFO").arg("memory"))).await
    {
        Ok(Ok(reply)) => {
            let infos = texts(reply);
            let is_shown = all_show(&infos, "maxmemory_policy");
            if !is_shown {
                tracing::warn!(
                    "cannot see whether Redis evicts records: its `INFO` has no `maxmemory_policy`; see that it is `noeviction`"
                );
            }
            (infos.iter().find_map(|info| evicting_policy(info)).or(last.filter(|_| !is_shown)), true)
        }
        Ok(Err(error)) if is_refusal(&error) => {
            tracing::warn!(%error, "cannot see whether Redis evicts records; let this user run `INFO`");
            (last, true)
        }
        _ => (last, false),
    };
    let pause = if is_settled && policy.is_none() { RECHECK_AFTER } else { RETRY_AFTER };
    Verdict { policy, ask_again_at: Instant::now() + pause }
}

/// Records have a TTL, so the `volatile` policies evict them too. Some hosted servers have a limit and do not show it.
fn evicting_policy(info: &str) -> Option<String> {
    field(info, "maxmemory_policy")
        .filter(|policy| *policy != "noeviction" && field(info, "maxmemory") != Some("0"))
        .map(Into::into)
}
