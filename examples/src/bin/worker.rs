//! cargo run -p once-examples --bin worker
//!
//! A queue delivers every message twice, and each order ships once.

use once::idempotent;
use serde::{Deserialize, Serialize};

#[derive(Serialize)]
struct Order {
    id: u64,
    item: &'static str,
}

#[derive(Serialize, Deserialize)]
struct Shipment {
    tracking: String,
}

struct Courier;

impl Courier {
    async fn collect(&self, item: &str) -> String {
        println!("the courier collects the {item}");
        uuid::Uuid::new_v4().to_string()
    }
}

#[idempotent(key = order.id, name = "ship", ttl = "24h", skip(courier))]
async fn ship(courier: &Courier, order: Order) -> Result<Shipment, once::Error> {
    Ok(Shipment { tracking: courier.collect(order.item).await })
}

#[tokio::main]
async fn main() {
    let queue = [(1, "kettle"), (2, "lamp")].repeat(2);
    for (id, item) in queue {
        match ship(&Courier, Order { id, item }).await {
            Ok(shipment) => println!("order {id}: acknowledged, tracking {}", shipment.tracking),
            Err(error) if error.is_retryable() => println!("order {id}: requeued, because {error}"),
            Err(error) => println!("order {id}: sent to the dead-letter queue, because {error}"),
        }
    }
}
