use once::idempotent;

#[idempotent(max_body = "big")]
async fn no_number() {}

#[idempotent(max_body = "0B")]
async fn zero() {}

#[idempotent(max_response = "1M")]
async fn ambiguous() {}

fn main() {}
