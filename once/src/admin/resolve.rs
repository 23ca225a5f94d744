//! Settling a key or a step: giving it a result, letting it go on, or stopping it.

use std::fmt;

use serde::Serialize;

use crate::error::{BoxError, ConfigError, Error};
use crate::format::RecordId;
use crate::format::journal::Progress;
use crate::format::record::{self, Kind};
use crate::format::sealing::Place;
use crate::function::codec;
use crate::instance::Once;
use crate::observe::Action;

/// The result that an operator gives a key or a step.
pub struct Resolution(Recorded);

enum Recorded {
    #[cfg(feature = "axum")]
    Response(axum::response::Response),
    Value(Result<Vec<u8>, BoxError>),
}

impl Resolution {
    /// A handler's response, with any status. Its body may have up to `max_response` bytes.
    #[cfg(feature = "axum")]
    pub fn response(response: impl axum::response::IntoResponse) -> Self {
        Self(Recorded::Response(response.into_response()))
    }

    /// A step's value, or the `Ok` value of a function that has the default codec. It must have the
    /// shape that the work returns, or retries get [`Error::Codec`].
    pub fn value(value: &(impl Serialize + ?Sized)) -> Self {
        Self(Recorded::Value(codec::encode_readable(value)))
    }

    /// The `Ok` value of a function that has another codec, as that codec encodes it.
    pub fn encoded(bytes: impl Into<Vec<u8>>) -> Self {
        Self(Recorded::Value(Ok(bytes.into())))
    }

    fn into_value(self, wrong_kind: &str) -> Result<Vec<u8>, Error> {
        match self.0 {
            Recorded::Value(bytes) => bytes.map_err(|error| invalid(format!("the value cannot be encoded: {error}"))),
            #[allow(unreachable_patterns)]
            _ => Err(invalid(wrong_kind)),
        }
    }
}

impl fmt::Debug for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resolution").finish_non_exhaustive()
    }
}

fn invalid(problem: impl Into<String>) -> Error {
    ConfigError::new("resolution", problem).into()
}

impl Once {
    /// Completes a key that is neither running nor complete. Retries replay `resolution` from now on,
    /// for this instance's `ttl`, or for as long as the key had left if that is longer.
    ///
    /// ```no_run
    /// # async fn settle(once: once::Once, id: once::RecordId) -> Result<(), once::Error> {
    /// once.resolve(id, once::Resolution::value("charge ch_7")).await
    /// # }
    /// ```
    ///
    /// # Errors
    /// [`Error::InProgress`], [`Error::AlreadyComplete`] or [`Error::NotFound`] for a key in another
    /// state, [`Error::RecordUnreadable`] if this instance cannot read its journal, and [`Error::Config`]
    /// for a resolution that its work could not replay. These change nothing.
    /// After [`Error::Store`], look at the key again.
    pub async fn resolve(&self, id: RecordId, resolution: Resolution) -> Result<(), Error> {
        let (key, journal) = self.engine().unsettled(id).await?;
        let record = self.record_of(resolution, journal.header.map(|header| header.is_http)).await?;
        self.engine().resolve(id, &key, record).await?;
        self.engine().monitor.intervention(Action::Resolve, id, None);
        Ok(())
    }

    /// Puts a resolution right, such as a value of the wrong shape. The key stays complete throughout.
    ///
    /// # Errors
    /// [`Error::AlreadyComplete`] if the work itself recorded the result, [`Error::NotFound`] if the key has
    /// no resolution, and [`Error::RecordUnreadable`] if this instance cannot open the one that it has.
    pub async fn replace_resolution(&self, id: RecordId, resolution: Resolution) -> Result<(), Error> {
        let (key, _) = self.engine().read(id).await?.ok_or(Error::NotFound("key"))?;
        let stored = key.found.record.clone().ok_or(Error::NotFound("resolved key"))?;
        if !key.is_resolved() {
            return Err(Error::AlreadyComplete);
        }
        // An instance without the keyring would store the new answer plain.
        record::decode(self.engine().sealing.open(Place::Record(id), stored)?)?;
        self.engine().resolve(id, &key, self.record_of(resolution, None).await?).await?;
        self.engine().monitor.intervention(Action::Resolve, id, None);
        Ok(())
    }

    /// Lets recovery or the key's next retry resume it now, even if it is parked, held or cancelled. Its
    /// [`resume_within`](crate::OnceBuilder::resume_within) and [`max_attempts`](crate::OnceBuilder::max_attempts) start again.
    ///
    /// **What has no saved result then runs again**, and a provider may have forgotten the key that it was sent with.
    ///
    /// # Errors
    /// As for [`resolve`](Self::resolve).
    pub async fn retry(&self, id: RecordId) -> Result<(), Error> {
        self.engine().allow_retry(id).await?;
        self.engine().monitor.intervention(Action::Retry, id, None);
        Ok(())
    }

    /// Stops a key's work. A step that is running ends and is saved, and no other starts: each gets [`Error::Cancelled`], as
    /// the key's retries do. Nothing is undone. The key can still be [retried](Self::retry) or [resolved](Self::resolve).
    ///
    /// It returns at once, and the key is running until its attempt ends. Work with no step left completes as usual.
    ///
    /// # Errors
    /// [`Error::AlreadyComplete`] or [`Error::NotFound`], which change nothing. After [`Error::Store`], cancel it again.
    pub async fn cancel(&self, id: RecordId) -> Result<(), Error> {
        if self.engine().cancel(id).await? {
            self.engine().monitor.intervention(Action::Cancel, id, None);
        }
        Ok(())
    }

    /// `is_http` says whether the key is a request's, if that is known.
    async fn record_of(&self, resolution: Resolution, is_http: Option<bool>) -> Result<Vec<u8>, Error> {
        match resolution.0 {
            #[cfg(feature = "axum")]
            Recorded::Response(response) if is_http != Some(false) => self.response_record(response).await,
            Recorded::Value(_) if is_http == Some(true) => {
                Err(invalid("this key is a request's, so it needs a response"))
            }
            answer => {
                let value = Resolution(answer).into_value("this key is a function's, so it needs a value")?;
                Ok(record::wrap(Kind::Value, &value))
            }
        }
    }

    /// Gives a step its value, in place of any saved failure. The key's next retry resumes with it, even if the key was held or parked.
    ///
    /// # Errors
    /// As for [`resolve`](Self::resolve). [`Error::NotFound`] also if the key's journal lacks the step.
    pub async fn resolve_step(&self, id: RecordId, step: &str, resolution: Resolution) -> Result<(), Error> {
        let value = resolution.into_value("a step needs a value, not a response")?;
        self.engine().settle_step(id, step, Progress::Saved(value.into())).await?;
        self.engine().monitor.intervention(Action::ResolveStep, id, Some(step));
        Ok(())
    }

    /// Says that a step had no effect, so that **the key's next retry runs it again**, even if the key was held or parked.
    /// It also takes the step's saved failures back.
    ///
    /// # Errors
    /// As for [`resolve_step`](Self::resolve_step).
    pub async fn forget_step(&self, id: RecordId, step: &str) -> Result<(), Error> {
        self.engine().settle_step(id, step, Progress::Forgotten).await?;
        self.engine().monitor.intervention(Action::ForgetStep, id, Some(step));
        Ok(())
    }

    #[cfg(feature = "axum")]
    async fn response_record(&self, response: axum::response::Response) -> Result<Vec<u8>, Error> {
        if response.status().is_informational() {
            return Err(invalid("a status below 200 is no final response"));
        }
        let record = crate::http::response::replay::encode_whole(response, self.http()).await;
        record.ok_or_else(|| invalid("the response's body broke off, or is over `max_response`"))
    }
}
