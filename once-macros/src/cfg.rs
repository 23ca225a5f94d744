//! Arguments that carry `#[cfg(..)]`.
//!
//! A macro cannot tell whether a condition holds, and the expansion depends on which arguments
//! exist. So the function is written out for each answer, and the attribute runs again on the one
//! that the compiler keeps.

use proc_macro2::TokenStream;
use quote::quote;
use syn::FnArg;

use crate::attrs::{self, Kind};
use crate::item::Function;
use crate::options::Options;
use crate::valid::argument_names;

/// The function with and without its first conditional argument, if it has one.
pub(crate) fn split(kind: Kind, options: &Options, item: &Function) -> Option<TokenStream> {
    let mut with = item.clone();
    let (position, condition) = with.sig.inputs.iter_mut().enumerate().find_map(|(position, argument)| {
        let FnArg::Typed(argument) = argument else { return None };
        let at = argument.attrs.iter().position(|attr| attr.path().is_ident("cfg"))?;
        Some((position, attrs::arguments(&argument.attrs.remove(at))))
    })?;
    let mut without = item.clone();
    let others = item.sig.inputs.iter().enumerate().filter(|(at, _)| *at != position);
    without.sig.inputs = others.map(|(_, argument)| argument.clone()).collect();

    let all_names = argument_names(item);
    let [with, without] = [with, without].map(|version| {
        let names = argument_names(&version);
        let skip = options.skip.iter().filter(|name| names.contains(name) || !all_names.contains(name));
        let written = options.written.iter().map(|option| match option.name == "skip" {
            true => {
                let (name, skip) = (&option.name, skip.clone());
                quote!(#name(#(#skip),*))
            }
            false => option.tokens.clone(),
        });
        let (krate, name) = (options.krate(), kind.ident());
        quote!(#[#krate::#name(#(#written),*)] #version)
    });
    Some(quote!(#[cfg(#condition)] #with #[cfg(not(#condition))] #without))
}
