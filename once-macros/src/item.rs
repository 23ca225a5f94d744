//! The item that an attribute stands on.

use proc_macro2::{Delimiter, Group, Span, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;
use syn::{Attribute, Error, FnArg, Result, ReturnType, Signature, Type, Visibility, braced, parse_quote};

use crate::attrs::Kind;

pub(crate) enum Item {
    Fn(Box<Function>),
    /// An inline module or an impl block.
    Block(Box<syn::Item>),
}

impl Item {
    pub(crate) fn attrs(&self) -> &[Attribute] {
        match self {
            Self::Fn(function) => &function.attrs,
            Self::Block(block) => match &**block {
                syn::Item::Mod(module) => &module.attrs,
                syn::Item::Impl(block) => &block.attrs,
                _ => &[],
            },
        }
    }
}

impl Parse for Item {
    fn parse(input: ParseStream) -> Result<Self> {
        if input.fork().parse::<Function>().is_ok() {
            return input.parse().map(Self::Fn);
        }
        match input.parse()? {
            item @ (syn::Item::Mod(_) | syn::Item::Impl(_)) => Ok(Self::Block(Box::new(item))),
            _ => Err(Error::new(
                Span::call_site(),
                "this attribute goes on an `async fn` with a body, an inline `mod` or an `impl` block",
            )),
        }
    }
}

/// A function whose body stays tokens, so that a half-typed one is the compiler's to report.
#[derive(Clone)]
pub(crate) struct Function {
    pub(crate) attrs: Vec<Attribute>,
    pub(crate) vis: Visibility,
    pub(crate) sig: Signature,
    body: Group,
}

impl Function {
    /// The body with its own braces, which errors in it point to.
    pub(crate) fn block(&self) -> TokenStream {
        self.body.to_token_stream()
    }

    pub(crate) fn set_body(&mut self, statements: TokenStream) {
        let span = self.body.span();
        self.body = Group::new(Delimiter::Brace, statements);
        self.body.set_span(span);
    }

    pub(crate) fn output(&self) -> Type {
        match &self.sig.output {
            ReturnType::Type(_, output) => (**output).clone(),
            ReturnType::Default => parse_quote!(()),
        }
    }

    pub(crate) fn output_span(&self) -> Span {
        match &self.sig.output {
            ReturnType::Type(_, output) => output.span(),
            ReturnType::Default => self.sig.ident.span(),
        }
    }

    pub(crate) fn typed_arguments(&self) -> impl Iterator<Item = &syn::PatType> {
        self.sig.inputs.iter().filter_map(|argument| match argument {
            FnArg::Typed(argument) => Some(argument),
            FnArg::Receiver(_) => None,
        })
    }
}

impl Parse for Function {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut attrs = input.call(Attribute::parse_outer)?;
        let (vis, sig) = (input.parse()?, input.parse()?);
        // The group is kept as it came, so that a syntax error in it is reported once.
        let TokenTree::Group(body) = input.fork().parse()? else { return Err(input.error("expected a body")) };
        let inside;
        braced!(inside in input);
        let inner = inside.call(Attribute::parse_inner)?;
        let (has_inner, statements) = (!inner.is_empty(), inside.parse()?);
        attrs.extend(inner.into_iter().map(|attr| Attribute { style: syn::AttrStyle::Outer, ..attr }));
        let mut function = Self { attrs, vis, sig, body };
        if has_inner || function.body.delimiter() != Delimiter::Brace {
            function.set_body(statements);
        }
        Ok(function)
    }
}

impl ToTokens for Function {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let (Self { attrs, vis, sig, .. }, block) = (self, self.block());
        tokens.extend(quote!(#(#attrs)* #vis #sig #block));
    }
}

/// The item after a mistake. Our attributes go, so that they do not report it again.
pub(crate) fn without_our_attributes(input: TokenStream) -> TokenStream {
    struct Strip;
    impl VisitMut for Strip {
        fn visit_attributes_mut(&mut self, attrs: &mut Vec<Attribute>) {
            for attr in attrs.iter_mut().filter(|attr| Kind::of(attr).is_some()) {
                *attr = parse_quote!(#[cfg(all())]);
            }
        }
    }
    let Ok(mut item) = syn::parse2::<syn::Item>(input.clone()) else { return input };
    Strip.visit_item_mut(&mut item);
    item.into_token_stream()
}
