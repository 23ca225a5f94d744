//! The option values that are checked at compile time: literals here, and constants by the compiler.

use std::time::Duration;

use proc_macro2::{Ident, Literal, TokenStream};
use quote::{ToTokens, format_ident, quote};
use syn::parse::ParseStream;
use syn::{Error, Expr, Lit, LitStr, Result};

const LONGEST: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

fn string(input: ParseStream, example: &str) -> Result<LitStr> {
    input.parse().map_err(|error| Error::new(error.span(), format!("expected a string, such as {example}")))
}

/// An option's value that is passed on to the runtime.
pub(crate) enum Setting {
    /// A literal that has been checked.
    Literal(TokenStream),
    /// A constant expression, which goes through the runtime's `const fn` named `check`.
    Constant { value: Box<Expr>, check: &'static str },
    /// A variant of one of the runtime's enums.
    Variant { ty: Ident, variant: Ident },
}

fn constant(input: ParseStream, check: &'static str) -> Result<Setting> {
    Ok(Setting::Constant { value: input.parse()?, check })
}

pub(crate) fn duration(input: ParseStream) -> Result<Setting> {
    if input.peek(Lit) { duration_literal(input, false).map(Setting::from) } else { constant(input, "duration") }
}

pub(crate) fn duration_or_off(input: ParseStream) -> Result<Setting> {
    if input.peek(Lit) { duration_literal(input, true).map(Setting::from) } else { constant(input, "duration_or_off") }
}

pub(crate) fn attempts(input: ParseStream) -> Result<Setting> {
    constant(input, "attempts")
}

pub(crate) fn concurrency(input: ParseStream) -> Result<Setting> {
    constant(input, "concurrency")
}

pub(crate) fn size(input: ParseStream) -> Result<Setting> {
    if input.peek(LitStr) {
        Ok(Setting::Literal(Literal::u64_unsuffixed(size_literal(input)?).into_token_stream()))
    } else {
        constant(input, "size")
    }
}

impl From<Duration> for Setting {
    fn from(duration: Duration) -> Self {
        let seconds = duration.as_secs();
        let nanos = duration.subsec_nanos();
        Self::Literal(quote!(::core::time::Duration::new(#seconds, #nanos)))
    }
}

/// `"off"` gives zero, if `may_be_off`.
fn duration_literal(input: ParseStream, may_be_off: bool) -> Result<Duration> {
    const EXAMPLES: &str = r#""90s", "1h 30m" or "7d""#;
    let literal = string(input, EXAMPLES)?;
    let text = literal.value();
    let has_capital_m = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
    let problem = match humantime::parse_duration(&text) {
        _ if may_be_off && text == "off" => return Ok(Duration::ZERO),
        _ if has_capital_m => r#"`M` reads as a month; write "m" for minutes, or days as in "30d""#.to_owned(),
        Ok(duration) if duration < Duration::from_millis(1) && may_be_off => {
            r#"write "off", or at least "1ms""#.to_owned()
        }
        Ok(duration) if duration < Duration::from_millis(1) => r#"this must be at least "1ms""#.to_owned(),
        Ok(duration) if duration > LONGEST => "this must be at most 100 years".to_owned(),
        Ok(duration) => return Ok(duration),
        Err(_) => format!("{text:?} is not a duration; write a number and a unit, such as {EXAMPLES}"),
    };
    Err(Error::new(literal.span(), problem))
}

fn size_literal(input: ParseStream) -> Result<u64> {
    const EXAMPLES: &str = r#""64KiB", "8MiB" or "10MB""#;
    let literal = string(input, EXAMPLES)?;
    let text = literal.value();
    let problem = match text.parse::<bytesize::ByteSize>() {
        Ok(size) if size.as_u64() == 0 => "this must be at least one byte".to_owned(),
        // "1M" may be decimal or binary, and "1Mb" may be bits.
        Ok(_) if !text.ends_with('B') => format!("{text:?} is ambiguous; write the whole unit, such as {EXAMPLES}"),
        Ok(size) => return Ok(size.as_u64()),
        Err(_) => format!("{text:?} is not a size; write a number and a unit, such as {EXAMPLES}"),
    };
    Err(Error::new(literal.span(), problem))
}

/// A header name, in lower case.
pub(crate) fn header(input: ParseStream) -> Result<String> {
    let literal = string(input, r#""X-GitHub-Delivery""#)?;
    let name = literal.value();
    if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&byte)) {
        return Err(Error::new(literal.span(), r#"this is not a header name; write one such as "X-GitHub-Delivery""#));
    }
    Ok(name.to_ascii_lowercase())
}

pub(crate) fn name(input: ParseStream) -> Result<LitStr> {
    let literal = string(input, r#""ship""#)?;
    if literal.value().is_empty() {
        return Err(Error::new(literal.span(), r#"the name must not be empty; write one such as "ship""#));
    }
    Ok(literal)
}

pub(crate) fn transaction(input: ParseStream) -> Result<Ident> {
    let fix = "name the argument that gets the transaction: `transaction = tx`";
    input.parse().map_err(|error| Error::new(error.span(), fix))
}

/// The variant of `ty` that one of a few strings stands for: `"read committed"` gives `ReadCommitted`.
pub(crate) fn choice(input: ParseStream, ty: &str, choices: &[&str]) -> Result<Setting> {
    let listed = choices.iter().map(|choice| format!("{choice:?}")).collect::<Vec<_>>().join(" or ");
    let literal = string(input, &listed)?;
    let text = literal.value().replace('_', " ");
    let Some(choice) = choices.iter().find(|choice| choice.eq_ignore_ascii_case(&text)) else {
        return Err(Error::new(literal.span(), format!("expected {listed}")));
    };
    let variant: String = choice.split(' ').map(|word| word[..1].to_uppercase() + &word[1..]).collect();
    Ok(Setting::Variant { ty: format_ident!("{ty}"), variant: format_ident!("{variant}") })
}
