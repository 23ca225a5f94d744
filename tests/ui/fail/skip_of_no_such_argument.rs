use once::idempotent;

#[idempotent(key = _id, skip(mailer))]
async fn ship(_id: u8, _mail: u8) -> Result<(), once::Error> {
    Ok(())
}

fn main() {}
