//! The builder's settings for who the caller is, which handlers and tonic methods share.

use ::http::HeaderName;

use super::OnceBuilder;
use crate::error::ConfigError;

/// Settings for telling callers apart.
impl OnceBuilder {
    /// The only headers that identify a caller who has no scope. A retry that sends other values gets a 422.
    ///
    /// By default those are `Cookie` and any whose name speaks of a credential, such as `Authorization`,
    /// `Api-Key` or `X-Forwarded-User`, and any that holds a JWT.
    /// With an empty list and no scope, **anyone who knows a key can get its response**.
    pub fn credential_headers(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.caller.credentials = self.header_names("credential_headers", names);
        self.caller.finds_credentials = false;
        self
    }

    /// The only headers that say for whom a call is made. A retry must repeat them, with or without a scope.
    ///
    /// By default those are `Host`, the headers in which proxies pass it on, and any whose name speaks of a
    /// tenant, an account or a shop, such as `X-Tenant-Id` or `Stripe-Account`. List `Host` to keep comparing it.
    pub fn selector_headers(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.caller.selectors = Some(self.header_names("selector_headers", names));
        self
    }

    /// The only cookies that identify a caller who has no scope. Names are case-sensitive.
    ///
    /// By default every cookie does, except those of AWS load balancers and Cloudflare.
    /// **If the session's cookie is not in this list, users who share a key share its response.**
    pub fn credential_cookies(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names: Vec<String> = names.into_iter().map(|name| name.as_ref().into()).collect();
        let is_invalid =
            |name: &&String| name.is_empty() || name.contains(|c: char| !c.is_ascii_graphic() || "=;,".contains(c));
        if let Some(name) = names.iter().find(is_invalid) {
            self.config_error = Some(ConfigError::new("credential_cookies", format!("{name:?} is not a cookie name")));
        }
        self.caller.cookies = Some(names);
        self
    }

    fn header_names(&mut self, setting: &'static str, names: impl IntoIterator<Item: AsRef<str>>) -> Vec<HeaderName> {
        names.into_iter().filter_map(|name| self.header_name(setting, name)).collect()
    }

    pub(crate) fn header_name(&mut self, setting: &'static str, name: impl AsRef<str>) -> Option<HeaderName> {
        let name = name.as_ref();
        let config_error =
            |_: &_| self.config_error = Some(ConfigError::new(setting, format!("{name:?} is not a header name")));
        name.parse().inspect_err(config_error).ok()
    }
}
