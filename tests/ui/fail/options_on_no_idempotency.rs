#[once::no_idempotency(ttl = "1h")]
async fn events() {}

fn main() {}
