//! Expands `#[no_idempotency]` on a function.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::parse_quote;

use crate::attrs::Kind;
use crate::item::Function;
use crate::options::Options;
use crate::syntax::cannot_be_extractor;
use crate::tokens::{self, Renamed, local};

/// Pairs the first argument with an extractor that frees the layer's claim.
pub(crate) fn expand(options: &Options, mut item: Box<Function>) -> TokenStream {
    let is_helper = item.sig.asyncness.is_none()
        || item.sig.receiver().is_some()
        || item.typed_arguments().any(|argument| cannot_be_extractor(&argument.ty));
    if is_helper {
        // Not a handler: this only exempts it from its block's attribute.
        return item.into_token_stream();
    }
    if let Some(deferred) = tokens::deferred(Kind::OptOut, options, &item) {
        return deferred;
    }

    let (krate, opted_out) = (options.krate(), local("opted_out"));
    let arguments = Renamed::all(&item);
    let bind = arguments.iter().map(Renamed::bind);
    let work = tokens::work(&item.output(), &quote!(#(#bind)*), &item.block());
    let mut inputs = arguments.iter().map(|Renamed { name, argument }| (name, &argument.ty));
    let first = match inputs.next() {
        Some((name, ty)) => quote!((#opted_out, #name): (#krate::__private::OptedOut, #ty)),
        None => quote!(#opted_out: #krate::__private::OptedOut),
    };
    let rest = inputs.map(|(name, ty)| quote!(#name: #ty));
    item.sig.inputs = parse_quote!(#first #(, #rest)*);
    item.set_body(quote!(#opted_out.run(#work).await));
    quote!(#krate::__private::handler! { #[allow(clippy::type_complexity)] #item })
}
