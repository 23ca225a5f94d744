//! prost messages as a function's result and as its input.

mod canonical;
mod message;
mod response;

pub use self::message::Prost;
pub use self::response::ProstResponse;
