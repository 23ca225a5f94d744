use once::idempotent;

#[idempotent]
struct Charge;

fn main() {}
