//! The README and the manual, as doctests.

macro_rules! pages {
    ($($module:ident: $path:literal,)*) => {
        /// Each page's path from the repository's root. The last are compiled by the packages that have their dependencies,
        /// and the guide and the recipes by `once-examples`.
        pub const PAGES: &[&str] = &[$($path,)* "docs/reference/clients.md", "docs/reference/grpc.md"];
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
    index: "docs/README.md",
    architecture: "docs/internals/architecture.md",
    format: "docs/internals/format.md",
    performance: "docs/internals/performance.md",
    verification: "docs/internals/verification.md",
    callers: "docs/reference/callers.md",
    encryption: "docs/reference/encryption.md",
    functions: "docs/reference/functions.md",
    guarantees: "docs/reference/guarantees.md",
    handlers: "docs/reference/handlers.md",
    metrics: "docs/reference/metrics.md",
    nested_work: "docs/reference/nested-work.md",
    openapi: "docs/reference/openapi.md",
    recovery: "docs/reference/recovery.md",
    rejections: "docs/reference/rejections.md",
    runbook: "docs/reference/runbook.md",
    settings: "docs/reference/settings.md",
    steps: "docs/reference/steps.md",
    stores: "docs/reference/stores.md",
    testing: "docs/reference/testing.md",
    transactions: "docs/reference/transactions.md",
    writing_a_store: "docs/reference/writing-a-store.md",
}
