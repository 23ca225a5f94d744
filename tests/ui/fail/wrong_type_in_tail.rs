use once::idempotent;

#[idempotent]
async fn charge() -> String {
    5
}

#[idempotent(key = id)]
async fn ship(id: u8) -> Result<String, once::Error> {
    Ok(id)
}

fn main() {}
