//! `once` with other stacks: a gRPC service to guard, and a reqwest client that retries safely.

pub mod retrying;
pub mod shop;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/reference/grpc.md")]
struct GrpcPage;

#[cfg(doctest)]
#[doc = include_str!("../../../docs/reference/clients.md")]
struct CallingPage;
