//! Recognising attributes. A macro sees only their names.

use proc_macro2::{Span, TokenStream};
use syn::{Attribute, Ident, Meta};

/// One of our two attributes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Idempotent,
    OptOut,
}

impl Kind {
    pub(crate) fn of(attr: &Attribute) -> Option<Self> {
        [Self::Idempotent, Self::OptOut].into_iter().find(|kind| is_named(attr, kind.name()))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Idempotent => "idempotent",
            Self::OptOut => "no_idempotency",
        }
    }

    pub(crate) fn ident(self) -> Ident {
        Ident::new(self.name(), Span::call_site())
    }
}

pub(crate) fn is_named(attr: &Attribute, name: &str) -> bool {
    attr.path().segments.last().is_some_and(|segment| segment.ident == name)
}

pub(crate) fn arguments(attr: &Attribute) -> TokenStream {
    match &attr.meta {
        Meta::List(list) => list.tokens.clone(),
        _ => TokenStream::new(),
    }
}

/// Whether this attribute reads a handler's signature, and so must expand before we rewrite it.
pub(crate) fn reads_signature(attr: &Attribute) -> bool {
    is_named(attr, "instrument")
        || is_named(attr, "debug_handler")
        || (is_named(attr, "path") && matches!(attr.meta, Meta::List(_)))
}

pub(crate) fn is_test_only(attr: &Attribute) -> bool {
    is_named(attr, "test") || (is_named(attr, "cfg") && arguments(attr).to_string() == "test")
}
