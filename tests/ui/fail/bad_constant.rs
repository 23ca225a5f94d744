use std::time::Duration;

use once::idempotent;

const NEVER: Duration = Duration::ZERO;
const NOTHING: usize = 0;

#[idempotent(ttl = NEVER)]
async fn zero_ttl() {}

#[idempotent(max_body = NOTHING)]
async fn zero_size() {}

#[idempotent(key = 1, lease = Duration::MAX)]
async fn endless_lease() -> Result<(), once::Error> {
    Ok(())
}

fn main() {}
