use once::idempotent;

#[idempotent]
fn charge() {}

#[idempotent(key = _id)]
fn ship(_id: u8) -> Result<(), once::Error> {
    Ok(())
}

fn main() {}
