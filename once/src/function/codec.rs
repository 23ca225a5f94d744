//! How a function's result becomes bytes, and comes back.
//!
//! ```
//! use std::net::IpAddr;
//! use once::codec;
//!
//! #[once::idempotent(key = host, codec = codec::from_fns(
//!     |address: &IpAddr| Ok(address.to_string().into_bytes()),
//!     |bytes| Ok(str::from_utf8(bytes)?.parse()?),
//! ))]
//! async fn allocate(host: &str) -> Result<IpAddr, once::Error> {
//!     Ok(IpAddr::from([192, 0, 2, 7]))
//! }
//!
//! # #[tokio::main] async fn main() -> Result<(), once::Error> {
//! assert_eq!(allocate("web").await?, allocate("web").await?);
//! # Ok(()) }
//! ```

pub(super) mod contract;
#[cfg(feature = "json")]
mod json;
pub(super) mod message_pack;

use std::fmt;

pub use self::contract::Codec;
#[cfg(feature = "json")]
pub use self::json::Json;
pub use self::message_pack::MessagePack;
pub(crate) use self::message_pack::encode_readable;
#[cfg(feature = "recovery")]
pub(crate) use self::message_pack::{Form, with_stack_for};
pub use super::errors::{ErrorPolicy, KeepErrors, ReleaseErrors};
#[cfg(feature = "tonic")]
pub use super::protobuf::{Prost, ProstResponse};
use crate::error::BoxError;

/// A codec made of two closures.
pub fn from_fns<T, E, D>(encode: E, decode: D) -> FromFns<E, D>
where
    E: Fn(&T) -> Result<Vec<u8>, BoxError>,
    D: Fn(&[u8]) -> Result<T, BoxError>,
{
    FromFns { encode, decode }
}

/// The codec that [`from_fns`] makes.
#[derive(Clone, Copy)]
pub struct FromFns<E, D> {
    encode: E,
    decode: D,
}

impl<T, E, D> Codec<T> for FromFns<E, D>
where
    E: Fn(&T) -> Result<Vec<u8>, BoxError>,
    D: Fn(&[u8]) -> Result<T, BoxError>,
{
    fn encode(&self, value: &T) -> Result<Vec<u8>, BoxError> {
        (self.encode)(value)
    }

    fn decode(&self, bytes: &[u8]) -> Result<T, BoxError> {
        (self.decode)(bytes)
    }
}

impl<E, D> fmt::Debug for FromFns<E, D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FromFns").finish_non_exhaustive()
    }
}
