use once::idempotent;

#[idempotent(tll = "1h")]
async fn misspelt() {}

#[idempotent(fail_open = true)]
async fn builder_only() {}

fn main() {}
