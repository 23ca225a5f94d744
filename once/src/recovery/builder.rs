//! Starting recovery.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use tokio::runtime::Handle;

use super::item::{Item, Needs, Provided};
use super::registry::Registry;
use super::search;
use crate::error::ConfigError;
use crate::instance::Once;

/// The settings of an instance's recovery. Made by [`Once::recovery`].
#[must_use = "nothing is recovered until `start` is called"]
pub struct Recovery {
    pub(super) once: Once,
    provided: Result<Provided, ConfigError>,
    only: Option<HashSet<String>>,
    concurrency: usize,
}

impl Once {
    /// Prepares to finish the work with `recover` that any instance on this store has left. See the [module](crate::recovery).
    pub fn recovery(&self) -> Recovery {
        Recovery { once: self.clone(), provided: Ok(Provided::default()), only: None, concurrency: 64 }
    }
}

impl Recovery {
    /// Gives recovered work the value for each `State<T>`, `self`, or argument in `skip(..)` that is a `T` or a `&T`.
    /// An `Arc<T>` also serves for these.
    pub fn provide<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.provided = self.provided.and_then(|mut provided| provided.add(value).map(|()| provided));
        self
    }

    /// Recovers only the work with these names, and leaves the rest to other instances.
    pub fn only(mut self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        self.only = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// How many recovered or `background` attempts run at a time; 64 by default. With 0 this instance leaves
    /// them to others, and needs nothing provided.
    pub fn concurrency(mut self, attempts: usize) -> Self {
        self.concurrency = attempts;
        self
    }

    /// Runs recovery on the current Tokio runtime, until [`Once::shutdown`].
    ///
    /// # Errors
    /// If an item needs a type that is not provided, two items have one name, `only` has an unknown name, recovery has
    /// been started already, or there is no runtime. The error names the item.
    pub fn start(self) -> Result<(), ConfigError> {
        let runtime = Handle::try_current().map_err(|error| ConfigError::new("recovery", error.to_string()))?;
        let (once, concurrency) = (self.once.clone(), self.concurrency);
        if concurrency == 0 && !once.engine().is_shared() {
            return Err(ConfigError::new("concurrency", "is 0, but no other process can finish this store's work"));
        }
        self.register(concurrency > 0, concurrency)?;
        runtime.spawn(search::run(once, concurrency > 0));
        Ok(())
    }

    /// Changes nothing if it fails.
    pub(super) fn register(self, runs_work: bool, slots: usize) -> Result<(), ConfigError> {
        let Self { once, provided, only, .. } = self;
        let (provided, annotated) = (provided?, annotated_items()?);
        let mut items = Registry::of(&once).0.write();
        if items.slots.is_some() {
            return Err(ConfigError::new("recovery", "has been started already on this instance"));
        }
        let is_unknown = |name: &&String| !annotated.contains_key(name.as_str()) && !items.contains(name);
        if let Some(name) = only.iter().flatten().find(is_unknown) {
            return Err(ConfigError::new("only", format!("no work with `recover` is named {name:?}")));
        }
        let mut loaders = Vec::new();
        for item in annotated.values() {
            if runs_work && only.as_ref().is_none_or(|only| only.contains(item.name)) {
                loaders.push((item.name, (item.bind)(&mut Needs::new(item, &provided))?));
            }
        }
        loaders.iter().try_for_each(|(name, loader)| items.check(&once, name, loader))?;
        items.start(only, slots);
        loaders.into_iter().for_each(|(name, loader)| items.add(name, loader));
        Ok(())
    }
}

/// One item would otherwise be given the other's input.
fn annotated_items() -> Result<BTreeMap<&'static str, &'static Item>, ConfigError> {
    let mut items = BTreeMap::new();
    for item @ Item { name, location, .. } in inventory::iter::<Item> {
        if let Some(Item { location: other, .. }) = items.insert(*name, item) {
            let problem = format!("the items at {other} and {location} are both named {name:?}; give each its own");
            return Err(ConfigError::new("name", problem));
        }
    }
    Ok(items)
}

impl fmt::Debug for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Recovery")
            .field("only", &self.only)
            .field("concurrency", &self.concurrency)
            .finish_non_exhaustive()
    }
}
