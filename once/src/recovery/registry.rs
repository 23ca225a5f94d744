//! What one instance can recover.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

use super::item::Loader;
use super::queue::DueKey;
use super::scan::DueTime;
use super::slots::{Slot, Slots};
use crate::engine::{CallSettings, OnInterrupt};
use crate::error::ConfigError;
use crate::format::RecordId;
use crate::format::status::NameTag;
use crate::store::Owner;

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
    /// `None` until recovery starts.
    pub(super) slots: Option<Arc<Slots>>,
    /// Whether `background` work must be refused, since it would be lost with this process.
    pub(super) refuses_background: bool,
}

impl Registry {
    pub(super) fn started(&self) -> Option<Arc<Slots>> {
        self.items.read().slots.clone()
    }

    /// The right to begin an attempt at this work now, if this instance runs it and has room.
    pub(super) fn free_slot_for(&self, name: &str) -> Option<Slot> {
        self.items.read().slots_for(name)?.for_new_work(NameTag::of(name))
    }

    /// Has a key that this instance has just queued start without waiting for the next search.
    pub(super) fn note_queued(&self, name: &str, id: RecordId) {
        // The owner only names a key that this build declines, and this build has just made it.
        let key = DueKey { id, owner: Owner::from_bytes([0; 16]) };
        if let Some(slots) = self.items.read().slots_for(name) {
            slots.update(|queue| queue.offer(NameTag::of(name), &[key], DueTime::now()));
        }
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

    pub(super) fn has_jobs(&self) -> bool {
        self.items.read().job_names().next().is_some()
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

    fn slots_for(&self, name: &str) -> Option<&Arc<Slots>> {
        self.slots.as_ref().filter(|slots| slots.runs_work() && self.contains(name))
    }

    /// The functions and closures with `background`.
    pub(super) fn job_names(&self) -> impl Iterator<Item = &str> {
        self.loaders.iter().filter(|(_, loader)| loader.options.saves_jobs).map(|(name, _)| &**name)
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        self.loaders.contains_key(name)
    }

    pub(super) fn check(&self, defaults: &CallSettings, name: &str, loader: &Loader) -> Result<(), ConfigError> {
        let settings = defaults.with(&loader.options);
        settings.check()?;
        check_not_held(name, settings.on_interrupt)?;
        if loader.options.concurrency == Some(0) {
            return Err(ConfigError::new("concurrency", "must be at least 1; to leave a name to others, use `only`"));
        }
        if loader.options.saves_jobs && self.refuses_background && !self.leaves_out(name) {
            return Err(would_be_lost(&format!("{name:?}")));
        }
        if self.contains(name) {
            return Err(ConfigError::new(
                "name",
                format!("{name:?} is registered already; give each closure its own name"),
            ));
        }
        Ok(())
    }

    pub(super) fn add(&mut self, name: &str, loader: Arc<Loader>) {
        if !self.leaves_out(name) {
            self.tags.insert(NameTag::of(name));
            if let Some(slots) = &self.slots {
                slots.update(|queue| queue.add_name(NameTag::of(name), loader.options.concurrency));
            }
            self.loaders.insert(name.to_owned(), loader);
        }
    }

    pub(super) fn start(&mut self, only: Option<HashSet<String>>, slots: Arc<Slots>) {
        self.slots = Some(slots);
        self.only = only;
        self.tags.clear();
        std::mem::take(&mut self.loaders).into_iter().for_each(|(name, loader)| self.add(&name, loader));
    }
}

pub(super) fn check_not_held(name: &str, on_interrupt: OnInterrupt) -> Result<(), ConfigError> {
    if on_interrupt == OnInterrupt::Hold {
        let problem = format!(r#"recovery would run {name:?} again, which "hold" forbids; set it to "retry" there"#);
        return Err(ConfigError::new("on_interrupt", problem));
    }
    Ok(())
}

pub(super) fn would_be_lost(item: &str) -> ConfigError {
    let problem = format!(
        "{item} would accept work that is lost when this process ends; use a store that lasts, such as `SqliteStore` on \
         a file, or accept that with `allow_loss()`"
    );
    ConfigError::new("background", problem)
}
