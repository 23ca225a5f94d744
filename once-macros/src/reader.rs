//! The forms in which an option is written: `ttl = "1h"`, `detach` and `skip(db)`.

use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream};
use syn::{Error, Ident, LitBool, Result, Token, Type, parenthesized};

use crate::literal::{self, Setting};

/// Reads what follows an option's name.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) name: &'a Ident,
    pub(crate) input: ParseStream<'a>,
}

/// The value of `recover`.
#[derive(Default)]
pub(crate) struct Recovery {
    pub(crate) is_on: bool,
    /// The type of the `impl` block, from `recover = Type`.
    pub(crate) owner: Option<Type>,
}

impl Reader<'_> {
    /// `name = value`.
    pub(crate) fn value<T>(self, parse: impl FnOnce(ParseStream) -> Result<T>) -> Result<T> {
        let Self { name, input } = self;
        match input.parse::<Option<Token![=]>>()? {
            Some(_) => parse(input),
            None => Err(Error::new(name.span(), format!("`{name}` needs a value: `{name} = ...`"))),
        }
    }

    /// `name = "choice"`, for a variant of the runtime's enum `ty`.
    pub(crate) fn choice(self, ty: &str, choices: &[&str]) -> Result<Setting> {
        self.value(|input| literal::choice(input, ty, choices))
    }

    /// `name`, `name = true` or `name = false`.
    pub(crate) fn flag(self) -> Result<bool> {
        if self.input.peek(Token![=]) { Ok(self.value(LitBool::parse)?.value) } else { Ok(true) }
    }

    /// A flag, or `name = Type`.
    pub(crate) fn flag_or_type(self) -> Result<Recovery> {
        if self.input.peek(Token![=]) && !self.input.peek2(LitBool) {
            Ok(Recovery { is_on: true, owner: Some(self.value(Type::parse)?) })
        } else {
            Ok(Recovery { is_on: self.flag()?, owner: None })
        }
    }

    /// `name(first, second)`.
    pub(crate) fn arguments(self) -> Result<Vec<Ident>> {
        let Self { name, input } = self;
        if !input.peek(syn::token::Paren) {
            return Err(Error::new(name.span(), format!("list the arguments in brackets: `{name}(mailer, db)`")));
        }
        let names;
        parenthesized!(names in input);
        Ok(names.parse_terminated(Ident::parse_any, Token![,])?.into_iter().collect())
    }
}
