//! The key's header and the problem responses, for utoipa.

use std::collections::BTreeMap;

use axum::http::Method;
use utoipa::openapi::path::{Operation, Parameter, ParameterBuilder, ParameterIn};
use utoipa::openapi::{Content, Object, ObjectBuilder, OpenApi, RefOr, Required, Response, ResponseBuilder, Type};
use utoipa::{IntoParams, IntoResponses, Modify};

use crate::http::response::rejection::PROBLEM_JSON;
use crate::http::settings::HttpSettings;
use crate::instance::Once;
use crate::problem::{PROBLEMS, Problem};

/// Documents the `Idempotency-Key` header and the problem responses, under the default settings.
///
/// As a modifier it covers every POST, PUT, PATCH and DELETE, and keeps what they already say.
/// For one operation, write `params(Idempotency)` and `responses(Idempotency)`. If you have changed
/// `header`, `methods` or `require_key`, use your [`Once`] as the modifier: `once.modify(&mut api)`.
///
/// ```
/// use once::openapi::Idempotency;
/// use utoipa::OpenApi;
///
/// #[utoipa::path(post, path = "/charges")]
/// #[once::idempotent]
/// async fn charge() {}
///
/// #[derive(OpenApi)]
/// #[openapi(paths(charge), modifiers(&Idempotency))]
/// struct Api;
///
/// assert!(Api::openapi().to_json()?.contains("idempotency_key_conflict"));
/// # Ok::<_, once::BoxError>(())
/// ```
#[derive(Debug, Clone, Copy, Default)]
pub struct Idempotency;

impl Modify for Idempotency {
    fn modify(&self, api: &mut OpenApi) {
        document(api, &HttpSettings::default());
    }
}

/// Like [`Idempotency`], with this instance's `header`, `methods` and `require_key`.
impl Modify for Once {
    fn modify(&self, api: &mut OpenApi) {
        document(api, self.http());
    }
}

impl IntoParams for Idempotency {
    fn into_params(_: impl Fn() -> Option<ParameterIn>) -> Vec<Parameter> {
        vec![parameter(&HttpSettings::default())]
    }
}

impl IntoResponses for Idempotency {
    fn responses() -> BTreeMap<String, RefOr<Response>> {
        let same_status = PROBLEMS.chunk_by(|one, other| one.status == other.status);
        same_status.map(|problems| (problems[0].status.as_str().to_owned(), response(problems).into())).collect()
    }
}

fn document(api: &mut OpenApi, settings: &HttpSettings) {
    for item in api.paths.paths.values_mut() {
        let operations = [
            (Method::GET, &mut item.get),
            (Method::POST, &mut item.post),
            (Method::PUT, &mut item.put),
            (Method::PATCH, &mut item.patch),
            (Method::DELETE, &mut item.delete),
        ];
        for (_, operation) in operations.into_iter().filter(|(method, _)| settings.methods.contains(method)) {
            operation.iter_mut().for_each(|operation| document_operation(operation, settings));
        }
    }
}

fn document_operation(operation: &mut Operation, settings: &HttpSettings) {
    let parameters = operation.parameters.get_or_insert_default();
    let is_key = |known: &RefOr<Parameter>| matches!(known, RefOr::T(known) if known.name.eq_ignore_ascii_case(settings.header.as_str()));
    if !parameters.iter().any(is_key) {
        parameters.push(RefOr::T(parameter(settings)));
    }
    for (status, ours) in Idempotency::responses() {
        let known = operation.responses.responses.entry(status).or_insert_with(|| ours.clone());
        if let (RefOr::T(known), RefOr::T(ours)) = (known, ours) {
            for (media_type, content) in ours.content {
                known.content.entry(media_type).or_insert(content);
            }
        }
    }
}

fn parameter(settings: &HttpSettings) -> Parameter {
    let name = if settings.header == "idempotency-key" { "Idempotency-Key" } else { settings.header.as_str() };
    ParameterBuilder::new()
        .name(name)
        .parameter_in(ParameterIn::Header)
        .required(if settings.require_key { Required::True } else { Required::False })
        .description(Some("A unique value, such as a UUID. A retry that repeats it gets the first response."))
        .schema(Some(Object::with_type(Type::String)))
        .build()
}

fn response(problems: &[Problem]) -> Response {
    let codes = ObjectBuilder::new()
        .schema_type(Type::String)
        .enum_values(Some(problems.iter().map(|problem| problem.code)))
        .build();
    let object = |fields: &[(&str, Type)]| {
        let start = ObjectBuilder::new().property("code", codes.clone()).required("code");
        fields
            .iter()
            .fold(start, |object, (name, kind)| object.property(*name, Object::with_type(kind.clone())).required(*name))
    };
    let fields = [
        ("type", Type::String),
        ("title", Type::String),
        ("status", Type::Integer),
        ("detail", Type::String),
        ("retryable", Type::Boolean),
    ];
    let schema = object(&fields).property("error", object(&[("message", Type::String)])).required("error");
    let schema = schema.property("instance", Object::with_type(Type::String));
    ResponseBuilder::new()
        .description(problems.iter().map(|problem| problem.title).collect::<Vec<_>>().join("; "))
        .content(PROBLEM_JSON, Content::new(Some(schema)))
        .build()
}
