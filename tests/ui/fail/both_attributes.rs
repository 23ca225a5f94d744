use once::idempotent;

#[idempotent]
#[once::no_idempotency]
async fn charge() {}

fn main() {}
