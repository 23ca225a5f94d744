use once::idempotent;

#[idempotent(ttl = "1h", ttl = "2h")]
async fn charge() {}

fn main() {}
