//! A plugin that is ready to be called.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use wasmtime::component::{Component, ComponentExportIndex, InstancePre};

use super::engine::Runner;
use crate::plugin::{COMMAND_INTERFACE, Entry};
use crate::store::Seat;
use crate::text::{explain, quote};
use crate::ticker::Ticker;
use crate::{Function, LoadError, Plugin};

/// A compiled plugin, with its imports and exports resolved. It serves the sandbox that made it.
pub struct Prepared {
    pub(crate) instance: InstancePre<Seat>,
    /// In the order of the plugin's functions.
    pub(crate) targets: Vec<Arc<Target>>,
    /// How many slots a call takes.
    pub(crate) slots: u32,
    pub(crate) ticker: Arc<Ticker>,
    /// Whether making an instance has been seen to be quick, and to call no import.
    pub(crate) can_start_early: AtomicBool,
}

/// A function, in compiled code.
pub(crate) struct Target {
    pub index: ComponentExportIndex,
    pub entry: Entry,
    /// Whether its latest call outlasted its first poll.
    pub slow: Arc<AtomicBool>,
}

impl Prepared {
    pub(super) fn link(
        plugin: &Plugin,
        component: &Component,
        runner: &Runner,
        slots: u32,
    ) -> Result<Self, LoadError> {
        let instance = runner
            .linker
            .instantiate_pre(component)
            .map_err(|error| LoadError::Link(explain(error)))?;
        let targets = plugin.functions().iter().map(|function| {
            let missing =
                || LoadError::Compile(format!("it has no export {}", quote(&function.export)));
            let index = locate(component, function).ok_or_else(missing)?;
            Ok(Arc::new(Target { index, entry: function.entry.clone(), slow: Arc::default() }))
        });
        let targets = targets.collect::<Result<_, LoadError>>()?;
        let ticker = Arc::clone(&runner.ticker);
        Ok(Self { instance, targets, slots, ticker, can_start_early: AtomicBool::new(false) })
    }
}

fn locate(component: &Component, function: &Function) -> Option<ComponentExportIndex> {
    let inside = |interface: &str, name: &str| {
        component.get_export_index(Some(&component.get_export_index(None, interface)?), name)
    };
    match &function.entry {
        Entry::Export { interface: None, name, .. } => {
            component.get_export_index(None, name.as_str())
        }
        Entry::Export { interface: Some(interface), name, .. } => inside(interface, name),
        Entry::Command => match function.export.split_once('#') {
            Some((interface, name)) => inside(interface, name),
            // The adapter chose the version, and a look-up finds any that is compatible.
            None => inside(&format!("{COMMAND_INTERFACE}0"), "run"),
        },
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prepared").finish_non_exhaustive()
    }
}
