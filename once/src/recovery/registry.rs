//! What one instance can recover.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;
use tokio::sync::Semaphore;

use super::item::Loader;
use crate::engine::{CallSettings, OnInterrupt};
use crate::error::ConfigError;
use crate::format::status::NameTag;

#[derive(Default)]
pub(crate) struct Registry {
    pub(super) items: RwLock<Items>,
    has_saved_input: AtomicBool,
}

#[derive(Default)]
pub(super) struct Items {
    loaders: HashMap<String, Arc<Loader>>,
    tags: HashSet<NameTag>,
    /// The names that recovery was limited to.
    only: Option<HashSet<String>>,
    /// A permit for each attempt that recovery may run at a time. `None` until it starts.
    pub(super) slots: Option<Arc<Semaphore>>,
}

impl Registry {
    pub(super) fn started(&self) -> Option<Arc<Semaphore>> {
        self.items.read().slots.clone()
    }

    /// The right to begin an attempt at this work now, if this instance runs it and has room.
    #[cfg(feature = "axum")]
    pub(super) fn free_slot_for(&self, name: &str) -> Option<tokio::sync::OwnedSemaphorePermit> {
        let items = self.items.read();
        items.slots.clone().filter(|_| items.contains(name))?.try_acquire_owned().ok()
    }

    /// Whether work with `recover` has been called, or recovery has been started.
    pub(crate) fn is_in_use(&self) -> bool {
        self.has_saved_input.load(Relaxed) || self.started().is_some()
    }

    pub(super) fn note_saved_input(&self) {
        self.has_saved_input.store(true, Relaxed);
    }

    pub(super) fn loader(&self, name: &str) -> Option<Arc<Loader>> {
        self.items.read().loaders.get(name).cloned()
    }

    pub(super) fn knows(&self, tag: NameTag) -> bool {
        self.items.read().tags.contains(&tag)
    }

    /// Whether `only` left this name to other instances.
    pub(super) fn leaves_out(&self, name: &str) -> bool {
        self.items.read().leaves_out(name)
    }

    /// Whether `only` was used. An unknown name is then taken to be another instance's.
    pub(super) fn is_limited(&self) -> bool {
        self.items.read().only.is_some()
    }

    pub(super) fn len(&self) -> usize {
        self.items.read().loaders.len()
    }

    /// Drops the provided values. They may hold the instance itself, which would then never be freed.
    pub(super) fn clear(&self) {
        let loaders = std::mem::take(&mut self.items.write().loaders);
        drop(loaders);
    }
}

impl Items {
    fn leaves_out(&self, name: &str) -> bool {
        self.only.as_ref().is_some_and(|only| !only.contains(name))
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.loaders.contains_key(name)
    }

    pub(super) fn check(&self, defaults: &CallSettings, name: &str, loader: &Loader) -> Result<(), ConfigError> {
        let settings = defaults.with(&loader.options);
        settings.check()?;
        check_not_held(name, settings.on_interrupt)?;
        if self.contains(name) {
            return Err(ConfigError::new(
                "name",
                format!("{name:?} is registered already; give each closure its own name"),
            ));
        }
        Ok(())
    }

    pub(super) fn add(&mut self, name: &str, loader: Loader) {
        if !self.leaves_out(name) {
            self.tags.insert(NameTag::of(name));
            self.loaders.insert(name.to_owned(), Arc::new(loader));
        }
    }

    pub(super) fn start(&mut self, only: Option<HashSet<String>>, concurrency: usize) {
        self.slots = Some(Arc::new(Semaphore::new(concurrency.min(Semaphore::MAX_PERMITS))));
        self.loaders.retain(|name, _| only.as_ref().is_none_or(|only| only.contains(name)));
        self.tags = self.loaders.keys().map(|name| NameTag::of(name)).collect();
        self.only = only;
    }
}

pub(super) fn check_not_held(name: &str, on_interrupt: OnInterrupt) -> Result<(), ConfigError> {
    if on_interrupt == OnInterrupt::Hold {
        let problem = format!(r#"recovery would run {name:?} again, which "hold" forbids; set it to "retry" there"#);
        return Err(ConfigError::new("on_interrupt", problem));
    }
    Ok(())
}
