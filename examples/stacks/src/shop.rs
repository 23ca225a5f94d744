//! What `tonic-prost-build` would generate from a `shop.proto`. The services are declared in `build.rs`.

use std::collections::HashMap;

#[derive(Clone, PartialEq, prost::Message)]
pub struct Charge {
    #[prost(string, tag = "1")]
    pub request_id: String,
    #[prost(uint64, tag = "2")]
    pub cents: u64,
    #[prost(map = "string, string", tag = "3")]
    pub labels: HashMap<String, String>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Receipt {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    #[prost(string, tag = "2")]
    pub note: String,
}

include!(concat!(env!("OUT_DIR"), "/shop.Billing.rs"));
include!(concat!(env!("OUT_DIR"), "/shop.Payments.rs"));
