use once::idempotent;

struct Shop;

impl Shop {
    #[idempotent(key = 1, skip(self))]
    async fn ship(&self) -> Result<(), once::Error> {
        Ok(())
    }

    #[idempotent(key = 1)]
    async fn open() -> Result<(), once::Error> {
        Ok(())
    }
}

fn main() {}
