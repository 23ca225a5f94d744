//! A process that installs its instance.

use once::{Error, Once, idempotent};
use once_tests::{Faulty, Work};

#[idempotent(key = 1, skip(work))]
async fn ship(work: &Work) -> Result<usize, Error> {
    Ok(work.run().await)
}

#[tokio::test]
async fn the_installed_instance_serves_calls_that_have_no_nearer_one() {
    let (shared, other, work) =
        (Once::builder().store(Faulty::default()).build().unwrap(), Once::builder().build().unwrap(), Work::default());
    assert!(matches!(ship(&work).await, Err(Error::Config(_))));

    shared.install().unwrap();
    assert_eq!(other.install().unwrap_err().setting(), "install");
    assert_eq!(ship(&work).await.unwrap(), 1);
    assert_eq!(shared.task_scope(ship(&work)).await.unwrap(), 1);
    assert_eq!(other.task_scope(ship(&work)).await.unwrap(), 2);
}
