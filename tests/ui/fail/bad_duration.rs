use once::idempotent;

#[idempotent(ttl = "1x")]
async fn unknown_unit() {}

#[idempotent(ttl = "0s")]
async fn zero() {}

#[idempotent(ttl = "1M")]
async fn month_or_minute() {}

#[idempotent(lease = 30)]
async fn no_string() {}

#[idempotent(wait = "0s")]
async fn zero_wait() {}

fn main() {}
