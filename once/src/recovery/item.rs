//! Work with `recover`, as its attribute registers it, and the values that it needs.

use std::any::{Any, TypeId, type_name};
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::arguments::loading::{Loading, Unloadable};
use super::arguments::matching::Parameter;
use crate::engine::Options;
use crate::error::ConfigError;

/// The linker leaves out a crate that the binary never names, and its items with it.
pub(super) const LINK_IT: &str =
    "if it is in a crate that this binary never names, add a line such as `use shop as _;`";

/// Calls the work, which finds its claim in the task.
pub(super) type LoadedWork = BoxFuture<'static, ()>;

/// Makes an item's work from a key's saved arguments.
pub struct Loader {
    pub(super) options: Options,
    pub(super) parameters: Vec<Parameter>,
    pub(super) load: Load,
}

type Load = Box<dyn Fn(&mut Loading) -> Result<LoadedWork, Unloadable> + Send + Sync>;

pub fn loader<F: Future + Send + 'static>(
    options: Options,
    parameters: &[Parameter],
    load: impl Fn(&mut Loading) -> Result<F, Unloadable> + Send + Sync + 'static,
) -> Loader {
    let load: Load = Box::new(move |saved| load(saved).map(|work| Box::pin(async { drop(work.await) }) as LoadedWork));
    Loader { options, parameters: parameters.into(), load }
}

/// One annotated handler, function or method.
pub struct Item {
    pub name: &'static str,
    /// Its file and line.
    pub location: &'static str,
    pub is_background: bool,
    pub bind: fn(&mut Needs) -> Result<Loader, ConfigError>,
}

inventory::collect!(Item);

/// Each value is an `Arc<T>`, under the id of that type.
#[derive(Default)]
pub(super) struct Provided(HashMap<TypeId, Box<dyn Any + Send + Sync>>);

impl Provided {
    pub(super) fn add<T: Send + Sync + 'static>(&mut self, value: T) -> Result<(), ConfigError> {
        let problem = || format!("got two values of `{}`; wrap one in a type of its own", type_name::<T>());
        let earlier = self.0.insert(TypeId::of::<Arc<T>>(), Box::new(Arc::new(value)));
        earlier.map_or(Ok(()), |_| Err(ConfigError::new("provide", problem())))
    }

    fn get<T: ?Sized + 'static>(&self) -> Option<&Arc<T>> {
        self.0.get(&TypeId::of::<Arc<T>>())?.downcast_ref()
    }
}

/// Hands one item the values that it needs.
pub struct Needs<'a> {
    item: &'a Item,
    provided: &'a Provided,
    taken: HashSet<TypeId>,
}

impl<'a> Needs<'a> {
    pub(super) fn new(item: &'a Item, provided: &'a Provided) -> Self {
        Self { item, provided, taken: HashSet::new() }
    }

    /// The value that was provided as a `T`, or as an `Arc<T>`.
    pub fn get<T: ?Sized + 'static>(&mut self) -> Result<Arc<T>, ConfigError> {
        let (Item { name, location, .. }, ty) = (self.item, type_name::<T>());
        let refuse = |problem| ConfigError::new("provide", format!("{name:?} at {location} {problem}"));
        if !self.taken.insert(TypeId::of::<T>()) {
            return Err(refuse(format!(
                "needs two values of `{ty}`, which would be the same; wrap one in a type of its own"
            )));
        }
        let value = self.provided.get::<T>().or_else(|| self.provided.get::<Arc<T>>().map(|value| &**value));
        let missing = || refuse(format!("needs a `{ty}`; provide one, or leave the item out with `only`"));
        value.cloned().ok_or_else(missing)
    }
}
