//! The README and the manual, as doctests.

macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {
        /// Each page's path from the repository's root. The last are compiled by the packages that have their dependencies.
        pub const PAGES: &[&str] = &[$($path,)* "docs/calling.md", "docs/grpc.md"];
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../", $path))]
            mod $module {}
        )*
    };
}

pages! {
    readme: "README.md",
    changelog: "CHANGELOG.md",
    contributing: "CONTRIBUTING.md",
    architecture: "docs/architecture.md",
    encryption: "docs/encryption.md",
    format: "docs/format.md",
    functions: "docs/functions.md",
    getting_started: "docs/getting-started.md",
    guarantees: "docs/guarantees.md",
    handlers: "docs/handlers.md",
    openapi: "docs/openapi.md",
    operations: "docs/operations.md",
    performance: "docs/performance.md",
    recovery: "docs/recovery.md",
    nested_work: "docs/nested-work.md",
    scope: "docs/scope.md",
    settings: "docs/settings.md",
    steps: "docs/steps.md",
    stores: "docs/stores.md",
    testing: "docs/testing.md",
    transactions: "docs/transactions.md",
    writing_a_store: "docs/writing-a-store.md",
}
