//! The attributes of `once-idempotency`, which re-exports and documents them.
//!
//! Each attribute goes through three stages: parse (`options`, `item`), validate (`valid`) and
//! expand (`block`, `handler`, `function`, `recover`). The logic that they call lives in the runtime crate.

mod attrs;
mod block;
mod cfg;
mod function;
mod handler;
mod item;
mod literal;
mod opt_out;
mod options;
mod reader;
mod recover;
mod syntax;
mod tokens;
mod valid;

use proc_macro::TokenStream;

use crate::attrs::Kind;

// A doc comment here would be appended to the one on the re-export.
#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn idempotent(args: TokenStream, input: TokenStream) -> TokenStream {
    expand(Kind::Idempotent, args.into(), input.into()).into()
}

#[allow(missing_docs)]
#[proc_macro_attribute]
pub fn no_idempotency(args: TokenStream, input: TokenStream) -> TokenStream {
    expand(Kind::OptOut, args.into(), input.into()).into()
}

/// A mistake gives one error, and the item stays, so that its callers give no more.
fn expand(kind: Kind, args: proc_macro2::TokenStream, input: proc_macro2::TokenStream) -> proc_macro2::TokenStream {
    let expanded = syn::parse2::<item::Item>(input.clone()).and_then(|item| {
        let options = options::Options::parse(kind, args)?;
        valid::attributes(kind, item.attrs())?;
        if let item::Item::Fn(item) = &item
            && let Some(versions) = cfg::split(kind, &options, item)
        {
            return Ok(versions);
        }
        match (item, kind) {
            (item::Item::Fn(item), Kind::Idempotent) if options.key.is_some() => function::expand(&options, item),
            (item::Item::Fn(item), Kind::Idempotent) => handler::expand(&options, item),
            (item::Item::Fn(item), Kind::OptOut) => Ok(opt_out::expand(&options, item)),
            (item::Item::Block(item), _) => block::expand(kind, &options, item),
        }
    });
    expanded.unwrap_or_else(|error| {
        let (error, item) = (error.into_compile_error(), item::without_our_attributes(input));
        quote::quote!(#error #item)
    })
}
