use once::idempotent;

#[idempotent(key = id)]
async fn ship(id: u8) -> u8 {
    id
}

fn main() {}
