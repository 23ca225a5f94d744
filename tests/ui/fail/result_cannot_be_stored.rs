use once::idempotent;

struct Shipment;

#[idempotent(key = id)]
async fn ship(id: u8) -> Result<Shipment, once::Error> {
    Ok(Shipment)
}

fn main() {}
