use once::idempotent;

#[idempotent(on_interrupt = "ignore")]
async fn interrupt() {}

#[idempotent(header = "two words")]
async fn header() {}

fn main() {}
