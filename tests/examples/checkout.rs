//! A checkout with `recover`, on SeaORM: `checkout DATABASE_URL [--die-after-order]`.
//!
//! `scripts/check-packages` builds it outside the workspace, as a user would.

use axum::http::StatusCode;
use axum::{Json, Router, routing::post};
use once::store::SeaOrmStore;
use once::{BoxError, Once, idempotent, step, step_in_transaction};
use sea_orm::{ActiveModelTrait, ConnectionTrait, Database, DatabaseTransaction, NotSet, Set};

mod order {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "orders")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub id: i32,
        pub cart: i32,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

#[idempotent(name = "checkout", recover, lease = "1s")]
async fn checkout(Json(cart): Json<i32>) -> Result<String, (StatusCode, String)> {
    place(cart).await.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

async fn place(cart: i32) -> Result<String, BoxError> {
    let order = step_in_transaction("order", async |tx: &DatabaseTransaction| {
        Ok::<_, BoxError>(order::ActiveModel { id: NotSet, cart: Set(cart) }.insert(tx).await?.id)
    })
    .await?;
    if std::env::args().any(|argument| argument == "--die-after-order") {
        std::process::exit(1);
    }
    step("charge", async |_| Ok(format!("charged order {order}"))).await
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let database = Database::connect(std::env::args().nth(1).ok_or("pass the database's URL")?).await?;
    database.execute_unprepared("CREATE TABLE IF NOT EXISTS orders (id SERIAL PRIMARY KEY, cart INT NOT NULL)").await?;
    let store = SeaOrmStore::new(database);
    store.migrate().await?;
    let once = Once::builder().store(store).build()?;
    once.install()?;
    once.recovery().start()?;

    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("http://{}", listener.local_addr()?);
    Ok(axum::serve(listener, Router::new().route("/checkout", post(checkout))).await?)
}
