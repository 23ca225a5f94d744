#![deny(unused_must_use)]

use once::{Error, idempotent};

#[idempotent(name = "receipt", key = order, background)]
async fn send_receipt(order: u64) -> Result<(), Error> {
    Ok(())
}

fn main() {
    send_receipt(1);
}
