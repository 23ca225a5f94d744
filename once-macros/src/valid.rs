//! The mistakes that can be seen without types. Each error points at its cause and names the fix.

use quote::{ToTokens, quote};
use syn::{Attribute, Error, FnArg, Ident, Pat, Result, Type, WherePredicate};

use crate::attrs::Kind;
use crate::item::Function;
use crate::options::{Mode, Options};
use crate::syntax::{bindings, cannot_be_extractor, mentions, segment_named, ungrouped};

pub(crate) fn fail<T>(at: impl ToTokens, problem: impl std::fmt::Display) -> Result<T> {
    Err(Error::new_spanned(at, problem))
}

/// The attributes that remain beside the one being expanded.
pub(crate) fn attributes(kind: Kind, others: &[Attribute]) -> Result<()> {
    match others.iter().find_map(|attr| Some((attr, Kind::of(attr)?))) {
        None => Ok(()),
        Some((attr, other)) if other == kind => fail(attr, format!("`#[{}]` is given twice; keep one", kind.name())),
        Some((attr, _)) => fail(attr, "an item cannot be both `#[idempotent]` and `#[no_idempotency]`; remove one"),
    }
}

pub(crate) fn block(options: &Options) -> Result<()> {
    match options.written.iter().find(|option| option.mode == Mode::Functions || option.name == "key_from") {
        Some(option) => fail(
            &option.name,
            format!("`{}` belongs to one function; move it to an attribute on that function", option.name),
        ),
        None => Ok(()),
    }
}

pub(crate) fn is_async(item: &Function) -> Result<()> {
    match item.sig.asyncness {
        Some(_) => Ok(()),
        None => fail(item.sig.fn_token, "`#[idempotent]` needs an `async fn`; add `async`"),
    }
}

pub(crate) fn handler(options: &Options, item: &Function) -> Result<()> {
    const ADD_KEY: &str = "for a plain function, name its key: `#[idempotent(key = order.id)]`";
    if let Some(receiver) = item.sig.receiver() {
        return fail(
            receiver,
            r#"a method is no axum handler; name its key and itself: `#[idempotent(key = order.id, name = "ship")]`"#,
        );
    }
    is_async(item)?;
    for option in &options.written {
        let name = &option.name;
        if name == "detach" {
            return fail(name, "a handler always goes on when its client leaves; remove `detach`");
        } else if options.key_from.is_some() && option.is_about_the_header() {
            return fail(name, format!("with `key_from` the key is in no header; remove `{name}`"));
        } else if options.recovery().is_some() && (name == "name" || name == "skip") {
            skips_only_arguments(options, item)?;
        } else if option.mode == Mode::Functions && !(options.key_from.is_some() && name == "name") {
            return fail(name, format!("`{name}` is not an option of handlers; {ADD_KEY}"));
        }
    }
    for argument in item.typed_arguments() {
        if cannot_be_extractor(&argument.ty) {
            return fail(&argument.ty, format!("this is not an axum extractor; {ADD_KEY}"));
        }
        if let Some(upgrade) = segment_named(&argument.ty, "WebSocketUpgrade") {
            return fail(
                &upgrade.ident,
                "a WebSocket cannot be replayed; mark this handler `#[no_idempotency]` instead",
            );
        }
    }
    match segment_named(&item.output(), "Sse") {
        Some(sse) => {
            fail(&sse.ident, "an event stream cannot be replayed; mark this handler `#[no_idempotency]` instead")
        }
        None => Ok(()),
    }
}

pub(crate) fn function(options: &Options, item: &Function, is_boxed_method: bool) -> Result<()> {
    if options.background {
        job(options, item, is_boxed_method)?;
    }
    if let Some(option) = options.written.iter().find(|option| option.mode == Mode::Handlers) {
        return fail(
            &option.name,
            format!("`{}` is for handlers, and `key` makes this a plain function; remove one of them", option.name),
        );
    }
    if looks_like_a_handler(item) {
        return fail(
            &options.key,
            "`key` makes this a plain function, but it is written as an axum handler; for a key in its arguments, \
             write `key_from` in place of `key`",
        );
    }
    if let (Some(skipped), Some(_)) = (options.skip.first(), &options.fingerprint)
        && options.recovery().is_none()
    {
        return fail(skipped, "`fingerprint` replaces all arguments, so there is nothing to skip; remove `skip`");
    }
    skips_only_arguments(options, item)?;
    if options.name.is_none() && (is_method(item) || is_boxed_method) {
        let name = &item.sig.ident;
        return fail(
            name,
            format!(r#"a method needs a name to keep its keys apart from other types'; add `name = "Type::{name}"`"#),
        );
    }
    owns_its_arguments(options, item)?;
    tells_its_instances_apart(options, item)
}

/// A function with `background` has no caller while it runs.
fn job(options: &Options, item: &Function, is_boxed_method: bool) -> Result<()> {
    if is_boxed_method {
        return fail(
            &item.sig.ident,
            "`background` changes the signature, which a trait fixes; move the work to a function",
        );
    }
    for (option, problem) in [
        ("detach", "a job does not depend on its caller; remove `detach`"),
        ("wait", "saving a job does not wait for it; remove `wait`, and await `job.result()`"),
    ] {
        options.span_of(option).map_or(Ok(()), |span| Err(Error::new(span, problem)))?;
    }
    let Options { key, scope, fingerprint, once, codec, store_err, .. } = options;
    for name in argument_names(item).iter().filter(|name| options.is_provided_to_job(name)) {
        if let Some(expression) =
            [key, scope, fingerprint, once, codec, store_err].into_iter().find(|it| mentions(it, name))
        {
            let problem =
                format!("callers do not pass `{name}`, since recovery provides it; read an argument that is saved");
            return fail(expression, problem);
        }
    }
    Ok(())
}

/// Whether its signature shows that it is in an `impl` block.
pub(crate) fn is_method(item: &Function) -> bool {
    item.sig.receiver().is_some() || mentions(&item.sig, &Ident::new("Self", item.sig.ident.span()))
}

fn skips_only_arguments(options: &Options, item: &Function) -> Result<()> {
    let names = argument_names(item);
    let is_unknown = |name: &&Ident| !names.contains(name) && options.transaction.as_ref() != Some(name);
    let Some(unknown) = options.skip.iter().find(is_unknown) else { return Ok(()) };
    let names = names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ");
    fail(unknown, format!("there is no argument `{unknown}` to skip; the arguments are: {names}"))
}

/// Detached work outlives its caller.
fn owns_its_arguments(options: &Options, item: &Function) -> Result<()> {
    const PROBLEM: &str = "with `detach` the work can outlive its caller, so it must own its arguments";
    let is_borrowed = |ty: &&Type| matches!(ungrouped(ty), Type::Reference(ty) if ty.lifetime.as_ref().is_none_or(|lifetime| lifetime.ident != "static"));
    match (item.sig.receiver(), item.typed_arguments().map(|argument| &*argument.ty).find(is_borrowed)) {
        _ if !options.detach => Ok(()),
        (Some(receiver), _) if receiver.to_token_stream().to_string().contains('&') => {
            fail(receiver, format!("{PROBLEM}; take `self: Arc<Self>`, or move the work to a function"))
        }
        (_, Some(ty)) => fail(ty, format!("{PROBLEM}; take this by value, or in an `Arc`")),
        _ => Ok(()),
    }
}

/// Only values are compared, so `charge::<Card>(17)` and `charge::<Invoice>(17)` would share a result.
fn tells_its_instances_apart(options: &Options, item: &Function) -> Result<()> {
    let generics = &item.sig.generics;
    let (types, constants) = (generics.type_params().map(|it| &it.ident), generics.const_params().map(|it| &it.ident));
    let mut unknown: Vec<_> = types.chain(constants).collect();
    let (inputs, Options { key, scope, fingerprint, .. }) = (&item.sig.inputs, options);
    let mut known = quote!(#inputs #key #scope #fingerprint);
    // A parameter that is known fixes those in its bounds, as `F: Fn() -> R` fixes `R`.
    while let Some(at) = unknown.iter().position(|parameter| mentions(&known, parameter)) {
        let parameter = unknown.remove(at);
        known.extend(generics.type_params().filter(|it| it.ident == *parameter).map(|it| it.bounds.to_token_stream()));
        for predicate in generics.where_clause.iter().flat_map(|clause| &clause.predicates) {
            if let WherePredicate::Type(predicate) = predicate
                && mentions(&predicate.bounded_ty, parameter)
            {
                predicate.bounds.to_tokens(&mut known);
            }
        }
    }
    let Some(parameter) = unknown.first() else { return Ok(()) };
    let is_constant = generics.const_params().any(|constant| constant.ident == **parameter);
    let example = if is_constant { parameter.to_string() } else { format!("{parameter}::NAME") };
    fail(
        parameter,
        format!(
            "no argument mentions `{parameter}`, so calls that differ only in it would share a result; \
                 add a `scope` that names it, such as `scope = {example}`"
        ),
    )
}

/// Whether it takes one of axum's extractors, and returns one of axum's responses or nothing.
fn looks_like_a_handler(item: &Function) -> bool {
    const EXTRACTORS: &[&str] = &["Json", "Form", "Query", "Path", "State", "Extension", "HeaderMap"];
    let names = |ty: &Type, names: &[&str]| names.iter().any(|name| segment_named(ty, name).is_some());
    let output = item.output();
    // Any other name may be an alias of `Result`, which works. If it is not, the compiler's error has this advice.
    let is_response = match ungrouped(&output) {
        Type::Path(ty) => ty.path.is_ident("StatusCode"),
        Type::ImplTrait(_) => names(&output, &["IntoResponse"]),
        ty => matches!(ty, Type::Tuple(_)),
    };
    is_response && item.typed_arguments().any(|argument| names(&argument.ty, EXTRACTORS))
}

/// `self`, if there is one, and every variable that the arguments bind.
pub(crate) fn argument_names(item: &Function) -> Vec<Ident> {
    let receiver = item.sig.receiver().map(|receiver| Ident::from(receiver.self_token));
    receiver.into_iter().chain(item.typed_arguments().flat_map(|argument| bindings(&argument.pat))).collect()
}

/// The argument that `transaction` names.
pub(crate) struct Transaction {
    pub(crate) pattern: Pat,
    pub(crate) connection: Type,
    pub(crate) is_shared: bool,
}

/// Takes the transaction's argument out of the signature, since callers do not pass it.
pub(crate) fn take_transaction(options: &Options, item: &mut Function) -> Result<Option<Transaction>> {
    let Some(name) = &options.transaction else {
        return match options.span_of("isolation") {
            Some(span) => {
                Err(Error::new(span, "`isolation` is the level of a transaction; add `transaction = tx`, or remove it"))
            }
            None => Ok(None),
        };
    };
    if let Some(span) = options.span_of("on_interrupt").filter(|_| options.holds()) {
        return Err(Error::new(
            span,
            r#"an interrupted transaction rolls back, so there is nothing to hold; remove `on_interrupt = "hold"`"#,
        ));
    }
    let is_named = |pattern: &Pat| matches!(pattern, Pat::Ident(pattern) if pattern.ident == *name);
    let Some(argument) = item.typed_arguments().find(|argument| is_named(&argument.pat)) else {
        return fail(name, format!("there is no argument `{name}`; add one, such as `{name}: &mut PgConnection`"));
    };
    let transaction = match ungrouped(&argument.ty) {
        Type::Reference(ty) => Transaction {
            pattern: (*argument.pat).clone(),
            connection: (*ty.elem).clone(),
            is_shared: ty.mutability.is_none(),
        },
        ty => {
            return fail(
                ty,
                "the transaction is lent by reference, such as `&mut PgConnection` or `&DatabaseTransaction`",
            );
        }
    };
    let inputs = std::mem::take(&mut item.sig.inputs).into_iter();
    item.sig.inputs =
        inputs.filter(|argument| !matches!(argument, FnArg::Typed(argument) if is_named(&argument.pat))).collect();
    Ok(Some(transaction))
}
