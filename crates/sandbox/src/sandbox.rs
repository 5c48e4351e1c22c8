//! The facade: prepare plugins, and call them.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::call::MIB;
use crate::compile::Library;
use crate::schedule::Scheduler;
use crate::{Call, Compiler, Finished, LoadError, Plugin, Prepared, instance};

#[derive(Clone, Debug)]
pub struct Options {
    /// The folder for compiled code. That is native code, so no plugin may be able to write here.
    pub cache: PathBuf,
    pub compiler: Compiler,
}

/// How much of the machine a sandbox may take.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// How many calls run at once. Later ones wait.
    pub slots: u16,
    /// The limit on one compile by [`Compiler::Command`].
    pub compile_time: Duration,
    /// The bytes that one [`Compiler::Command`] process may allocate.
    pub compile_memory: u64,
}

impl Default for Capacity {
    fn default() -> Self {
        Self { slots: 256, compile_time: Duration::from_secs(300), compile_memory: 4096 * MIB }
    }
}

/// Compiles plugins and runs their calls. A process needs only one.
pub struct Sandbox {
    library: Arc<Library>,
    scheduler: Arc<Scheduler>,
}

impl Sandbox {
    /// Makes the cache folder. The engine, the pool and the threads start when first needed.
    pub fn new(options: Options) -> Result<Self, LoadError> {
        Self::with_capacity(options, Capacity::default())
    }

    pub fn with_capacity(options: Options, capacity: Capacity) -> Result<Self, LoadError> {
        let capacity = Capacity { slots: capacity.slots.max(1), ..capacity };
        let scheduler = Arc::new(Scheduler::new(capacity.slots));
        let library = Arc::new(Library::new(options, capacity)?);
        Ok(Self { library, scheduler })
    }

    /// Compiles and links a plugin, or takes it from the cache. Callers share one compile, which
    /// goes on if they give up. From then on this is a look-up, for as long as `plugin` lives.
    pub async fn prepare(&self, plugin: &Arc<Plugin>) -> Result<Arc<Prepared>, LoadError> {
        self.library.prepare(plugin, &self.scheduler).await
    }

    /// Runs a call to its end. It holds the caller's thread for two milliseconds of guest code at
    /// most, and needs no particular runtime.
    ///
    /// Once this returns or is dropped, the instance can never run again, every admission is
    /// concluded, and no further byte of the call leaves.
    pub fn call(&self, call: Call) -> impl Future<Output = Finished> {
        instance::call(&self.scheduler, call)
    }
}
