//! The store that one instance lives in. A call occupies it only while that call runs.

use wasmtime::{ResourceLimiter, Store, UpdateDeadline};

use crate::instance::saturate;
use crate::wasi::Guest;
use crate::{Failure, Limit, Limits, Prepared};

/// The first tick may come at once, so it takes two to give a short call a whole one.
pub(crate) const TICKS_BEFORE_FIRST_YIELD: u64 = 2;
/// A core instance costs host memory that no other limit counts. Python's components have about 40.
const MAX_CORE_INSTANCES: usize = 512;

/// The data of a store.
pub(crate) struct Seat {
    guest: Option<Guest>,
    limits: Limits,
    memory_used: u64,
    has_called_host: bool,
}

pub(crate) fn new_store(prepared: &Prepared, limits: Limits) -> Store<Seat> {
    let seat = Seat { guest: None, limits, memory_used: 0, has_called_host: false };
    let mut store = Store::new(prepared.instance.component().engine(), seat);
    store.limiter(|seat| seat);
    store.set_max_component_handles(saturate(limits.handles));
    store.set_epoch_deadline(TICKS_BEFORE_FIRST_YIELD);
    store.epoch_deadline_callback(|store| {
        store.data().guest.as_ref().map_or(Ok(()), |guest| guest.control.check())?;
        Ok(UpdateDeadline::Yield(1))
    });
    store
}

impl Seat {
    pub(crate) fn occupy(&mut self, guest: Guest) {
        self.guest = Some(guest);
    }

    pub(crate) fn vacate(&mut self) {
        self.guest = None;
    }

    /// The only way from an import to the host.
    #[expect(clippy::expect_used, reason = "with no call, only code that calls no import is run")]
    pub(crate) fn guest(&mut self) -> &mut Guest {
        self.has_called_host = true;
        self.guest.as_mut().expect("a call occupies the store")
    }

    pub(crate) fn has_called_host(&self) -> bool {
        self.has_called_host
    }

    /// Whether the limits that it was made with are also these.
    pub(crate) fn is_bound_by(&self, limits: &Limits) -> bool {
        (self.limits.memory, self.limits.handles) == (limits.memory, limits.handles)
    }

    pub(crate) fn memory_used(&self) -> u64 {
        self.memory_used
    }

    pub(crate) fn limits(&self) -> Limits {
        self.limits
    }

    fn grow(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
        unit: usize,
    ) -> wasmtime::Result<bool> {
        let added = desired.saturating_sub(current).saturating_mul(unit);
        let total = self.memory_used.saturating_add(added as u64);
        if total > self.limits.memory {
            let failure = Failure::OverLimit(Limit::Memory, self.limits.memory);
            return Err(match &self.guest {
                Some(guest) => guest.control.fail(failure),
                None => failure.into(),
            });
        }
        let allowed = maximum.is_none_or(|maximum| desired <= maximum);
        if allowed {
            self.memory_used = total;
        }
        Ok(allowed)
    }
}

/// Counts all memories and tables against one limit. Going over traps, since a guest that is only
/// told "no" aborts, and the abort would hide the cause.
impl ResourceLimiter for Seat {
    fn memory_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(
        &mut self,
        current: usize,
        desired: usize,
        maximum: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
    }

    fn instances(&self) -> usize {
        MAX_CORE_INSTANCES
    }
}
