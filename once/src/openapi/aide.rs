//! Lets aide see through the types that the attributes put in a handler's signature.

use aide::generate::GenContext;
use aide::openapi::{Operation, Response};
use aide::{OperationInput, OperationOutput};

use crate::http::axum::{Annotated, ExtractedFirst, Guarded, OptedOut, Reply};

type Responses = Vec<(Option<u16>, Response)>;

impl OperationInput for Annotated {}
impl OperationInput for OptedOut {}

macro_rules! same_input {
    ($($wrapper:ident),*) => {$(
        impl<T: OperationInput> OperationInput for $wrapper<T> {
            fn operation_input(context: &mut GenContext, operation: &mut Operation) {
                T::operation_input(context, operation);
            }

            fn inferred_early_responses(context: &mut GenContext, operation: &mut Operation) -> Responses {
                T::inferred_early_responses(context, operation)
            }
        }
    )*};
}

same_input!(Guarded, ExtractedFirst);

impl<R: OperationOutput> OperationOutput for Reply<R> {
    type Inner = R::Inner;

    fn operation_response(context: &mut GenContext, operation: &mut Operation) -> Option<Response> {
        R::operation_response(context, operation)
    }

    fn inferred_responses(context: &mut GenContext, operation: &mut Operation) -> Responses {
        R::inferred_responses(context, operation)
    }
}
