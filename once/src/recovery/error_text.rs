//! An error as text, whichever traits its type has.
//!
//! The attribute knows the type, and asks by autoref specialisation: `(&&&&&ErrorOf(error)).text()` calls the first of these
//! traits that applies.

use std::any::{Any, type_name};
use std::error::Error;
use std::fmt::{self, Debug, Display, Write};
use std::ops::Deref;

use crate::error::BoxError;
use crate::format::failure::MAX_TEXT;

pub struct ErrorOf<'a, E>(pub &'a E);

macro_rules! by_first_trait {
    ($($name:ident for $receiver:ty, [$($bounds:tt)*], |$error:pat_param| $text:expr;)*) => {$(
        pub trait $name {
            fn text(&self) -> String;
        }

        impl<E: $($bounds)*> $name for $receiver {
            fn text(&self) -> String {
                let $error = self.0;
                $text
            }
        }
    )*};
}

by_first_trait! {
    TextOfError for &&&&ErrorOf<'_, E>, [Error], |error| with_sources(error);
    // `Box<dyn Error>` and anyhow's error are no `Error` themselves.
    TextOfBoxedError for &&&ErrorOf<'_, E>, [Deref<Target: Error>], |error| with_sources(&**error);
    TextByDisplay for &&ErrorOf<'_, E>, [Display], |error| shortened(error);
    TextByDebug for &ErrorOf<'_, E>, [Debug], |error| shortened(format_args!("{error:?}"));
    TextOfType for ErrorOf<'_, E>, [Sized], |_| format!("an error of the type `{}`, which has no `Debug`", type_name::<E>());
}

/// For the executor, whose error is a type parameter. A derived `Debug` shows an error's sources too.
pub(super) fn of_any<E: Debug + 'static>(error: &E) -> String {
    let any = error as &dyn Any;
    match (any.downcast_ref::<BoxError>(), any.downcast_ref::<crate::error::Error>()) {
        (Some(boxed), _) => with_sources(&**boxed),
        (_, Some(own)) => with_sources(own),
        _ => shortened(format_args!("{error:?}")),
    }
}

pub(super) fn of_panic(payload: &(dyn Any + Send)) -> String {
    let message = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
    shortened(format_args!("panicked: {}", message.unwrap_or("with no message")))
}

fn with_sources(error: &(impl Error + ?Sized)) -> String {
    let mut text = shortened(error);
    // The limit ends a chain of sources that leads back to itself.
    for source in std::iter::successors(error.source(), |error| (*error).source()).take(32).map(shortened) {
        // Many errors repeat their source in their own message.
        if !text.contains(&source) {
            text = shortened(format_args!("{text}: {source}"));
        }
    }
    text
}

/// Stops formatting at the limit, so that a huge error is never held as text.
fn shortened(text: impl Display) -> String {
    struct Limited(String);

    impl Write for Limited {
        fn write_str(&mut self, part: &str) -> fmt::Result {
            let fits = part.floor_char_boundary(MAX_TEXT - self.0.len());
            self.0.push_str(&part[..fits]);
            if fits == part.len() { Ok(()) } else { Err(fmt::Error) }
        }
    }

    let mut limited = Limited(String::new());
    let _ = write!(limited, "{text}");
    limited.0
}
