mod contract;
mod faults;
mod golden;
mod redis;
mod sql;
