//! The documents that utoipa and aide generate for guarded handlers.

use aide::axum::ApiRouter;
use axum::Json;
use axum::extract::Path;
use once::openapi::Idempotency;
use once::{Once, idempotent, no_idempotency};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::{Modify, OpenApi};

#[derive(Serialize, Deserialize, utoipa::ToSchema, schemars::JsonSchema)]
struct Charge {
    amount: u32,
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
struct Account {
    id: u32,
}

#[utoipa::path(post, path = "/above", request_body = Charge, responses((status = 200, body = Charge), (status = 409, description = "Ours", body = Charge)))]
#[idempotent]
async fn above(Json(charge): Json<Charge>) -> Json<Charge> {
    Json(charge)
}

#[idempotent]
#[utoipa::path(put, path = "/below", request_body = Charge, params(Idempotency), responses(Idempotency, (status = 200, body = Charge)))]
async fn below(Json(charge): Json<Charge>) -> Json<Charge> {
    Json(charge)
}

#[utoipa::path(get, path = "/read")]
async fn read() {}

#[derive(OpenApi)]
#[openapi(paths(above, below, read), modifiers(&Idempotency))]
struct Modified;

#[derive(OpenApi)]
#[openapi(paths(above, below, read))]
struct Plain;

#[test]
fn utoipa_gets_the_header_and_the_problems_in_one_line() {
    let _routed = axum::Router::<()>::new().route("/", axum::routing::post(above).put(below).get(read));
    let (modified, plain) = (json!(Modified::openapi()), json!(Plain::openapi()));
    let (above, below) = (&modified["paths"]["/above"]["post"], &modified["paths"]["/below"]["put"]);
    for operation in [above, below, &plain["paths"]["/below"]["put"]] {
        let [key] = &operation["parameters"].as_array().unwrap()[..] else { panic!("{operation}") };
        assert_eq!(
            [&key["name"], &key["in"], &key["required"]],
            [&json!("Idempotency-Key"), &json!("header"), &json!(false)]
        );
        let statuses: Vec<_> = operation["responses"].as_object().unwrap().keys().collect();
        assert_eq!(statuses, ["200", "400", "409", "413", "422", "500", "503"]);
        let problem = &operation["responses"]["409"]["content"]["application/problem+json"]["schema"];
        assert_eq!(problem["properties"]["code"]["enum"], json!(["idempotency_in_progress"]));
        assert_eq!(problem["properties"]["error"]["required"], json!(["code", "message"]));
        assert_eq!(problem["properties"]["retryable"]["type"], "boolean");
        assert_eq!(
            operation["requestBody"]["content"]["application/json"]["schema"]["$ref"],
            "#/components/schemas/Charge"
        );
    }
    assert_eq!(above["responses"]["409"]["description"], "Ours");
    assert!(above["responses"]["409"]["content"]["application/json"].is_object());
    assert_eq!(modified["paths"]["/read"], plain["paths"]["/read"]);
}

#[test]
fn an_instance_documents_its_own_settings() {
    let mut api = Plain::openapi();
    Once::builder().header("X-Request-Id").require_key(true).build().unwrap().modify(&mut api);
    let key = &json!(api)["paths"]["/above"]["post"]["parameters"][0];
    assert_eq!((&key["name"], &key["required"]), (&json!("x-request-id"), &json!(true)));
}

#[test]
fn aide_sees_an_annotated_handler_as_it_sees_a_plain_one() {
    macro_rules! document {
        ($(#[$attribute:meta])?) => {{
            $(#[$attribute])?
            async fn charge(Path(_): Path<Account>, Json(charge): Json<Charge>) -> Json<Account> {
                Json(Account { id: charge.amount })
            }
            let mut api = aide::openapi::OpenApi::default();
            let _ = ApiRouter::<()>::new().api_route("/{id}", aide::axum::routing::post(charge)).finish_api(&mut api);
            json!(api)
        }};
    }
    let plain: Value = document!();
    let operation = &plain["paths"]["/{id}"]["post"];
    assert!(
        operation["requestBody"].to_string().contains("Charge")
            && operation["responses"].to_string().contains("Account")
    );
    assert_eq!(document!(#[idempotent]), plain);
    assert_eq!(document!(#[no_idempotency]), plain);
}
