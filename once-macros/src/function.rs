//! Expands `#[idempotent(key = ...)]`. The signature stays as it is.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::visit::{self, Visit};
use syn::{Block, Expr, ExprCall, FnArg, Result, Stmt, Type};

use crate::attrs::is_named;
use crate::item::Function;
use crate::options::Options;
use crate::recover::{Recover, work_name};
use crate::syntax::{bindings, mentions, nameable};
use crate::tokens::{self, generated_at, local, optional, private_at};
use crate::valid;

pub(crate) fn expand(options: &Options, mut item: Box<Function>) -> Result<TokenStream> {
    let boxed = BoxedMethod::recognise(&item);
    if boxed.is_none() {
        valid::is_async(&item)?;
    }
    let transaction = valid::take_transaction(options, &mut item)?;
    valid::function(options, &item, boxed.is_some())?;
    let recover = Recover::of(options, &item)?;

    let krate = options.krate();
    let (output, body) = match &boxed {
        Some(method) => (method.output.clone(), method.body.to_token_stream()),
        None => (item.output(), item.block()),
    };
    let [call, recovered, connection, codec, errors] =
        ["call", "recovered", "connection", "codec", "errors"].map(local);
    let (ticket, lend_connection) = tokens::ticket(options, transaction.as_ref(), &connection);
    let work = tokens::work(&output, &lend_connection, &body);
    let work = recover.as_ref().map_or(work.clone(), |recover| recover.observe(&output, &work));
    let (prepare, marker) = prepare(options, &item);
    let output = nameable(&output);
    let codec_value =
        options.codec.as_ref().map_or_else(|| quote!(#krate::codec::MessagePack), ToTokens::to_token_stream);
    let errors_value = match &options.store_err {
        Some(is_final) => quote!(#krate::__private::error_filter::<#output, _>(#is_final)),
        None => quote!(#krate::codec::ReleaseErrors),
    };

    // Unmet bounds are all about the return type, so that is where they are reported.
    let span = item.output_span();
    let private = private_at(options, span);
    let [codec_here, errors_here] =
        [&codec, &errors].map(|name| syn::Ident::new(&name.to_string(), name.span().located_at(span)));
    let run = quote_spanned! {generated_at(span)=>
        #private::call::<#ticket, _, _, _, _, _>(#call, #recovered, #codec_here, #errors_here, move |#connection| #work)
    };
    let run = match options.span_of("detach").filter(|_| options.detach) {
        Some(span) => {
            let private = private_at(options, span);
            quote_spanned!(generated_at(span)=> #private::Detach::new(&#call, &#recovered).run(#run).await)
        }
        None => quote_spanned!(generated_at(span)=> #run.await),
    };
    let (open, registration) = match &recover {
        Some(recover) if options.background => {
            let caller = job_caller(options, recover, &item, &output, [&codec_value, &errors_value]);
            hide_work(&mut item);
            let (inside, beside) = recover.register(|values| values);
            let open = recover.open_job();
            // An argument that is there only for one of these is not unused.
            let Options { key, scope, fingerprint, once, .. } = options;
            let read = valid::argument_names(&item)
                .into_iter()
                .filter(|name| mentions(&quote!(#key #scope #fingerprint #once), name));
            (quote!(#inside #(let _ = &#read;)* #open), quote!(#caller #beside))
        }
        Some(recover) => {
            let ((inside, beside), open) =
                (recover.register(|values| values), recover.open_function(&mut item, &prepare));
            (quote!(#inside #open), beside)
        }
        None => (quote!(let (#call, #recovered) = (#prepare, ::core::option::Option::None);), TokenStream::new()),
    };
    item.set_body(quote! {
        #open
        let (#codec, #errors) = (#codec_value, #errors_value);
        #run
    });
    if let Some(BoxedMethod { mut wrapper, .. }) = boxed {
        let body = item.block();
        wrapper.args[0] = Expr::Verbatim(quote!(async move #body));
        item.set_body(wrapper.into_token_stream());
    }
    Ok(tokens::needing_features(options, quote!(#item #marker #registration)))
}

/// What callers of a function with `background` call. It has the function's name and docs, and its saved arguments.
fn job_caller(
    options: &Options,
    recover: &Recover,
    work: &Function,
    output: &Type,
    [codec, errors]: [&TokenStream; 2],
) -> Function {
    let mut caller = work.clone();
    caller.attrs.retain(|attr| is_for_callers(attr) || is_named(attr, "allow") || is_named(attr, "cfg"));
    caller.sig.asyncness = None;
    let is_passed = |input: &FnArg| match input {
        FnArg::Receiver(receiver) => !options.is_provided_to_job(&receiver.self_token.into()),
        FnArg::Typed(input) => !bindings(&input.pat).iter().any(|name| options.is_provided_to_job(name)),
    };
    caller.sig.inputs = work.sig.inputs.iter().filter(|input| is_passed(input)).cloned().collect();
    let (krate, span) = (options.krate(), generated_at(work.output_span()));
    let result = quote_spanned!(span=> <#output as #krate::__private::Fallible>);
    let error = options.store_err.as_ref().map(|_| quote_spanned!(span=> #result::Failure));
    caller.sig.output = syn::parse_quote_spanned!(span=> -> #krate::NewJob<#result::Value, #error>);
    let (prepare, _) = prepare(options, &caller);
    let body = recover.save_job(&mut caller, work.sig.inputs.iter().map(is_passed), &prepare, codec, errors);
    caller.attrs.push(syn::parse_quote!(#[allow(clippy::needless_pass_by_value)]));
    caller.set_body(body);
    caller
}

/// Makes a function with `background` the private one that only recovery calls.
fn hide_work(item: &mut Function) {
    item.attrs.retain(|attr| !is_for_callers(attr));
    item.vis = syn::Visibility::Inherited;
    item.sig.ident = work_name(&item.sig.ident);
}

fn is_for_callers(attr: &syn::Attribute) -> bool {
    ["doc", "deprecated", "must_use"].iter().any(|name| is_named(attr, name))
}

/// The expression that makes the call's id and fingerprint, and an item that it needs beside the function.
fn prepare(options: &Options, item: &Function) -> (TokenStream, TokenStream) {
    let krate = options.krate();
    let (function, marker) = tokens::named_function(options, item);
    let fingerprint = match &options.fingerprint {
        Some(value) => tokens::fingerprint(options, [value]),
        None => {
            tokens::fingerprint(options, valid::argument_names(item).iter().filter(|name| !options.skip.contains(name)))
        }
    };
    let (common, once) = (tokens::common_options(options), tokens::instance(options));
    let generics = &item.sig.generics;
    // A `const` item is checked even by `cargo check`, but it cannot name `Self` or a generic parameter.
    let is_generic = (generics
        .type_params()
        .map(|parameter| &parameter.ident)
        .chain(generics.const_params().map(|parameter| &parameter.ident)))
    .any(|name| mentions(&common, name))
        || mentions(&common, &format_ident!("Self"));
    let common = match is_generic {
        true => quote!(&const { #common }),
        false => quote!({ const __ONCE_OPTIONS: #krate::__private::Options = #common; &__ONCE_OPTIONS }),
    };
    let key = options.key.as_ref().map(|key| tokens::text(options, key));
    let scope = optional(options.scope.as_ref().map(|scope| tokens::text(options, scope)));
    let [settings, instance, compare, input] = ["settings", "instance", "compare", "input"].map(local);
    let (arguments, has_scope) = (item.typed_arguments().flat_map(|it| bindings(&it.pat)), options.scope.is_some());
    let prepare = quote! {{
        let #settings = #common;
        let (#instance, #compare) = #krate::__private::AnnotatedFunction::instance(#settings, #once);
        #[allow(unused_mut)]
        let mut #input = #krate::__private::CallInput { once: &#instance, has_scope: #has_scope, fingerprints: #fingerprint };
        {
            #[allow(unused_imports)]
            use #krate::__private::{HasCaller as _, NoCaller as _};
            #((&#krate::__private::MaybeRequest(&#arguments)).add_caller(&mut #input);)*
        }
        let #input = #input.fingerprints;
        #function.prepare(#settings, #instance, #key, #scope, #input)
    }};
    (prepare, marker)
}

/// A method that `#[async_trait]` has already turned into `Box::pin(async move { .. })`.
struct BoxedMethod {
    output: Type,
    body: Block,
    /// The call around the async block. It may be the user's own, so it is kept.
    wrapper: ExprCall,
}

impl BoxedMethod {
    fn recognise(item: &Function) -> Option<Self> {
        struct Output(Option<Type>);
        impl Visit<'_> for Output {
            fn visit_assoc_type(&mut self, binding: &syn::AssocType) {
                if binding.ident == "Output" {
                    self.0.get_or_insert_with(|| binding.ty.clone());
                }
                visit::visit_assoc_type(self, binding);
            }
        }
        if item.sig.asyncness.is_some() {
            return None;
        }
        let block = syn::parse2::<Block>(item.block()).ok()?;
        let [Stmt::Expr(Expr::Call(call), None)] = &*block.stmts else { return None };
        let Expr::Async(future) = call.args.first()? else { return None };
        let mut output = Output(None);
        output.visit_type(&item.output());
        let mut body = future.block.clone();
        // `async_trait` rebinds each argument. Do not warn of one that only an option reads.
        for statement in &mut body.stmts {
            if let Stmt::Local(local) = statement
                && local.init.as_ref().is_some_and(|init| matches!(*init.expr, Expr::Path(_)))
            {
                local.attrs.push(syn::parse_quote!(#[allow(unused_variables)]));
            }
        }
        Some(Self { output: output.0?, body, wrapper: call.clone() })
    }
}
