//! What an operator does: find, settle and protect records.

mod check;
mod encryption;
mod ids;
mod refusals;
mod settle;

use futures_util::TryStreamExt;
use once::admin::KeyReport;
use once::{Once, RecordId};

async fn listed(once: &Once, id: RecordId) -> Option<KeyReport> {
    once.unfinished().try_collect::<Vec<_>>().await.unwrap().into_iter().find(|key| key.id == id)
}
