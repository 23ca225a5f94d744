//! What is logged while a future runs.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use tracing::Dispatch;
use tracing::instrument::WithSubscriber;

#[derive(Debug, Clone, Default)]
pub struct Logs(Arc<Mutex<Vec<u8>>>);

impl Logs {
    /// Keeps every level of every crate. Tasks that `future` spawns are not heard.
    pub async fn capture<T>(&self, future: impl Future<Output = T>) -> T {
        let (dispatch, _second) = self.dispatchers();
        future.with_subscriber(dispatch).await
    }

    /// Keeps what this thread logs while the result is kept. On a runtime of one thread, that is every task.
    pub fn capture_thread(&self) -> impl Sized + use<> {
        let (dispatch, second) = self.dispatchers();
        (tracing::dispatcher::set_default(&dispatch), second)
    }

    /// Without the second, tracing would cache "disabled" from other tests' threads.
    fn dispatchers(&self) -> (Dispatch, Dispatch) {
        let (second, logs) = (Dispatch::new(tracing::subscriber::NoSubscriber::default()), self.clone());
        let subscriber = tracing_subscriber::fmt().with_max_level(tracing::Level::TRACE);
        (subscriber.with_writer(move || logs.clone()).finish().into(), second)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.0.lock().unwrap()).into_owned()
    }

    /// How many lines hold `text`.
    pub fn count(&self, text: &str) -> usize {
        self.text().lines().filter(|line| line.contains(text)).count()
    }
}

impl Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
