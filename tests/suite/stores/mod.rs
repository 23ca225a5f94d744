mod contract;
mod faults;
mod golden;
mod pools;
mod redis;
mod sql;
mod sqlite;
mod wrappers;
