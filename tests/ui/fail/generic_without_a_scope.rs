use once::{Error, idempotent};

#[idempotent(key = id)]
async fn charge<Gateway>(id: u8) -> Result<u8, Error> {
    Ok(id)
}

#[idempotent(key = id, scope = user)]
async fn scoped_by_something_else<T: Default, const N: usize>(user: T, id: u8) -> Result<u8, Error> {
    drop(user);
    Ok(id)
}

fn main() {}
