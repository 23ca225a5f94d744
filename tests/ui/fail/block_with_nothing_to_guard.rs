use once::idempotent;

#[idempotent]
mod payments {
    fn _helper() {}
}

struct Shop;

#[idempotent]
impl Shop {
    async fn _method(&self) {}
}

fn main() {}
