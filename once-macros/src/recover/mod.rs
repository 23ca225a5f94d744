//! Expands `recover`: what saves a call's arguments, and what registers the item so that recovery can call it.

mod arguments;

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Error, Ident, LitStr, Result, Type};

use self::arguments::{Argument, Passing, Source};
use crate::item::Function;
use crate::options::Options;
use crate::syntax::{bindings, borrowing, mentions, nameable};
use crate::tokens::{self, generated_at, local, private_at};
use crate::valid::{self, fail};

/// The name of the function that holds a job's body.
pub(crate) fn work_name(function: &Ident) -> Ident {
    format_ident!("__work_of_{}", function.unraw(), span = function.span())
}

/// An item with `recover`.
pub(crate) struct Recover<'a> {
    options: &'a Options,
    pub(crate) name: &'a LitStr,
    function: Ident,
    /// The type of its `impl` block.
    owner: Option<Type>,
    /// With `self` first, if there is one.
    arguments: Vec<Argument>,
}

impl<'a> Recover<'a> {
    pub(crate) fn of(options: &'a Options, item: &Function) -> Result<Option<Self>> {
        let Some(span) = options.recovery() else {
            let problem =
                "`concurrency` limits attempts that have no caller; add `background` or `recover`, or remove it";
            return options.span_of("concurrency").map_or(Ok(None), |span| Err(Error::new(span, problem)));
        };
        let function = item.sig.ident.clone();
        let refuse = |problem: &str| Err(Error::new(span, problem));
        if options.transaction.is_some() {
            return refuse(
                "an interrupted transaction leaves nothing to recover; remove `transaction`, and make its writes in \
                 `step_in_transaction`",
            );
        }
        if options.holds() {
            return refuse(
                r#"recovery runs interrupted work again; remove `on_interrupt = "hold"`, and use `step_at_most_once`"#,
            );
        }
        let Some(name) = &options.name else {
            let function = function.unraw();
            return refuse(&format!(
                r#"saved work is found by a name that survives a rename; add `name = "{function}"`"#
            ));
        };
        let generics = &item.sig.generics;
        if let Some(parameter) = generics.params.iter().find(|it| !matches!(it, syn::GenericParam::Lifetime(_))) {
            return fail(parameter, "recovery cannot choose this parameter; put `recover` on a function that fixes it");
        }
        let owner = match &options.recover.owner {
            // An attribute cannot see the `impl` around it, but a method's name usually says.
            None if valid::is_method(item) => {
                let prefix = name.value().rsplit_once("::").map(|(ty, _)| LitStr::new(ty, name.span()));
                let Some(owner) = prefix.and_then(|prefix| prefix.parse().ok()) else {
                    return refuse("recovery must know this method's type; write `recover = Type`");
                };
                Some(owner)
            }
            owner => owner.clone(),
        };
        let recover = Self { options, name, function, owner, arguments: Argument::all(options, item)? };
        recover.has_scope_of_its_own()?;
        Ok(Some(recover))
    }

    /// With `scope = self.tenant`, one tenant's work would be finished on another's `self`.
    fn has_scope_of_its_own(&self) -> Result<()> {
        let is_read = |it: &&Argument| it.bindings.iter().any(|name| mentions(&self.options.scope, name));
        let (saved, provided): (Vec<_>, Vec<_>) = self.arguments.iter().filter(is_read).partition(|it| it.is_saved());
        if saved.is_empty() && !provided.is_empty() {
            let problem =
                "recovery provides one such value for every caller; take the scope from an argument that is saved";
            return fail(&self.options.scope, problem);
        }
        Ok(())
    }

    fn compares_receiver(&self, argument: &Argument) -> bool {
        argument.is_receiver && self.options.fingerprint.is_none() && !self.options.skip.contains(&argument.bindings[0])
    }

    /// Replaces the variables of a handler's saved arguments with what recovery would load.
    pub(crate) fn save_variables<'v>(&self, variables: impl Iterator<Item = &'v Ident>) -> TokenStream {
        let saves = self.arguments.iter().zip(variables).map(|(argument, variable)| self.save(argument, variable));
        quote!(#(#saves)*)
    }

    fn save(&self, argument: &Argument, variable: &Ident) -> TokenStream {
        let (Source::Saved(name), ty) = (&argument.source, &argument.ty) else { return TokenStream::new() };
        let (span, copy) = (generated_at(argument.span), local("copy"));
        let saving = local("saving");
        let krate = self.options.krate();
        let differs = quote! {
            |pair| {
                use #krate::__private::difference::{ByDebug as _, ByEquality as _, CannotTell as _};
                (&&&pair).differs()
            }
        };
        let save = |value| quote_spanned!(span=> #saving.save::<#ty, _>(#name, #value, #differs));
        let (value, otherwise) = match argument.passing {
            Passing::Value | Passing::Wrapped(_) => {
                let save = save(quote!(&#variable));
                return quote!(let #variable = #save.unwrap_or(#variable););
            }
            Passing::Reference => (quote!(#variable), quote!(as_ref)),
            Passing::Slice => (quote!(&<#ty as ::core::convert::From<_>>::from(#variable)), quote!(as_deref)),
        };
        let save = save(value);
        quote!(let #copy = #save; let #variable = #copy.#otherwise().unwrap_or(#variable);)
    }

    /// The statements that open a function: they leave its call in `call`, and any lease of recovery's in `recovered`.
    pub(crate) fn open_function(&self, item: &mut Function, prepare: &TokenStream) -> TokenStream {
        let (krate, name) = (self.options.krate(), self.name);
        let [saving, call] = ["saving", "call"].map(local);
        let (borrow, save) = self.save_arguments(item, self.arguments.iter());
        let finish = self.finish(&quote!(#saving.finish(#call)));
        quote! {
            #[allow(unused_mut)]
            let mut #saving = #krate::__private::Saving::new(#name);
            let #call = (!#saving.is_recovered()).then(|| { #borrow #prepare });
            #save
            #finish
        }
    }

    /// The same for a job's work, which only recovery calls.
    pub(crate) fn open_job(&self) -> TokenStream {
        let (krate, name) = (self.options.krate(), self.name);
        self.finish(&quote!(#krate::__private::Saving::new(#name).finish(::core::option::Option::None)))
    }

    fn finish(&self, call_and_lease: &TokenStream) -> TokenStream {
        let (krate, name) = (self.options.krate(), self.name);
        let [call, recovered, observed] = ["call", "recovered", "observed"].map(local);
        quote! {
            let (#call, #recovered) = #call_and_lease;
            let #observed = #krate::__private::Observed { name: #name, has_span: #recovered.is_some() };
        }
    }

    /// The body of the function that a job's callers call. `is_passed` says which of the work's arguments it has.
    pub(crate) fn save_job(
        &self,
        caller: &mut Function,
        is_passed: impl Iterator<Item = bool>,
        prepare: &TokenStream,
        codec: &TokenStream,
        errors: &TokenStream,
    ) -> TokenStream {
        let (krate, name) = (self.options.krate(), self.name);
        let [saving, call] = ["saving", "call"].map(local);
        let passed =
            self.arguments.iter().zip(is_passed).filter_map(|(argument, is_passed)| is_passed.then_some(argument));
        let (borrow, save) = self.save_arguments(caller, passed);
        quote! {
            #[allow(unused_mut)]
            let mut #saving = #krate::__private::Saving::for_job(#name);
            let #call = { #borrow #prepare };
            #[allow(unused_mut)]
            { #save }
            #saving.into_job(#call, #codec, #errors)
        }
    }

    /// Statements that bind the parts of the item's arguments by reference, and statements that save the arguments.
    ///
    /// A saved argument is needed whole, so its pattern moves from the signature to these.
    fn save_arguments<'s>(
        &self,
        item: &mut Function,
        arguments: impl Iterator<Item = &'s Argument>,
    ) -> (TokenStream, TokenStream) {
        let saving = local("saving");
        let (mut borrow, mut save) = (TokenStream::new(), TokenStream::new());
        for (at, (argument, input)) in arguments.zip(&mut item.sig.inputs).enumerate() {
            match input {
                syn::FnArg::Typed(input) if argument.is_saved() => {
                    let (pattern, attrs) = ((*input.pat).clone(), &input.attrs);
                    let variable = match &pattern {
                        syn::Pat::Ident(plain) if plain.subpat.is_none() && !bindings(&pattern).is_empty() => {
                            plain.ident.clone()
                        }
                        _ => {
                            let (whole, parts) = (local(&format!("argument_{at}")), borrowing(&pattern));
                            borrow.extend(quote!(#[allow(unused_variables)] let #parts = &#whole;));
                            whole
                        }
                    };
                    *input.pat = syn::parse_quote!(#variable);
                    save.extend(self.save(argument, &variable));
                    save.extend(quote!(#(#attrs)* #[allow(unused_variables, clippy::redundant_locals)] let #pattern = #variable;));
                }
                _ if self.compares_receiver(argument) => {
                    let receiver = &argument.bindings[0];
                    save.extend(quote!(#saving.note_receiver(&#receiver);));
                }
                _ => {}
            }
        }
        (borrow, save)
    }

    /// A function's work, with what notes how it fails.
    pub(crate) fn observe(&self, output: &Type, work: &TokenStream) -> TokenStream {
        let private = private_at(self.options, output.span());
        let [observed, error] = ["observed", "error"].map(local);
        let output = nameable(output);
        quote_spanned! {generated_at(output.span())=>
            #observed.function::<#output>(#work, |#error| {
                #[allow(unused_imports)]
                use #private::{TextByDebug as _, TextByDisplay as _, TextOfBoxedError as _, TextOfError as _, TextOfType as _};
                (&&&&&#private::ErrorOf(#error)).text()
            })
        }
    }

    /// What registers the item: statements for its body, and an item to go beside it.
    /// `pass` turns the values of its arguments into those of its expanded signature.
    pub(crate) fn register(
        &self,
        pass: impl FnOnce(Vec<TokenStream>) -> Vec<TokenStream>,
    ) -> (TokenStream, TokenStream) {
        let Self { options, name, function, owner, .. } = self;
        let krate = options.krate();
        let private = quote!(#krate::__private);
        let work = if options.background && options.key.is_some() { work_name(function) } else { function.clone() };
        let signature = quote! {
            fn bind(needs: &mut #private::Needs<'_>) -> ::core::result::Result<#private::Loader, #private::ConfigError>
        };
        let submit = |bind: TokenStream| {
            let location = quote!(::core::concat!(::core::file!(), ":", ::core::line!()));
            let is_background = options.background;
            quote! {
                #private::inventory::submit! {
                    #private::Item { name: #name, location: #location, is_background: #is_background, bind: #bind }
                }
            }
        };
        let Some(owner) = owner else {
            // Inside an `impl` this constant is associated, its bare name does not resolve, and the error spells out the fix.
            let marker = format_ident!(
                "__{}_is_in_an_impl_block_so_write_recover_equals_its_type",
                function.unraw(),
                span = generated_at(function.span())
            );
            let (bind, submit) = (self.bind(&quote!(#work), pass), submit(quote!(__OnceItem::bind)));
            let beside = quote! {
                #[doc(hidden)]
                #[allow(non_upper_case_globals, dead_code)]
                const #marker: () = {
                    struct __OnceItem;
                    impl __OnceItem { #signature { let () = #marker; #bind } }
                    #submit
                };
            };
            return (TokenStream::new(), beside);
        };
        let (bind, submit) = (self.bind(&quote!(Self::#work), pass), submit(quote!(<#owner as __OnceItem>::bind)));
        let is_self = quote_spanned! {generated_at(owner.span())=>
            let _: ::core::marker::PhantomData<Self> = ::core::marker::PhantomData::<#owner>;
        };
        let inside = quote! {
            #is_self
            const _: () = {
                trait __OnceItem { #signature; }
                impl __OnceItem for #owner { #signature { #bind } }
                #submit
            };
        };
        (inside, TokenStream::new())
    }

    /// The body that finds the provided values, and returns what loads the others and calls `function`.
    fn bind(&self, function: &TokenStream, pass: impl FnOnce(Vec<TokenStream>) -> Vec<TokenStream>) -> TokenStream {
        let (mut find, mut load, mut values) = (TokenStream::new(), TokenStream::new(), Vec::new());
        let saved = local("saved");
        let mut parameters = Vec::new();
        for (at, argument @ Argument { ty, .. }) in self.arguments.iter().enumerate() {
            let (value, span) = (local(&format!("argument_{at}")), generated_at(argument.span));
            let private = private_at(self.options, argument.span);
            if let Source::Saved(name) = &argument.source {
                parameters.push(quote_spanned!(span=> #private::Parameter::of::<#ty, _>(#name)));
                load.extend(quote_spanned!(span=> let #value = #saved.load::<#ty, _>()?;));
            } else {
                find.extend(quote_spanned!(span=> let #value = needs.get::<#ty>()?;));
                load.extend(quote!(let #value = ::std::sync::Arc::clone(&#value);));
            }
            if self.compares_receiver(argument) {
                load.extend(quote!(#saved.check_receiver(&*#value)?;));
            }
            let clone = quote_spanned!(span=> <#ty as ::core::clone::Clone>::clone(&#value));
            values.push(match (&argument.passing, argument.is_saved()) {
                (Passing::Value, true) => quote!(#value),
                (Passing::Value, false) => clone,
                (Passing::Wrapped(wrapper), _) => quote_spanned!(span=> <#wrapper as #private::Wrapper>::wrap(#clone)),
                (_, true) => quote!(&#value),
                (_, false) => quote!(&*#value),
            });
        }
        let (values, common) = (pass(values), tokens::common_options(self.options));
        let private = private_at(self.options, self.function.span());
        let loader = quote_spanned! {generated_at(self.function.span())=>
            #private::loader(#common, &[#(#parameters),*], move |#saved| {
                let _ = &#saved;
                #load
                ::core::result::Result::Ok(async move { let _ = #function(#(#values),*).await; })
            })
        };
        quote!(let _ = &needs; #find ::core::result::Result::Ok(#loader))
    }
}
