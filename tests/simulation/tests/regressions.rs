//! Faults that the simulation has found, each as its shortest history. A seed would not outlive a change to the engine.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use once::store::{Capabilities, Change, Finding, Listing, ManualClock, MemoryStore, Page, Store, StoreError, Stored};
use once::store::{Condition, Owner, Row, Write, Written};
use once::{Error, Namespace, Once, RecordId, Resolution};
use tokio::runtime::Runtime;
use tokio::time::sleep;

const LEASE: Duration = Duration::from_secs(3);
const DAY: Duration = Duration::from_secs(24 * 3600);

/// A shared store, as one instance sees it.
struct View {
    store: Arc<MemoryStore>,
    fault: Option<Fault>,
    takeover: OnceLock<Write>,
}

#[derive(Clone, Copy)]
enum Fault {
    CompletionsFail,
    RenewalsAnswerAfterALease,
    /// Another takes the key between two copies of its claim, and a copy of that takeover precedes the completion.
    TakeoverIsRepeated,
    ReadsAnswerAfterADay,
}

impl Store for View {
    async fn write(&self, writes: &[Write]) -> Result<Vec<Written>, StoreError> {
        match (self.fault, &writes[0].change) {
            (Some(Fault::CompletionsFail), Change::Replace { record: Some(_), .. }) => Err(StoreError::new("down")),
            (Some(Fault::RenewalsAnswerAfterALease), Change::Renew { .. }) => {
                let written = self.store.write(writes).await;
                sleep(LEASE).await;
                written
            }
            (Some(Fault::TakeoverIsRepeated), Change::Insert { row, .. }) => {
                let (mut takeover, owner) = (writes[0].clone(), row.owner);
                let row = Row { owner: Owner::from_bytes([7; 16]), due_in: Duration::ZERO, ..row.clone() };
                takeover.change = Change::Replace { owner, when: Condition::Unfinished, row, record: None };
                self.store.write(&[writes[0].clone(), self.takeover.get_or_init(|| takeover).clone()]).await?;
                self.store.write(writes).await
            }
            (Some(Fault::TakeoverIsRepeated), Change::Replace { record: Some(_), .. }) => {
                self.store.write(&[self.takeover.get().unwrap().clone()]).await?;
                self.store.write(writes).await
            }
            _ => self.store.write(writes).await,
        }
    }

    async fn read(&self, id: &RecordId) -> Result<Option<Stored>, StoreError> {
        let stored = self.store.read(id).await;
        if matches!(self.fault, Some(Fault::ReadsAnswerAfterADay)) {
            sleep(DAY).await;
        }
        stored
    }

    async fn unfinished(&self, listing: &Listing) -> Result<Page, StoreError> {
        self.store.unfinished(listing).await
    }

    async fn sweep(&self) -> Result<u64, StoreError> {
        Ok(0)
    }

    async fn check(&self) -> Result<Vec<Finding>, StoreError> {
        Ok(Vec::new())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }
}

/// The first has the fault. The clock is the store's.
fn two_instances(fault: Fault) -> (Runtime, ManualClock, [Once; 2]) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let clock = ManualClock::new();
    let store = Arc::new(MemoryStore::builder().clock(clock.clone()).build());
    let instances = [Some(fault), None].map(|fault| {
        let builder = Once::builder()
            .store(View { store: store.clone(), fault, takeover: OnceLock::new() })
            .runtime(runtime.handle().clone());
        builder.lease(LEASE).store_timeout(DAY * 2).build().unwrap()
    });
    (runtime, clock, instances)
}

/// Work loses its lease, and `meanwhile` completes its key on another instance. A renewal learns of that.
/// The work then ends, and the store fails to answer its completion.
fn answer_of_late_work(has_step: bool, meanwhile: impl AsyncFnOnce(&Once)) -> Result<u32, Error> {
    let (runtime, clock, [late, other]) = two_instances(Fault::CompletionsFail);
    runtime.block_on(late.operation("pay").execute("key", &(), || async {
        if has_step {
            once::step("charge", async |_| Ok::<_, Error>(())).await?;
        }
        clock.advance(LEASE);
        meanwhile(&other).await;
        sleep(LEASE).await;
        Ok(1)
    }))
}

async fn retry(once: &Once) {
    once.operation("pay").execute("key", &(), || async { Ok::<_, Error>(2) }).await.unwrap();
}

async fn resolve(once: &Once) {
    let id = RecordId::new(Namespace::Function("pay"), None, "key");
    once.resolve(id, Resolution::value(&2)).await.unwrap();
}

#[test]
fn work_with_steps_gives_no_answer_once_a_renewal_has_found_its_key_taken() {
    assert!(matches!(answer_of_late_work(true, retry), Err(Error::InProgress)));
}

#[test]
fn work_gives_no_answer_once_a_renewal_has_found_its_key_resolved() {
    assert!(matches!(answer_of_late_work(false, resolve), Err(Error::InProgress)));
}

#[test]
fn work_without_steps_answers_its_own_caller_after_a_takeover() {
    assert!(matches!(answer_of_late_work(false, retry), Ok(1)));
}

#[test]
fn no_step_starts_on_a_confirmation_that_is_older_than_the_lease() {
    let (runtime, clock, [late, other]) = two_instances(Fault::RenewalsAnswerAfterALease);
    let (pay, mut has_begun) = (late.operation("pay"), false);
    let late_work = pay.execute("key", &(), || async {
        sleep(LEASE / 100).await;
        once::step("charge", async |_| {
            has_begun = true;
            Ok::<_, Error>(1)
        })
        .await
    });
    let takeover = async {
        sleep(LEASE / 10).await;
        clock.advance(LEASE);
        retry(&other).await;
    };
    let (result, ()) = runtime.block_on(futures_util::future::join(late_work, takeover));
    assert!(matches!(result, Err(Error::InProgress)));
    assert!(!has_begun);
}

#[test]
fn a_late_copy_of_a_takeover_does_not_apply_again() {
    let (runtime, _, instances) = two_instances(Fault::TakeoverIsRepeated);
    let call =
        |at: usize| runtime.block_on(instances[at].operation("pay").execute("key", &(), async || Ok::<_, Error>(at)));
    assert!(matches!([call(0), call(1)], [Ok(0), Ok(0)]));
}

#[test]
fn resume_within_holds_for_steps_that_are_saved_after_the_key_was_read() {
    let (runtime, clock, [slow, first]) = two_instances(Fault::ReadsAnswerAfterADay);
    let charge = || once::step("charge", async |_| Ok::<_, Error>(()));
    let (pay, retry, mut has_begun) = (first.operation("pay"), slow.operation("pay"), false);
    let fails = pay.execute("key", &(), || async {
        clock.advance(LEASE);
        sleep(LEASE / 10).await;
        charge().await.and(Err::<(), _>(Error::InvalidScope))
    });
    let resumes = retry.execute("key", &(), || async {
        charge().await?;
        once::step("ship", async |_| Ok::<_, Error>(std::mem::replace(&mut has_begun, true))).await.map(drop)
    });
    let (_, result) = runtime.block_on(futures_util::future::join(fails, resumes));
    assert!(format!("{result:?}").contains("resume_within") && !has_begun, "{result:?}");
}
