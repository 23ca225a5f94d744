//! Expands an attribute on an inline module or impl block, by passing it on to the items inside.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::{Attribute, Error, ImplItem, Item, ItemMod, Result, Signature, parse_quote};

use crate::attrs::{self, Kind, is_test_only};
use crate::options::{Mode, Options};
use crate::syntax::mentions;
use crate::valid;

pub(crate) fn expand(kind: Kind, options: &Options, mut item: Box<Item>) -> Result<TokenStream> {
    valid::block(options)?;
    let mut block = Block { kind, options, reached: 0 };
    block.enter(&mut item)?;
    if block.reached == 0 {
        let problem = "there is no `async fn` without `self` here for this attribute to apply to; \
                       remove it, or give each method an attribute of its own";
        return Err(Error::new(Span::call_site(), problem));
    }
    Ok(item.into_token_stream())
}

struct Block<'a> {
    kind: Kind,
    options: &'a Options,
    /// How many items the attribute applies to.
    reached: usize,
}

impl Block<'_> {
    fn enter(&mut self, block: &mut Item) -> Result<()> {
        match block {
            Item::Mod(module) => self.enter_module(module),
            Item::Impl(block) => block.items.iter_mut().try_for_each(|item| match item {
                // A trait fixes its functions' signatures, so they are no handlers.
                ImplItem::Fn(item) => self.pass_to_function(&mut item.attrs, &item.sig, block.trait_.is_none()),
                _ => Ok(()),
            }),
            _ => Ok(()),
        }
    }

    fn enter_module(&mut self, module: &mut ItemMod) -> Result<()> {
        let Some((_, items)) = &mut module.content else {
            let problem = "the attribute cannot see into a module's file; put it on the handlers there, or use `IdempotencyLayer`";
            return Err(Error::new_spanned(&module.ident, problem));
        };
        for item in items.iter_mut() {
            let attrs = match item {
                Item::Fn(item) => {
                    self.pass_to_function(&mut item.attrs, &item.sig, true)?;
                    continue;
                }
                Item::Mod(ItemMod { attrs, .. }) | Item::Impl(syn::ItemImpl { attrs, .. }) => attrs,
                _ => continue,
            };
            if !self.merge_into_own(attrs)? && !attrs.iter().any(is_test_only) {
                self.enter(item)?;
            }
        }
        self.import_bare_attributes(items);
        Ok(())
    }

    fn pass_to_function(&mut self, attrs: &mut Vec<Attribute>, sig: &Signature, may_be_handler: bool) -> Result<()> {
        let is_handler = may_be_handler && sig.asyncness.is_some() && sig.receiver().is_none();
        if !self.merge_into_own(attrs)? && is_handler && !attrs.iter().any(is_test_only) {
            let (krate, name) = (self.options.krate(), self.kind.ident());
            let written = self.options.written.iter().map(|option| &option.tokens);
            attrs.insert(0, parse_quote!(#[#krate::#name(#(#written),*)]));
            self.reached += 1;
        }
        Ok(())
    }

    /// Adds the block's options to an item's own attribute, where it has one and lacks them.
    fn merge_into_own(&mut self, attrs: &mut [Attribute]) -> Result<bool> {
        let Some((kind, attr)) = attrs.iter_mut().find_map(|attr| Some((Kind::of(attr)?, attr))) else {
            return Ok(false);
        };
        let own = Options::parse(kind, attrs::arguments(attr))?;
        let inherited = self.options.written.iter().filter(|option| {
            let applies = match kind {
                Kind::OptOut => option.name == "crate",
                Kind::Idempotent if own.key_from.is_some() => !option.is_about_the_header(),
                Kind::Idempotent => option.mode == Mode::Both || own.key.is_none(),
            };
            applies && own.span_of(&option.name.to_string()).is_none()
        });
        let (path, written) = (attr.path(), own.written.iter().chain(inherited).map(|option| &option.tokens));
        attr.meta = parse_quote!(#path(#(#written),*));
        self.reached += usize::from(kind == self.kind);
        Ok(true)
    }

    /// Lets a module without imports use our attributes by their bare names.
    fn import_bare_attributes(&self, items: &mut Vec<Item>) {
        for name in [Kind::Idempotent, Kind::OptOut].map(Kind::ident) {
            let may_import = |item: &Item| matches!(item, Item::Use(import) if mentions(import, &name) || import.to_token_stream().to_string().contains("super :: *"));
            if !items.iter().any(may_import) {
                let krate = self.options.krate();
                items.push(Item::Verbatim(quote!(#[allow(unused_imports)] use #krate::#name;)));
            }
        }
    }
}
