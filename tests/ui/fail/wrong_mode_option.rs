use once::idempotent;

#[idempotent(name = "charge")]
async fn charge() {}

#[idempotent(key = 1, require_key)]
async fn ship() -> Result<(), once::Error> {
    Ok(())
}

fn main() {}
