use once::idempotent;

#[idempotent]
async fn scalar(_id: u64) -> Result<(), once::Error> {
    Ok(())
}

struct Order;
struct Shipment;

#[idempotent]
async fn ship(_order: Order) -> Result<Shipment, once::Error> {
    Ok(Shipment)
}

fn main() {}
