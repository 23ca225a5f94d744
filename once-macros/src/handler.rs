//! Expands `#[idempotent]` on an axum handler.
//!
//! The head arguments stay extractors, so authentication runs before every replay. The last is
//! wrapped, to keep the request. The number of arguments changes only with `transaction` or with none.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::{Expr, Ident, Result, Type, parse_quote, parse_quote_spanned};

use crate::attrs::Kind;
use crate::item::Function;
use crate::options::Options;
use crate::recover::Recover;
use crate::syntax::{bindings, borrowing, mentions};
use crate::tokens::{self, Renamed, generated_at, local, optional, private_at};
use crate::valid;

pub(crate) fn expand(options: &Options, mut item: Box<Function>) -> Result<TokenStream> {
    let deferred = tokens::deferred(Kind::Idempotent, options, &item);
    let transaction = valid::take_transaction(options, &mut item)?;
    valid::handler(options, &item)?;
    let recover = Recover::of(options, &item)?;
    if let Some(deferred) = deferred {
        return Ok(deferred);
    }

    let krate = options.krate();
    let private = quote!(#krate::__private);
    let output = item.output();
    let arguments = Arguments::new(options, &item);
    let [guarded, connection, handler] = ["request", "connection", "handler"].map(local);
    let (ticket, lend_connection) = tokens::ticket(options, transaction.as_ref(), &connection);

    let bind = arguments.all().map(Renamed::bind);
    // An argument that only an option reads is not unused.
    let read = arguments.read_by([&options.scope, &options.fingerprint, &options.key_from, &options.once]);
    let work = tokens::work(&output, &quote!(#(#bind)* #(let _ = &#read;)* #lend_connection), &item.block());

    let (head_names, head_types): (Vec<_>, Vec<_>) =
        arguments.heads.iter().map(|head| (&head.name, &head.argument.ty)).unzip();
    let (last_name, last_type) = match &arguments.last {
        Some(last) => (last.name.to_token_stream(), last.argument.ty.to_token_stream()),
        None => (quote!(()), quote!(())),
    };
    let (own_scope, own_fingerprint) = (options.scope.is_some(), options.fingerprint.is_some());
    let (settings, once, evaluate) = (settings(options), arguments.instance(options), arguments.evaluate(options));
    let (key_from, marker) = arguments.key_from(options, &item).unzip();
    let key_from = optional(key_from);
    let store_if = optional(options.store_if.as_ref());
    let span = item.output_span();
    let private_here = private_at(options, span);
    let (handle, recovery) = match &recover {
        Some(recover) => {
            let (name, saving) = (recover.name, local("saving"));
            let (all, save) =
                (quote!((#(#head_names,)*), #last_name), recover.save_variables(arguments.all().map(|it| &it.name)));
            let save = quote!(|#all, #[allow(unused_variables)] #saving| { #save (#all) });
            let recovery = quote!(#private::RecoverableHandler { name: #name, save: #save },);
            (quote_spanned!(generated_at(span)=> handle_recoverable), recovery)
        }
        None => (quote_spanned!(generated_at(span)=> handle::<#ticket, _, _, _, _, _>), TokenStream::new()),
    };
    let (inside, beside) =
        recover.map(|recover| recover.register(|values| arguments.passing(&private, values))).unzip();
    let run = quote_spanned! {generated_at(span)=>
        #private_here::#handle(#handler, #recovery |(#(#head_names,)*), #last_name, #connection| #work)
            .await
            .unwrap_or_else(::core::convert::From::from)
    };
    item.set_body(quote! {
        #inside
        let #handler = #private::Handler::<(#(#head_types,)*), #last_type> {
            options: #settings,
            once: #once,
            store_if: #store_if,
            overridden: #private::OverriddenParts { scope: #own_scope, fingerprint: #own_fingerprint },
            evaluate: #evaluate,
            key_from: #key_from,
            last_only_parses: {
                #[allow(unused_imports)]
                use #private::{MayCheck as _, OnlyParses as _};
                (&#private::Probe::<#last_type>::NEW).only_parses()
            },
            heads: (#(#head_names,)*),
            last: #guarded,
        };
        #run
    });
    bound_generics(&mut item, &private);
    item.sig.inputs = arguments.signature(&private, &guarded);
    item.sig.output = parse_quote_spanned!(generated_at(span)=> -> #private_here::Reply<#output>);
    let items = quote!(#private::handler! { #[allow(clippy::type_complexity)] #item #marker #beside });
    Ok(tokens::needing_features(options, items))
}

fn settings(options: &Options) -> TokenStream {
    let krate = options.krate();
    let (common, require_key) = (tokens::common_options(options), optional(options.require_key));
    let header =
        optional(options.header.as_ref().map(|name| quote!(#krate::__private::HeaderName::from_static(#name))));
    let [max_body, max_response] = [&options.max_body, &options.max_response]
        .map(|size| optional(size.as_ref().map(|size| tokens::setting(options, size))));
    let recover = options.recovery().is_some();
    let background = options.background;
    quote! {{
        static __ONCE_OPTIONS: #krate::__private::HandlerOptions = #krate::__private::HandlerOptions {
            common: #common,
            recover: #recover,
            background: #background,
            require_key: #require_key,
            header: #header,
            max_body: #max_body,
            max_response: #max_response,
        };
        &__ONCE_OPTIONS
    }}
}

/// Adds `Send` and lifetime bounds to a generic handler, since its work may be spawned.
fn bound_generics(item: &mut Function, private: &TokenStream) {
    let parameters: Vec<Ident> = item.sig.generics.type_params().map(|parameter| parameter.ident.clone()).collect();
    let is_generic = |ty: &Type| parameters.iter().any(|parameter| mentions(ty, parameter));
    let mut bounds: Vec<syn::WherePredicate> = Vec::new();
    for parameter in &parameters {
        let parameter = Ident::new(&parameter.to_string(), generated_at(parameter.span()));
        bounds.push(parse_quote!(#parameter: ::core::marker::Send + ::core::marker::Sync + 'static));
    }
    for ty in item.typed_arguments().map(|argument| &argument.ty).filter(|ty| is_generic(ty)) {
        bounds.push(parse_quote!(#ty: ::core::marker::Send + 'static));
    }
    let output = item.output();
    if is_generic(&output) && !mentions(&output, &Ident::new("impl", item.sig.ident.span())) {
        bounds.push(parse_quote!(#output: #private::HandlerOutput));
    }
    if !bounds.is_empty() {
        item.attrs.push(parse_quote! {
            #[allow(clippy::multiple_bound_locations, clippy::trait_duplication_in_bounds, clippy::type_repetition_in_bounds)]
        });
        item.sig.generics.make_where_clause().predicates.extend(bounds);
    }
}

struct Arguments {
    heads: Vec<Renamed>,
    last: Option<Renamed>,
    /// `once = ..` reads the last argument, so it is extracted early, as a head.
    extracts_first: bool,
}

impl Arguments {
    fn new(options: &Options, item: &Function) -> Self {
        let mut heads = Renamed::all(item);
        let extracts_first = heads.last().is_some_and(|last| is_read(last, [&options.once]));
        let last = if extracts_first { None } else { heads.pop() };
        Self { heads, last, extracts_first }
    }

    fn all(&self) -> impl Iterator<Item = &Renamed> {
        self.heads.iter().chain(&self.last)
    }

    fn read_by<const N: usize>(&self, options: [&Option<Expr>; N]) -> Vec<Ident> {
        let names = self.all().flat_map(|argument| bindings(&argument.argument.pat));
        names.filter(|name| options.iter().any(|option| mentions(option, name))).collect()
    }

    fn head_patterns(&self) -> impl Iterator<Item = syn::Pat> {
        self.heads.iter().map(|head| borrowing(&head.argument.pat))
    }

    fn instance(&self, options: &Options) -> TokenStream {
        let once = tokens::instance(options);
        let read = self.heads.iter().filter(|head| is_read(head, [&options.once]));
        let (patterns, names): (Vec<_>, Vec<_>) = read.map(|head| (borrowing(&head.argument.pat), &head.name)).unzip();
        quote!({ #(#[allow(unused_variables)] let #patterns = &#names;)* #once })
    }

    fn evaluate(&self, options: &Options) -> TokenStream {
        let krate = options.krate();
        let scope = optional(options.scope.as_ref().map(|scope| tokens::text(options, scope)));
        let fingerprint = optional(options.fingerprint.as_ref().map(|value| tokens::fingerprint(options, [value])));
        let supplied = quote!(#krate::__private::ScopeAndFingerprint { scope: #scope, fingerprint: #fingerprint });
        let (heads, compare) = (self.head_patterns(), local("compare"));
        let allow = quote!(#[allow(unused_variables, clippy::ignored_unit_patterns)]);
        match self.last.as_ref().filter(|last| is_read(last, [&options.scope, &options.fingerprint])) {
            Some(last) => {
                let last = borrowing(&last.argument.pat);
                quote!(#krate::__private::Evaluate::FromAll(|#allow (#(#heads,)*), #allow #last, #allow #compare| #supplied))
            }
            None => quote!(#krate::__private::Evaluate::FromHeads(|#allow (#(#heads,)*), #allow #compare| #supplied)),
        }
    }

    /// The closure that evaluates `key_from`, and an item that it needs beside the handler.
    fn key_from(&self, options: &Options, item: &Function) -> Option<(TokenStream, TokenStream)> {
        let key = tokens::text(options, options.key_from.as_ref()?);
        let (heads, (function, marker)) = (self.head_patterns(), tokens::named_function(options, item));
        let last = self.last.as_ref().map_or_else(|| parse_quote!(_), |last| borrowing(&last.argument.pat));
        let allow = quote!(#[allow(unused_variables, clippy::ignored_unit_patterns)]);
        Some((quote!(|#allow (#(#heads,)*), #allow #last| (#function.name(), #key)), marker))
    }

    /// The values of the user's arguments, as [`signature`](Self::signature) takes them.
    fn passing(&self, private: &TokenStream, mut values: Vec<TokenStream>) -> Vec<TokenStream> {
        let last = values.pop().unwrap_or_else(|| quote!(()));
        if let Some(first) = values.first_mut() {
            *first = quote!((#private::Annotated, #first));
        }
        values.push(match self.extracts_first {
            true => quote!(#private::ExtractedFirst(#last, #private::Guarded::loaded(()))),
            false => quote!(#private::Guarded::loaded(#last)),
        });
        values
    }

    fn signature(
        &self,
        private: &TokenStream,
        guarded: &Ident,
    ) -> syn::punctuated::Punctuated<syn::FnArg, syn::Token![,]> {
        let mut heads: Vec<_> =
            self.heads.iter().map(|head| (head.name.to_token_stream(), head.argument.ty.to_token_stream())).collect();
        let last = match (&self.last, heads.pop_if(|_| self.extracts_first)) {
            (_, Some((name, ty))) => quote!(#private::ExtractedFirst(#name, #guarded): #private::ExtractedFirst<#ty>),
            (Some(Renamed { argument: syn::PatType { ty, .. }, .. }), None) => quote!(#guarded: #private::Guarded<#ty>),
            (None, None) => quote!(#guarded: #private::Guarded<()>),
        };
        if let Some((name, ty)) = heads.first_mut() {
            (*name, *ty) = (quote!((_, #name)), quote!((#private::Annotated, #ty)));
        }
        let heads = heads.iter().map(|(name, ty)| quote!(#name: #ty));
        parse_quote!(#(#heads,)* #last)
    }
}

fn is_read<const N: usize>(argument: &Renamed, options: [&Option<Expr>; N]) -> bool {
    bindings(&argument.argument.pat).iter().any(|name| options.iter().any(|option| mentions(option, name)))
}
