//! The pieces of output that handlers and functions share.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Ident, Type};

use crate::attrs::{Kind, is_named, reads_signature};
use crate::item::Function;
use crate::literal::Setting;
use crate::options::{Options, Override};
use crate::syntax::nameable;
use crate::valid::Transaction;

/// A variable that the user's code cannot see or shadow.
pub(crate) fn local(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// Generated code that errors place at `span`, and that lints still know to be generated.
pub(crate) fn generated_at(span: Span) -> Span {
    Span::call_site().located_at(span)
}

/// The runtime's hidden module, for use in code placed at `span`.
pub(crate) fn private_at(options: &Options, span: Span) -> TokenStream {
    let krate = options.krate().into_iter().map(|mut token| {
        token.set_span(token.span().located_at(span));
        token
    });
    quote_spanned!(generated_at(span)=> #(#krate)*::__private)
}

pub(crate) fn optional(value: Option<impl ToTokens>) -> TokenStream {
    match value {
        Some(value) => quote!(::core::option::Option::Some(#value)),
        None => quote!(::core::option::Option::None),
    }
}

/// The expression for a setting's value.
pub(crate) fn setting(options: &Options, setting: &Setting) -> TokenStream {
    match setting {
        Setting::Literal(value) => value.clone(),
        Setting::Constant { value, check } => {
            let private = private_at(options, value.span());
            let span = generated_at(value.span());
            let check = Ident::new(check, span);
            quote_spanned!(span=> #private::checked::#check(#value))
        }
        Setting::Variant { ty, variant } => {
            let krate = options.krate();
            quote!(#krate::#ty::#variant)
        }
    }
}

/// The runtime's `Options`, with those that were written.
pub(crate) fn common_options(options: &Options) -> TokenStream {
    let krate = options.krate();
    let fields = options.overrides().map(|(field, value)| {
        let field = format_ident!("{field}");
        let value = match value {
            Override::To(value) => optional(Some(setting(options, value))),
            Override::Flag => quote!(true),
        };
        quote!(#field: #value)
    });
    let saves_jobs = (options.background && options.key.is_some()).then(|| quote!(saves_jobs: true,));
    quote!(#krate::__private::Options { #(#fields,)* #saves_jobs ..#krate::__private::Options::NONE })
}

/// The value of `once`, which may be a `Once` or anything that derefs to one.
pub(crate) fn instance(options: &Options) -> TokenStream {
    let krate = options.krate();
    optional(options.once.as_ref().map(|once| {
        let once = borrowed(once);
        quote!(<#krate::Once as ::core::clone::Clone>::clone(#once))
    }))
}

/// The runtime's record of an item that has keys of its own, and an item that it needs beside the function.
pub(crate) fn named_function(options: &Options, item: &Function) -> (TokenStream, TokenStream) {
    let (krate, function) = (options.krate(), item.sig.ident.unraw());
    let (name, marker) = match &options.name {
        Some(name) => (name.to_token_stream(), TokenStream::new()),
        None => {
            // An attribute cannot see the `impl` around it. Inside one, this constant is associated,
            // its bare name does not resolve, and the compiler's error spells out the fix.
            let marker = format_ident!(
                "__{function}_is_in_an_impl_block_so_its_attribute_needs_a_name",
                span = generated_at(function.span())
            );
            let suffix = format!("::{function}");
            let name = quote!({ let () = #marker; ::core::concat!(::core::module_path!(), #suffix) });
            (name, quote!(#[doc(hidden)] #[allow(non_upper_case_globals, dead_code)] const #marker: () = ();))
        }
    };
    let function = quote! {({
        static __ONCE_FUNCTION: #krate::__private::AnnotatedFunction =
            #krate::__private::AnnotatedFunction::new(#name, ::core::concat!(::core::file!(), ":", ::core::line!()));
        &__ONCE_FUNCTION
    })};
    (function, marker)
}

/// The value of `key`, `key_from` or `scope`, as text.
pub(crate) fn text(options: &Options, value: &syn::Expr) -> TokenStream {
    let (krate, value) = (options.krate(), borrowed(value));
    quote!(#krate::__private::text(#value))
}

/// The fingerprint of `values`, under the `Compare` in the local variable `compare`.
pub(crate) fn fingerprint<T: ToTokens>(options: &Options, values: impl IntoIterator<Item = T>) -> TokenStream {
    let (krate, values) = (options.krate(), values.into_iter().map(|value| borrowed(&value)));
    let compare = local("compare");
    quote!(#krate::__private::Arguments::new(#compare)#(.and(#values))*.finish())
}

fn borrowed(value: &impl ToTokens) -> TokenStream {
    quote_spanned!(generated_at(value.span())=> &(#value))
}

/// The type of the ticket that the work runs under, and the statement that lends it its connection.
pub(crate) fn ticket(
    options: &Options,
    transaction: Option<&Transaction>,
    connection: &Ident,
) -> (TokenStream, TokenStream) {
    let krate = options.krate();
    let Some(Transaction { pattern, connection: ty, is_shared }) = transaction else {
        return (quote!(#krate::__private::Lease), quote!(let () = #connection;));
    };
    let as_connection = quote_spanned!(generated_at(ty.span())=> <#ty as #krate::__private::Lend<'_>>);
    let [lend, borrow] =
        [quote!(lend), quote!(borrow)].map(|method| quote_spanned!(generated_at(ty.span())=> #as_connection::#method));
    let (loan, share) = (local("loan"), is_shared.then(|| quote!(&*)));
    let lend_connection = quote! {
        let mut #connection = #connection;
        let mut #loan = #lend(&mut #connection);
        let #pattern = #share #borrow(&mut #loan);
    };
    (quote_spanned!(generated_at(ty.span())=> #as_connection::Ticket), lend_connection)
}

/// The user's body as an async block, which `prologue` opens.
pub(crate) fn work(output: &Type, prologue: &TokenStream, body: &TokenStream) -> TokenStream {
    let (output, value) = (nameable(output), local("value"));
    quote! {
        async move {
            #prologue
            // An early `return` of the declared type tells inference what `?` converts to.
            if let ::core::option::Option::Some(#value) = ::core::option::Option::None::<#output> {
                return #value;
            }
            // The `let` drops the body's temporaries before its arguments, as a function does.
            #[allow(unused_braces, clippy::diverging_sub_expression)]
            let #value: #output = #body;
            #[allow(unreachable_code)]
            #value
        }
    }
}

/// An expansion, or an error if the feature that its options need is off.
pub(crate) fn needing_features(options: &Options, items: TokenStream) -> TokenStream {
    let krate = options.krate();
    if options.recovery().is_some() { quote!(#krate::__private::recoverable! { #items }) } else { items }
}

/// The handler with our attribute moved last, if another attribute must see it unchanged first.
pub(crate) fn deferred(kind: Kind, options: &Options, item: &Function) -> Option<TokenStream> {
    // `debug_handler` calls the handler with as many arguments as it saw, so it goes after a change in their number.
    let changes_arity = item.sig.inputs.is_empty() || options.transaction.is_some();
    let (late, others): (Vec<_>, Vec<_>) =
        item.attrs.iter().partition(|attr| changes_arity && is_named(attr, "debug_handler"));
    let last = others.iter().rposition(|attr| reads_signature(attr))?;
    let (before, after) = others.split_at(last + 1);
    let (krate, name, written) = (options.krate(), kind.ident(), options.written.iter().map(|option| &option.tokens));
    let (Function { vis, sig, .. }, block) = (item, item.block());
    Some(quote!(#(#before)* #[#krate::#name(#(#written),*)] #(#after)* #(#late)* #vis #sig #block))
}

/// An argument of a handler, under a name of its own.
pub(crate) struct Renamed {
    pub(crate) name: Ident,
    pub(crate) argument: syn::PatType,
}

impl Renamed {
    pub(crate) fn all(item: &Function) -> Vec<Self> {
        let rename = |(at, argument): (usize, &syn::PatType)| {
            // Its own name, where it has one, reads better in docs and hints.
            let name = match &*crate::syntax::bindings(&argument.pat) {
                [name] if !name.to_string().starts_with('_') => format!("{}_{at}", name.unraw()),
                _ => format!("argument_{at}"),
            };
            Self { name: local(&name), argument: argument.clone() }
        };
        item.typed_arguments().enumerate().map(rename).collect()
    }

    /// Moves the whole argument into the work and then matches it, so `_` lives until the body ends.
    pub(crate) fn bind(&self) -> TokenStream {
        let Self { name, argument: syn::PatType { attrs, pat, .. } } = self;
        quote! {
            #[allow(unused_mut)]
            let mut #name = #name;
            #(#attrs)*
            #[allow(clippy::no_effect_underscore_binding)]
            let #pat = #name;
        }
    }
}
