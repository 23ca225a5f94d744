//! cargo run -p once-examples --bin worker
//!
//! A queue delivers every message twice, and each order ships once. After SIGTERM, the order in hand is finished,
//! its duplicate is acknowledged, and the others go back to the queue.

use std::time::Duration;

use once::{BoxError, idempotent};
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
        tokio::time::sleep(Duration::from_secs(2)).await;
        uuid::Uuid::new_v4().to_string()
    }
}

#[idempotent(key = order.id, name = "ship", ttl = "24h", skip(courier))]
async fn ship(courier: &Courier, order: Order) -> Result<Shipment, once::Error> {
    Ok(Shipment { tracking: courier.collect(order.item).await })
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let (once, mut terminate) = (once::Once::current()?, signal(SignalKind::terminate())?);
        tokio::spawn(async move {
            terminate.recv().await;
            once.shutdown().await;
        });
    }

    let queue = [(1, "kettle"), (2, "lamp")].repeat(2);
    for (id, item) in queue {
        match ship(&Courier, Order { id, item }).await {
            Ok(shipment) => println!("order {id}: acknowledged, tracking {}", shipment.tracking),
            Err(error) if error.is_retryable() => println!("order {id}: requeued, because {error}"),
            Err(error) => println!("order {id}: sent to the dead-letter queue, because {error}"),
        }
    }
    Ok(())
}
