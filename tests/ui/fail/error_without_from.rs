use once::idempotent;

struct ShipError;

#[idempotent(key = id)]
async fn ship(id: u8) -> Result<u8, ShipError> {
    Ok(id)
}

fn main() {}
