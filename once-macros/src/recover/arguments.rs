//! Which arguments are saved, and which are provided.

use proc_macro2::Span;
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{FnArg, GenericArgument, Ident, PathArguments, ReceiverKind, Result, Type, parse_quote};

use crate::item::Function;
use crate::options::Options;
use crate::syntax::{bindings, mentions, ungrouped};
use crate::valid::fail;

pub(super) struct Argument {
    pub(super) source: Source,
    /// The type of the value that is saved or provided.
    pub(super) ty: Type,
    pub(super) passing: Passing,
    pub(super) bindings: Vec<Ident>,
    pub(super) is_receiver: bool,
    pub(super) span: Span,
}

pub(super) enum Source {
    /// Under this name.
    Saved(String),
    Provided,
}

/// How the item takes that value.
pub(super) enum Passing {
    Value,
    Reference,
    /// A `&str` or a `&[T]`, which is saved as a `String` or a `Vec`.
    Slice,
    /// Inside this `State` or `Extension`.
    Wrapped(Box<Type>),
}

impl Argument {
    pub(super) fn all(options: &Options, item: &Function) -> Result<Vec<Self>> {
        item.sig.inputs.iter().enumerate().map(|(at, input)| Self::new(options, at, input)).collect()
    }

    fn new(options: &Options, at: usize, input: &FnArg) -> Result<Self> {
        let (ty, bindings, span) = match input {
            FnArg::Typed(input) => ((*input.ty).clone(), bindings(&input.pat), input.ty.span()),
            FnArg::Receiver(receiver) => {
                let ty = match &receiver.kind {
                    ReceiverKind::Reference(_, _, mutability) => parse_quote!(&#mutability Self),
                    ReceiverKind::Typed(_, ty) => (**ty).clone(),
                    _ => parse_quote!(Self),
                };
                (ty, vec![Ident::from(receiver.self_token)], receiver.span())
            }
        };
        if mentions(&ty, &Ident::new("impl", span)) {
            return fail(
                ty,
                "recovery cannot choose this type; name one, or take a `&dyn Trait` and name it in `skip(..)`",
            );
        }
        let skipped = bindings.iter().filter(|name| options.skip.contains(name)).count();
        if skipped != 0 && skipped != bindings.len() {
            return fail(input, "an argument is saved or provided whole; name all of its parts in `skip(..)`, or none");
        }
        let (is_receiver, is_handler) = (matches!(input, FnArg::Receiver(_)), options.key.is_none());
        let is_provided = is_receiver || skipped > 0 || (is_handler && content_of(&ty, "State").is_some());
        let (ty, passing) = match (ungrouped(&ty), content_of(&ty, "State").or(content_of(&ty, "Extension"))) {
            (Type::Reference(reference), _) if reference.mutability.is_some() => {
                return fail(input, "recovery cannot lend this mutably; take it by `&`, or by value");
            }
            (Type::Reference(reference), _) => match ungrouped(&reference.elem) {
                Type::Path(ty) if ty.path.is_ident("str") && !is_provided => {
                    (parse_quote!(::std::string::String), Passing::Slice)
                }
                Type::Slice(syn::TypeSlice { elem, .. }) if !is_provided => {
                    (parse_quote!(::std::vec::Vec<#elem>), Passing::Slice)
                }
                ty => (ty.clone(), Passing::Reference),
            },
            (_, Some(content)) if is_provided && is_handler => {
                (content.clone(), Passing::Wrapped(Box::new(ty.clone())))
            }
            _ => (ty.clone(), Passing::Value),
        };
        let source = if is_provided { Source::Provided } else { Source::Saved(saved_name(at, &bindings)) };
        Ok(Self { source, ty, passing, bindings, is_receiver, span })
    }

    pub(super) fn is_saved(&self) -> bool {
        matches!(self.source, Source::Saved(_))
    }
}

/// It is part of the stored format. Marking an argument as unused does not change it.
fn saved_name(at: usize, bindings: &[Ident]) -> String {
    let names: Vec<_> =
        bindings.iter().map(|name| name.unraw().to_string().trim_start_matches('_').to_owned()).collect();
    if names.is_empty() { format!("#{at}") } else { names.join(",") }
}

/// The `T` of `wrapper<T>`.
fn content_of<'a>(ty: &'a Type, wrapper: &str) -> Option<&'a Type> {
    let Type::Path(ty) = ungrouped(ty) else { return None };
    let segment = ty.path.segments.last().filter(|segment| segment.ident == wrapper)?;
    let PathArguments::AngleBracketed(arguments) = &segment.arguments else { return None };
    let GenericArgument::Type(content) = arguments.args.first()? else { return None };
    Some(content)
}
