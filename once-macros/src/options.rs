//! An attribute's options.

use proc_macro2::{Span, TokenStream};
use quote::quote;
use syn::ext::IdentExt;
use syn::parse::{Parse, ParseStream, Parser};
use syn::{Error, Expr, Ident, LitStr, Path, Result, Token};

use crate::attrs::Kind;
use crate::literal::{self, Setting};
use crate::reader::{Reader, Recovery};

/// The items that an option applies to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    Both,
    Handlers,
    Functions,
}

/// What an option puts in the field of its name in the runtime's `Options`.
pub(crate) enum Override<'a> {
    To(&'a Setting),
    /// The field only says that the option was written.
    Flag,
}

struct Row {
    field: &'static str,
    mode: Mode,
    read: fn(&mut Options, Reader) -> Result<()>,
}

impl Row {
    fn name(&self) -> &'static str {
        // No field can be called `crate`.
        if self.field == "krate" { "crate" } else { self.field }
    }
}

/// Makes [`Options`] and `ROWS` from the table below.
macro_rules! options {
    ($($mode:ident { $($field:ident: $type:ty = $form:ident($($parse:expr),*) $(=> $override:expr)?;)* })*) => {
        #[derive(Default)]
        pub(crate) struct Options {
            pub(crate) written: Vec<Written>,
            $($(pub(crate) $field: $type,)*)*
        }

        const ROWS: &[Row] = &[$($(Row {
            field: stringify!($field),
            mode: Mode::$mode,
            read: |options, reader| reader.$form($($parse),*).map(|value| options.$field = value.into()),
        },)*)*];

        impl Options {
            /// The fields of the runtime's `Options` that this attribute sets.
            pub(crate) fn overrides(&self) -> impl Iterator<Item = (&'static str, Override<'_>)> {
                let all = [$($($((stringify!($field), self.$field.as_ref().map($override)),)?)*)*];
                all.into_iter().filter_map(|(field, value)| Some((field, value?)))
            }
        }
    };
}

// name: type = the `Reader`'s method for its form, and its parser => what the runtime's `Options` gets;
options! {
    Both {
        ttl: Option<Setting> = value(literal::duration) => Override::To;
        lease: Option<Setting> = value(literal::duration) => Override::To;
        keep_unfinished: Option<Setting> = value(literal::duration) => Override::To;
        resume_within: Option<Setting> = value(literal::duration) => Override::To;
        detached_limit: Option<Setting> = value(literal::duration) => Override::To;
        max_attempts: Option<Setting> = value(literal::attempts) => Override::To;
        recover: Recovery = flag_or_type();
        background: bool = flag();
        concurrency: Option<Setting> = value(literal::concurrency) => Override::To;
        wait: Option<Setting> = value(literal::duration_or_off) => Override::To;
        scope: Option<Expr> = value(Expr::parse);
        fingerprint: Option<Expr> = value(Expr::parse);
        compare: Option<Setting> = choice("Compare", &["bytes", "content"]) => Override::To;
        on_interrupt: Option<Setting> = choice("OnInterrupt", &["retry", "hold"]) => Override::To;
        transaction: Option<Ident> = value(literal::transaction) => |_| Override::Flag;
        isolation: Option<Setting> =
            choice("Isolation", &["read committed", "repeatable read", "serializable"]) => Override::To;
        once: Option<Expr> = value(Expr::parse);
        krate: Option<Path> = value(Path::parse_mod_style);
    }
    Handlers {
        require_key: Option<bool> = flag();
        header: Option<String> = value(literal::header);
        max_body: Option<Setting> = value(literal::size);
        max_response: Option<Setting> = value(literal::size);
        store_if: Option<Expr> = value(Expr::parse);
        key_from: Option<Expr> = value(Expr::parse) => |_| Override::Flag;
    }
    Functions {
        key: Option<Expr> = value(Expr::parse);
        skip: Vec<Ident> = arguments();
        name: Option<LitStr> = value(literal::name);
        codec: Option<Expr> = value(Expr::parse);
        store_err: Option<Expr> = value(Expr::parse);
        detach: bool = flag();
    }
}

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
        self.span_of("background")
            .filter(|_| self.background)
            .or(self.span_of("recover").filter(|_| self.recover.is_on))
    }

    /// Whether a job's callers leave this argument out. A `self` that is compared is still passed.
    pub(crate) fn is_provided_to_job(&self, name: &Ident) -> bool {
        self.skip.contains(name) || (name == "self" && self.fingerprint.is_some())
    }

    /// Whether `on_interrupt` is `"hold"`.
    pub(crate) fn holds(&self) -> bool {
        matches!(&self.on_interrupt, Some(Setting::Variant { variant, .. }) if variant == "Hold")
    }

    fn parse_one(&mut self, kind: Kind, input: ParseStream) -> Result<()> {
        let mut start = input.cursor();
        let name = Ident::parse_any(input)
            .map_err(|error| Error::new(error.span(), r#"expected an option, such as `ttl = "1h"`"#))?;
        let row = self.look_up(kind, &name.to_string()).map_err(|problem| Error::new(name.span(), problem))?;
        (row.read)(self, Reader { name: &name, input })?;
        let mut tokens = TokenStream::new();
        while let Some((token, rest)) = start.token_tree().filter(|_| start != input.cursor()) {
            tokens.extend([token]);
            start = rest;
        }
        self.written.push(Written { name, mode: row.mode, tokens });
        Ok(())
    }

    fn look_up(&self, kind: Kind, name: &str) -> std::result::Result<&'static Row, String> {
        match ROWS.iter().find(|row| row.name() == name) {
            _ if kind == Kind::OptOut && name != "crate" => {
                Err("`#[no_idempotency]` takes no options; remove them, or use `#[idempotent(..)]`".to_owned())
            }
            _ if self.span_of(name).is_some() => Err(format!("`{name}` is given twice; remove one")),
            Some(row) => Ok(row),
            None if BUILDER_ONLY.contains(&name) => {
                Err(format!("`{name}` holds for a whole `Once`; set it with `Once::builder().{name}(..)`"))
            }
            None => {
                let known = ROWS.iter().map(Row::name).collect::<Vec<_>>().join(", ");
                Err(format!("unknown option `{name}`; expected one of: {known}"))
            }
        }
    }
}
