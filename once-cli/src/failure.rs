//! Why a command did not succeed: one line, and an exit code.

use std::error::Error;
use std::fmt::Display;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exit {
    Findings = 1,
    Usage = 2,
    NotFound = 3,
    WrongState = 4,
    Store = 5,
    NotConfirmed = 6,
}

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub message: String,
}

impl Exit {
    pub fn because(self, message: impl Display) -> Failure {
        Failure { exit: self, message: message.to_string() }
    }
}

impl Failure {
    /// A failure of the store, with the driver's own words.
    pub fn of_store(what: &str, error: &(dyn Error + 'static)) -> Self {
        let cause = std::iter::successors(Some(error), |error| (*error).source()).last().unwrap_or(error);
        Exit::Store.because(format_args!("{what}: {cause}"))
    }

    /// The message, without any URL: one may hold a password, and a parser may quote what it was given.
    pub fn line(&self) -> String {
        let words = self
            .message
            .split_whitespace()
            .map(|word| if word.contains("://") && word.contains(['@', '=']) { "<URL>" } else { word });
        crate::output::escaped(&words.collect::<Vec<_>>().join(" "))
    }
}

impl From<once::Error> for Failure {
    fn from(error: once::Error) -> Self {
        match error {
            once::Error::InProgress => {
                Exit::WrongState.because("the key is running; cancel it, or wait until it ends or its lease lapses")
            }
            once::Error::AlreadyComplete => Exit::WrongState.because("the key is already complete"),
            once::Error::NotFound(_) => Exit::NotFound.because(error),
            once::Error::Config(_) => Exit::Usage.because(error),
            once::Error::RecordUnreadable => {
                Exit::Store.because("the record is unreadable; if it is sealed, set ONCE_KEYRING or pass --keyring")
            }
            error => Self::of_store("the store failed", &error),
        }
    }
}

impl From<once::ConfigError> for Failure {
    fn from(error: once::ConfigError) -> Self {
        Exit::Usage.because(error)
    }
}

impl From<clap::Error> for Failure {
    fn from(error: clap::Error) -> Self {
        let text = error.to_string();
        let problem = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
        Exit::Usage.because(format_args!("{problem}; see --help"))
    }
}
