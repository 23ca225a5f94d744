use once::{Error, idempotent};

#[idempotent(key = id, detach)]
async fn borrows(id: &str) -> Result<usize, Error> {
    Ok(id.len())
}

struct Shop;

impl Shop {
    #[idempotent(key = id, name = "bill", skip(self), detach)]
    async fn bill(&self, id: u8) -> Result<u8, Error> {
        Ok(id)
    }
}

#[idempotent(detach)]
async fn handler() {}

fn main() {}
