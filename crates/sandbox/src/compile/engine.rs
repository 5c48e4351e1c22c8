//! Wasmtime's settings, and the engines made from them.

use std::sync::Arc;

use wasmtime::component::{Component, Linker};
use wasmtime::{Config, Enabled, Engine, PoolingAllocationConfig};

use crate::LoadError;
use crate::standby::STANDBY_SLOTS;
use crate::store::Seat;
use crate::ticker::Ticker;
use crate::wasi;

/// A Rust component has two tables, and one that is linked from shared libraries a few more.
const TABLES_IN_A_SLOT: u32 = 4;
const TABLE_ELEMENTS: usize = 1 << 16;
/// Up to this much of a slot's dirty memory is reset in place, which beats faulting it in again.
const KEEP_RESIDENT: usize = 2 << 20;
/// Without a scan for dirty pages, all that is kept must be reset on every call.
const KEEP_RESIDENT_UNSCANNED: usize = 64 << 10;
/// Past this many idle slots, a plugin takes over another's slot rather than touch a new one.
const WARM_SLOTS: u32 = 16;

/// Everything that shapes compiled code. How instances are allocated does not.
pub(super) fn settings() -> Config {
    let mut config = Config::new();
    config
        .epoch_interruption(true)
        // A trap's frames name nothing that an operator can use, and these cost time at each load.
        .wasm_backtrace_max_frames(None)
        .generate_address_map(false)
        .native_unwind_info(false);
    config
}

/// An engine with all that it takes to run a call.
pub(super) struct Runner {
    pub engine: Engine,
    pub linker: Linker<Seat>,
    pub ticker: Arc<Ticker>,
}

impl Runner {
    pub(super) fn pooled(slots: u16) -> Result<Self, LoadError> {
        let slots = u32::from(slots) + STANDBY_SLOTS;
        let can_scan = PoolingAllocationConfig::is_pagemap_scan_available();
        let keep_resident = if can_scan { KEEP_RESIDENT } else { KEEP_RESIDENT_UNSCANNED };
        let mut pool = PoolingAllocationConfig::new();
        pool.total_component_instances(slots)
            .total_stacks(slots)
            .total_memories(slots)
            .total_tables(slots * TABLES_IN_A_SLOT)
            .total_core_instances(u32::MAX)
            .max_memories_per_component(slots)
            .max_tables_per_component(slots * TABLES_IN_A_SLOT)
            .max_tables_per_module(TABLES_IN_A_SLOT)
            .table_elements(TABLE_ELEMENTS)
            .max_core_instance_size(8 << 20)
            .max_component_instance_size(16 << 20)
            .max_unused_warm_slots(WARM_SLOTS)
            .linear_memory_keep_resident(keep_resident)
            .table_keep_resident(keep_resident)
            .pagemap_scan(Enabled::Auto);
        Self::new(settings().allocation_strategy(pool))
    }

    pub(super) fn on_demand() -> Result<Self, LoadError> {
        Self::new(&settings())
    }

    fn new(config: &Config) -> Result<Self, LoadError> {
        let engine = Engine::new(config).map_err(LoadError::unavailable)?;
        let linker = wasi::linker(&engine).map_err(LoadError::unavailable)?;
        let ticker = Ticker::start(engine.clone()).map_err(LoadError::unavailable)?;
        Ok(Self { engine, linker, ticker: Arc::new(ticker) })
    }
}

/// How many of the pool's slots one instance takes.
pub(super) fn slots_needed(component: &Component) -> u32 {
    let needs = component.resources_required();
    needs.map_or(1, |needs| {
        needs.num_memories.max(needs.num_tables.div_ceil(TABLES_IN_A_SLOT)).max(1)
    })
}
