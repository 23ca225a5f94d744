//! Starting recovery.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::sync::Arc;

use tokio::runtime::Handle;

use super::item::{Item, LINK_IT, Needs, Provided};
use super::registry::would_be_lost;
use super::search;
use super::slots::Slots;
use crate::error::ConfigError;
use crate::instance::Once;

/// The settings of an instance's recovery. Made by [`Once::recovery`].
#[must_use = "nothing is recovered until `start` is called"]
pub struct Recovery {
    pub(super) once: Once,
    provided: Result<Provided, ConfigError>,
    only: Option<HashSet<String>>,
    concurrency: usize,
    allows_loss: bool,
}

impl Once {
    /// Prepares to finish the work with `recover` that any instance on this store has left. See the [module](crate::recovery).
    pub fn recovery(&self) -> Recovery {
        Recovery {
            once: self.clone(),
            provided: Ok(Provided::default()),
            only: None,
            concurrency: 64,
            allows_loss: false,
        }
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
    ///
    /// A free slot goes to the name with the fewest running. If this instance runs several names, one takes at most three
    /// quarters of the slots, rounded up. `concurrency = n` in its attribute lowers that.
    pub fn concurrency(mut self, attempts: usize) -> Self {
        self.concurrency = attempts;
        self
    }

    /// Accepts `background` work on a store that ends with its process, such as the memory store.
    ///
    /// **If the process dies, work that was accepted is lost.** [`Once::shutdown`] runs the queue to its
    /// end, and logs the keys that it leaves.
    pub fn allow_loss(mut self) -> Self {
        self.allows_loss = true;
        self
    }

    /// Runs recovery on the current Tokio runtime, until [`Once::shutdown`].
    ///
    /// # Errors
    /// If an item needs a type that is not provided, two items have one name, `only` has an unknown name, recovery has
    /// been started already, there is no runtime, or `background` work is on a store that ends with its process.
    /// The error names the item.
    pub fn start(self) -> Result<(), ConfigError> {
        let runtime = Handle::try_current().map_err(|error| ConfigError::new("recovery", error.to_string()))?;
        let (once, concurrency) = (self.once.clone(), self.concurrency);
        if concurrency == 0 && !once.engine().is_shared() {
            return Err(ConfigError::new("concurrency", "is 0, but no other process can finish this store's work"));
        }
        let refuses_background = !once.engine().is_shared() && !self.allows_loss;
        if refuses_background {
            self.check_has_no_background()?;
        }
        let runs_work = concurrency > 0;
        self.register(runs_work, Slots::new(concurrency, runs_work.then(|| runtime.clone())))?;
        once.registry().items.write().refuses_background = refuses_background;
        once.engine().recovery.spawn_on(search::run(once.clone()), &runtime);
        Ok(())
    }

    fn check_has_no_background(&self) -> Result<(), ConfigError> {
        let is_wanted = |name: &str| self.only.as_ref().is_none_or(|only| only.contains(name));
        let annotated = annotated_items()?.into_values().find(|item| item.is_background && is_wanted(item.name));
        let annotated = annotated.map(|Item { name, location, .. }| format!("{name:?} at {location}"));
        let items = self.once.registry().items.read();
        let closure = items.job_names().find(|name| is_wanted(name)).map(|name| format!("{name:?}"));
        annotated.or(closure).map_or(Ok(()), |item| Err(would_be_lost(&item)))
    }

    /// Changes nothing if it fails.
    pub(super) fn register(self, runs_work: bool, slots: Arc<Slots>) -> Result<(), ConfigError> {
        let Self { once, provided, only, .. } = self;
        let (provided, annotated) = (provided?, annotated_items()?);
        let mut items = once.registry().items.write();
        if items.slots.is_some() {
            return Err(ConfigError::new("recovery", "has been started already on this instance"));
        }
        let is_unknown = |name: &&String| !annotated.contains_key(name.as_str()) && !items.contains(name);
        if let Some(name) = only.iter().flatten().find(is_unknown) {
            return Err(ConfigError::new("only", format!("no work with `recover` is named {name:?}; {LINK_IT}")));
        }
        let mut loaders = Vec::new();
        for item in annotated.values() {
            if runs_work && only.as_ref().is_none_or(|only| only.contains(item.name)) {
                loaders.push((item.name, (item.bind)(&mut Needs::new(item, &provided))?));
            }
        }
        loaders.iter().try_for_each(|(name, loader)| items.check(&once.engine().defaults, name, loader))?;
        items.start(only, slots);
        loaders.into_iter().for_each(|(name, loader)| items.add(name, loader.into()));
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
