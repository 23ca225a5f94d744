//! The Redis store. `store.rs` has its type, `value.rs` the layout of a key, and `scripts.rs` the Lua that changes one.

mod claim;
mod connect;
mod eviction;
mod index;
mod index_entry;
mod keys;
mod link;
mod listing;
mod migrate;
mod permissions;
mod pipeliner;
mod reads;
mod requirement;
mod scripts;
mod slots;
mod store;
mod store_impl;
mod survey;
mod sweep;
mod value;
mod writes;

pub use self::store::RedisStore;
