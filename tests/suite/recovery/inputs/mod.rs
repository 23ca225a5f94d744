//! Saved inputs: the work gets the value that its caller gave, or it does not run.

mod changes;
mod deploys;
mod generated;
mod refusals;

use std::sync::{Arc, Mutex};

use once::{Error, Once, step};
use once_tests::Logs;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::on_a_manual_clock;
use crate::HOUR;

trait Input: Serialize + DeserializeOwned + Send + 'static {}

impl<T: Serialize + DeserializeOwned + Send + 'static> Input for T {}

/// One key on a store that outlasts the builds that use it.
struct Key {
    build: Box<dyn Fn() -> Once>,
    logs: Logs,
}

impl Key {
    /// A key whose first attempt has failed, and that is due. `None` if its input cannot be saved.
    async fn of<I: Input>(input: I) -> Option<Self> {
        let (builder, clock, _) = on_a_manual_clock();
        let once = builder().build().unwrap();
        let fails = async |_: I| step("pay", async |_| Err::<(), _>(Error::InvalidScope)).await;
        let job = once.operation("refund").recover(fails).unwrap();
        let _recovery = once.recovery().only(["refund"]).manual().unwrap();
        let error = job.execute("key", input).await.unwrap_err();
        once.drain().await;
        clock.advance(HOUR);
        let key = Self { build: Box::new(move || builder().build().unwrap()), logs: Logs::default() };
        matches!(error, Error::InvalidScope).then_some(key)
    }

    /// What the work of a build with this type of input is run on, if that build takes the key.
    async fn read_as<I: Input>(&self) -> Option<I> {
        let once = (self.build)();
        let got = Arc::new(Mutex::new(None));
        let seen = got.clone();
        let work = move |input: I| {
            *seen.lock().unwrap() = Some(input);
            async { Ok::<_, Error>(()) }
        };
        let _job = once.operation("refund").recover(work).unwrap();
        let recovery = once.recovery().only(["refund"]).manual().unwrap();
        let attempts = self.logs.capture(recovery.run_due()).await.unwrap();
        let got = got.lock().unwrap().take();
        assert_eq!(attempts, usize::from(got.is_some()));
        got
    }
}
