use once::idempotent;

#[idempotent(key_from = _id, require_key)]
async fn with_a_header_option(_id: String) {}

#[idempotent(key_from = _id, key = _id)]
async fn with_a_key(_id: String) -> Result<(), once::Error> {
    Ok(())
}

#[idempotent(key_from = _id)]
mod block {
    async fn webhook(_id: String) {}
}

fn main() {}
