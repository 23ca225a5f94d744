//! The routes that `IdempotencyLayer::except` names.

use std::sync::{Arc, Once};

use axum::extract::{MatchedPath, NestedPath, OriginalUri};
use axum::http::request::Parts;

#[derive(Debug, Clone, Default)]
pub(crate) struct Exceptions(Vec<Exception>);

#[derive(Debug, Clone)]
struct Exception {
    path: String,
    warning: Arc<Once>,
}

impl Exceptions {
    pub(crate) fn add(&mut self, path: String) {
        self.0.push(Exception { path, warning: Arc::new(Once::new()) });
    }

    pub(crate) fn contain(&self, head: &Parts) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let route = head.extensions.get::<MatchedPath>().map(MatchedPath::as_str);
        let path = head.extensions.get::<OriginalUri>().map_or(&head.uri, |uri| &uri.0).path();
        // The matched route is exact: a pattern that merely fits the path could be another route's.
        let (full, local) = route.map_or((path, head.uri.path()), |route| {
            let prefix = head.extensions.get::<NestedPath>().map_or("", |nest| nest.as_str().trim_end_matches('/'));
            (route, route.strip_prefix(prefix).map_or(route, |rest| if rest.is_empty() { "/" } else { rest }))
        });
        if self.0.iter().any(|exception| exception.path == full || exception.path == local) {
            return true;
        }
        if route.is_none_or(|route| route.contains("{*")) {
            self.0.iter().for_each(|exception| exception.warn_if_meant_for(path));
        }
        false
    }
}

impl Exception {
    /// For a request whose route is chosen inside the layer, where the layer cannot see it.
    fn warn_if_meant_for(&self, path: &str) {
        if self.warning.is_completed() {
            return;
        }
        let [wanted, found] =
            [&*self.path, path].map(|path| path.split('/').filter(|segment| !segment.is_empty()).collect::<Vec<_>>());
        let fits = |run: &[&str]| wanted.iter().zip(run).all(|(wanted, found)| wanted == found || wanted.contains('{'));
        if !wanted.is_empty() && found.windows(wanted.len()).any(fits) {
            self.warning.call_once(|| {
                tracing::warn!(
                    except = self.path,
                    "`except` does not apply to a request that seems to fit it, because the layer is outside the \
                     router that has the route; add the layer to that router with `Router::layer`, or give the whole, \
                     literal path"
                );
            });
        }
    }
}
