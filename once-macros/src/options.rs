//! An attribute's options.

use std::time::Duration;

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::parse::{ParseStream, Parser};
use syn::punctuated::Punctuated;
use syn::{Error, Expr, Ident, LitBool, LitStr, Path, Result, Token, Type, parenthesized};

use crate::attrs::Kind;
use crate::literal::{self, Value};

/// The items that an option applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Both,
    Handlers,
    Functions,
}

const OPTIONS: &[(&str, Mode)] = &[
    ("ttl", Mode::Both),
    ("lease", Mode::Both),
    ("keep_unfinished", Mode::Both),
    ("resume_within", Mode::Both),
    ("detached_limit", Mode::Both),
    ("max_attempts", Mode::Both),
    ("recover", Mode::Both),
    ("wait", Mode::Both),
    ("scope", Mode::Both),
    ("fingerprint", Mode::Both),
    ("compare", Mode::Both),
    ("on_interrupt", Mode::Both),
    ("transaction", Mode::Both),
    ("isolation", Mode::Both),
    ("once", Mode::Both),
    ("crate", Mode::Both),
    ("require_key", Mode::Handlers),
    ("header", Mode::Handlers),
    ("max_body", Mode::Handlers),
    ("max_response", Mode::Handlers),
    ("store_if", Mode::Handlers),
    ("key_from", Mode::Handlers),
    ("background", Mode::Handlers),
    ("key", Mode::Functions),
    ("skip", Mode::Functions),
    ("name", Mode::Functions),
    ("codec", Mode::Functions),
    ("store_err", Mode::Functions),
    ("detach", Mode::Functions),
];

const BUILDER_ONLY: &[&str] = &[
    "store",
    "methods",
    "replayed_header",
    "replay_header_if",
    "credential_headers",
    "credential_cookies",
    "selector_headers",
    "max_key_len",
    "max_waiters",
    "retry_after",
    "store_timeout",
    "fail_open",
    "auto_sweep",
    "on_oversize",
    "on_rejection",
    "observer",
];

/// One option as it was written, to point at and to pass on.
pub(crate) struct Written {
    pub(crate) name: Ident,
    pub(crate) mode: Mode,
    pub(crate) tokens: TokenStream,
}

impl Written {
    /// Whether it is about the header that holds the key, which `key_from` replaces.
    pub(crate) fn is_about_the_header(&self) -> bool {
        self.name == "header" || self.name == "require_key"
    }
}

#[derive(Default)]
pub(crate) struct Options {
    pub(crate) written: Vec<Written>,
    pub(crate) ttl: Option<Value<Duration>>,
    pub(crate) lease: Option<Value<Duration>>,
    pub(crate) keep_unfinished: Option<Value<Duration>>,
    pub(crate) resume_within: Option<Value<Duration>>,
    pub(crate) detached_limit: Option<Value<Duration>>,
    pub(crate) max_attempts: Option<Value<u32>>,
    recover: bool,
    /// The type of the `impl` block, from `recover = Type`.
    pub(crate) recover_in: Option<Type>,
    pub(crate) background: bool,
    pub(crate) wait: Option<Value<Duration>>,
    pub(crate) scope: Option<Expr>,
    pub(crate) fingerprint: Option<Expr>,
    pub(crate) compare: Option<Ident>,
    pub(crate) on_interrupt: Option<Ident>,
    pub(crate) transaction: Option<Ident>,
    pub(crate) isolation: Option<Ident>,
    pub(crate) once: Option<Expr>,
    krate: Option<Path>,
    pub(crate) require_key: Option<bool>,
    pub(crate) header: Option<String>,
    pub(crate) max_body: Option<Value<u64>>,
    pub(crate) max_response: Option<Value<u64>>,
    pub(crate) store_if: Option<Expr>,
    pub(crate) key_from: Option<Expr>,
    pub(crate) key: Option<Expr>,
    pub(crate) skip: Vec<Ident>,
    pub(crate) name: Option<LitStr>,
    pub(crate) codec: Option<Expr>,
    pub(crate) store_err: Option<Expr>,
    pub(crate) detach: bool,
}

impl Options {
    pub(crate) fn parse(kind: Kind, args: TokenStream) -> Result<Self> {
        let mut options = Self::default();
        let parser = |input: ParseStream| {
            while !input.is_empty() {
                options.parse_one(kind, input)?;
                if !input.is_empty() {
                    input.parse::<Token![,]>()?;
                }
            }
            Ok(())
        };
        parser.parse2(args)?;
        Ok(options)
    }

    /// The path of the runtime crate.
    pub(crate) fn krate(&self) -> TokenStream {
        self.krate.as_ref().map_or_else(|| quote!(::once), |path| quote!(#path))
    }

    /// Where an option was written, if it was.
    pub(crate) fn span_of(&self, name: &str) -> Option<Span> {
        self.written.iter().find(|option| option.name == name).map(|option| option.name.span())
    }

    /// Where `recover` or `background` was written, if one is on.
    pub(crate) fn recovery(&self) -> Option<Span> {
        self.span_of("background").filter(|_| self.background).or(self.span_of("recover").filter(|_| self.recover))
    }

    fn parse_one(&mut self, kind: Kind, input: ParseStream) -> Result<()> {
        let mut start = input.cursor();
        let name = Ident::parse_any(input)
            .map_err(|error| Error::new(error.span(), r#"expected an option, such as `ttl = "1h"`"#))?;
        let text = name.to_string();
        let mode = self.look_up(kind, &text).map_err(|problem| Error::new(name.span(), problem))?;
        match &*text {
            "skip" if input.peek(syn::token::Paren) => {
                let names;
                parenthesized!(names in input);
                self.skip.extend(Punctuated::<Ident, Token![,]>::parse_terminated_with(&names, Ident::parse_any)?);
            }
            "skip" => return Err(Error::new(name.span(), "list the arguments in brackets: `skip(mailer, db)`")),
            "require_key" if !input.peek(Token![=]) => self.require_key = Some(true),
            "recover" if !input.peek(Token![=]) => self.recover = true,
            "background" if !input.peek(Token![=]) => self.background = true,
            "detach" if !input.peek(Token![=]) => self.detach = true,
            _ if input.parse::<Option<Token![=]>>()?.is_some() => self.parse_value(&name, input)?,
            _ => return Err(Error::new(name.span(), format!("`{name}` needs a value: `{name} = ...`"))),
        }
        let mut tokens = TokenStream::new();
        while let Some((token, rest)) = start.token_tree().filter(|_| start != input.cursor()) {
            tokens.extend([token]);
            start = rest;
        }
        self.written.push(Written { name, mode, tokens });
        Ok(())
    }

    fn look_up(&self, kind: Kind, name: &str) -> std::result::Result<Mode, String> {
        match OPTIONS.iter().find(|(option, _)| *option == name) {
            _ if kind == Kind::OptOut && name != "crate" => {
                Err("`#[no_idempotency]` takes no options; remove them, or use `#[idempotent(..)]`".to_owned())
            }
            _ if self.span_of(name).is_some() => Err(format!("`{name}` is given twice; remove one")),
            Some((_, mode)) => Ok(*mode),
            None if BUILDER_ONLY.contains(&name) => {
                Err(format!("`{name}` holds for a whole `Once`; set it with `Once::builder().{name}(..)`"))
            }
            None => {
                let known = OPTIONS.iter().map(|(option, _)| *option).collect::<Vec<_>>().join(", ");
                Err(format!("unknown option `{name}`; expected one of: {known}"))
            }
        }
    }

    fn parse_value(&mut self, name: &Ident, input: ParseStream) -> Result<()> {
        match &*name.to_string() {
            "ttl" => self.ttl = Some(literal::duration(input, false)?),
            "lease" => self.lease = Some(literal::duration(input, false)?),
            "keep_unfinished" => self.keep_unfinished = Some(literal::duration(input, false)?),
            "resume_within" => self.resume_within = Some(literal::duration(input, false)?),
            "detached_limit" => self.detached_limit = Some(literal::duration(input, false)?),
            "wait" => self.wait = Some(literal::duration(input, true)?),
            "on_interrupt" => {
                self.on_interrupt = Some(literal::choice(input, &[("retry", "Retry"), ("hold", "Hold")])?)
            }
            "compare" => self.compare = Some(literal::choice(input, &[("bytes", "Bytes"), ("content", "Content")])?),
            "isolation" => {
                let levels = [
                    ("read committed", "ReadCommitted"),
                    ("repeatable read", "RepeatableRead"),
                    ("serializable", "Serializable"),
                ];
                self.isolation = Some(literal::choice(input, &levels)?);
            }
            "transaction" => {
                let fix = |error: Error| {
                    Error::new(error.span(), "name the argument that gets the transaction: `transaction = tx`")
                };
                self.transaction = Some(input.parse().map_err(fix)?);
            }
            "crate" => self.krate = Some(input.call(Path::parse_mod_style)?),
            "require_key" => self.require_key = Some(input.parse::<LitBool>()?.value),
            "detach" => self.detach = input.parse::<LitBool>()?.value,
            "recover" if input.peek(LitBool) => self.recover = input.parse::<LitBool>()?.value,
            "recover" => (self.recover, self.recover_in) = (true, Some(input.parse()?)),
            "background" => self.background = input.parse::<LitBool>()?.value,
            "max_attempts" => self.max_attempts = Some(Value::Constant(input.parse()?)),
            "header" => self.header = Some(literal::header(input)?),
            "max_body" => self.max_body = Some(literal::size(input)?),
            "max_response" => self.max_response = Some(literal::size(input)?),
            "name" => self.name = Some(literal::name(input)?),
            "scope" => self.scope = Some(input.parse()?),
            "fingerprint" => self.fingerprint = Some(input.parse()?),
            "once" => self.once = Some(input.parse()?),
            "store_if" => self.store_if = Some(input.parse()?),
            "key_from" => self.key_from = Some(input.parse()?),
            "key" => self.key = Some(input.parse()?),
            "codec" => self.codec = Some(input.parse()?),
            "store_err" => self.store_err = Some(input.parse()?),
            _ => return Err(Error::new(name.span(), "this option is listed in `OPTIONS`, but `parse_value` lacks it")),
        }
        Ok(())
    }
}
