//! Questions about patterns, types and expressions.

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::visit::{self, Visit};
use syn::visit_mut::{self, VisitMut};
use syn::{Ident, Pat, PatIdent, PathSegment, Type, parse_quote};

/// The variables that a pattern binds.
pub(crate) fn bindings(pattern: &Pat) -> Vec<Ident> {
    struct Bindings(Vec<Ident>);
    impl Visit<'_> for Bindings {
        fn visit_pat_ident(&mut self, pattern: &PatIdent) {
            // A capital marks a unit struct or a constant, which parses as a binding too.
            if !pattern.ident.to_string().starts_with(char::is_uppercase) && !self.0.contains(&pattern.ident) {
                self.0.push(pattern.ident.clone());
            }
            visit::visit_pat_ident(self, pattern);
        }
    }
    let mut found = Bindings(Vec::new());
    found.visit_pat(pattern);
    found.0
}

/// The pattern without `mut` and `ref`, to match a reference to its value.
pub(crate) fn borrowing(pattern: &Pat) -> Pat {
    struct Plain;
    impl VisitMut for Plain {
        fn visit_pat_ident_mut(&mut self, pattern: &mut PatIdent) {
            (pattern.by_ref, pattern.mutability) = (None, None);
            visit_mut::visit_pat_ident_mut(self, pattern);
        }

        fn visit_field_pat_mut(&mut self, field: &mut syn::FieldPat) {
            self.visit_pat_mut(&mut field.pat);
        }
    }
    let mut pattern = pattern.clone();
    Plain.visit_pat_mut(&mut pattern);
    pattern
}

/// Whether `code` may use this name, counting `"{name}"` in a format string.
pub(crate) fn mentions(code: &impl ToTokens, name: &Ident) -> bool {
    fn search(tokens: TokenStream, name: &str) -> bool {
        tokens.into_iter().any(|token| match token {
            TokenTree::Ident(ident) => ident.unraw() == name,
            TokenTree::Group(group) => search(group.stream(), name),
            TokenTree::Literal(literal) => {
                let text = literal.to_string();
                text.contains('{') && text.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == name)
            }
            TokenTree::Punct(_) => false,
        })
    }
    search(code.to_token_stream(), &name.unraw().to_string())
}

/// The type with `_` for each `impl Trait`, which a `let` cannot name.
pub(crate) fn nameable(ty: &Type) -> Type {
    struct Erase;
    impl VisitMut for Erase {
        fn visit_type_mut(&mut self, ty: &mut Type) {
            match ty {
                Type::ImplTrait(_) => *ty = parse_quote!(_),
                _ => visit_mut::visit_type_mut(self, ty),
            }
        }
    }
    let mut ty = ty.clone();
    Erase.visit_type_mut(&mut ty);
    ty
}

/// The first path segment in a type that has this name.
pub(crate) fn segment_named<'a>(ty: &'a Type, name: &str) -> Option<&'a PathSegment> {
    struct Find<'a, 'n>(&'n str, Option<&'a PathSegment>);
    impl<'a> Visit<'a> for Find<'a, '_> {
        fn visit_path_segment(&mut self, segment: &'a PathSegment) {
            if self.1.is_none() && segment.ident == self.0 {
                self.1 = Some(segment);
            }
            visit::visit_path_segment(self, segment);
        }
    }
    let mut find = Find(name, None);
    find.visit_type(ty);
    find.1
}

/// The type inside any invisible brackets that `macro_rules!` put around it.
pub(crate) fn ungrouped(ty: &Type) -> &Type {
    match ty {
        Type::Group(group) => ungrouped(&group.elem),
        _ => ty,
    }
}

/// Whether no axum extractor could have this type.
pub(crate) fn cannot_be_extractor(ty: &Type) -> bool {
    const SCALARS: &[&str] = &[
        "bool", "char", "f32", "f64", "i8", "i16", "i32", "i64", "i128", "isize", "u8", "u16", "u32", "u64", "u128",
        "usize",
    ];
    match ungrouped(ty) {
        Type::Reference(_) => true,
        Type::Path(ty) => SCALARS.iter().any(|scalar| ty.path.is_ident(scalar)),
        _ => false,
    }
}
