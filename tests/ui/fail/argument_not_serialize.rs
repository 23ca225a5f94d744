use once::idempotent;

struct Mailer;

#[idempotent(key = id)]
async fn ship(id: u8, mailer: &Mailer) -> Result<(), once::Error> {
    Ok(())
}

fn main() {}
