//! Work moved out of a call's way: another thread drops its instance, and makes the next one before
//! it is asked for.
//!
//! An instance is made early only where that has been seen to be quick and to call no import. What
//! such code does depends on the plugin's bytes alone, and nothing outside can tell when it ran.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use wasmtime::Store;
use wasmtime::component::Instance;

use crate::call::MIB;
use crate::store::{Seat, new_store};
use crate::{Limits, Prepared};

/// The pool has these beyond the slots for calls, so that no call waits for one that stands by.
pub(crate) const STANDBY_SLOTS: u32 = 32;

/// A large store counts as a slot for each of this many bytes, which bounds the memory that waits.
const BYTES_A_SLOT: u64 = 4 * MIB;

/// The thread lets a reply leave first, and stores gather, unless there is a crowd of them already.
const DELAY: Duration = Duration::from_millis(1);
const CROWD: usize = 8;

/// A store that no call occupies.
struct Vacant {
    prepared: Arc<Prepared>,
    store: Store<Seat>,
    /// Last, so that it is given back once the store has gone.
    slots: OwnedSemaphorePermit,
}

#[derive(Default)]
struct Used {
    /// Without their instances, so nothing can run in them again.
    stores: Vec<Vacant>,
    is_closed: bool,
}

pub(crate) struct Standby {
    used: Mutex<Used>,
    has_work: Condvar,
    /// No call has run in these. The oldest is first.
    fresh: Mutex<Vec<(Instance, Vacant)>>,
    slots: Arc<Semaphore>,
    has_thread: OnceLock<bool>,
}

impl Standby {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            used: Mutex::default(),
            has_work: Condvar::new(),
            fresh: Mutex::default(),
            slots: Arc::new(Semaphore::new(STANDBY_SLOTS as usize)),
            has_thread: OnceLock::new(),
        })
    }

    /// Ends the thread.
    pub(crate) fn close(&self) {
        self.used.lock().is_closed = true;
        self.has_work.notify_one();
    }

    /// A fresh instance, if one is ready. From here on its store takes the caller's slots.
    pub(crate) fn take(
        &self,
        prepared: &Arc<Prepared>,
        limits: &Limits,
    ) -> Option<(Store<Seat>, Instance)> {
        let mut fresh = self.fresh.lock();
        let place = fresh.iter().rposition(|(_, it)| {
            Arc::ptr_eq(&it.prepared, prepared) && it.store.data().is_bound_by(limits)
        })?;
        let (instance, Vacant { store, .. }) = fresh.remove(place);
        Some((store, instance))
    }

    /// Takes a store whose call is over. With no room or no thread, it is dropped here.
    pub(crate) fn leave(self: &Arc<Self>, prepared: Arc<Prepared>, mut store: Store<Seat>) {
        store.data_mut().vacate();
        let by_size = store.data().memory_used().div_ceil(BYTES_A_SLOT);
        let count = u32::try_from(by_size).unwrap_or(u32::MAX).max(prepared.slots);
        let start_thread = || {
            let standby = Arc::clone(self);
            thread::Builder::new()
                .name("belay-standby".into())
                .spawn(move || standby.work())
                .is_ok()
        };
        if *self.has_thread.get_or_init(start_thread)
            && let Some(slots) = self.room_for(count)
        {
            let stores = &mut self.used.lock().stores;
            stores.push(Vacant { prepared, store, slots });
            if matches!(stores.len(), 1 | CROWD) {
                self.has_work.notify_one();
            }
        }
    }

    /// Instances that nothing has asked for make way, one for each call.
    fn room_for(&self, count: u32) -> Option<OwnedSemaphorePermit> {
        let acquire = || Arc::clone(&self.slots).try_acquire_many_owned(count).ok();
        acquire().or_else(|| {
            let oldest = self.fresh.lock().extract_if(.., |_| true).next();
            drop(oldest);
            acquire()
        })
    }

    fn work(&self) {
        let mut used = self.used.lock();
        while !used.is_closed {
            self.has_work.wait_while(&mut used, |it| it.stores.is_empty() && !it.is_closed);
            self.has_work.wait_while_for(&mut used, |it| it.stores.len() < CROWD, DELAY);
            while let Some(store) = used.stores.pop() {
                MutexGuard::unlocked(&mut used, || self.renew(store));
            }
        }
    }

    fn renew(&self, Vacant { prepared, store, slots }: Vacant) {
        let limits = store.data().limits();
        drop(store);
        if prepared.can_start_early.load(Relaxed) {
            let mut vacant = Vacant { store: new_store(&prepared, limits), prepared, slots };
            if let Some(instance) = vacant.instantiate() {
                self.fresh.lock().push((instance, vacant));
            }
        }
    }
}

impl Vacant {
    /// Gives up unless it is done within one poll.
    fn instantiate(&mut self) -> Option<Instance> {
        let _ticking = self.prepared.ticker.enter();
        self.prepared.instance.instantiate_async(&mut self.store).now_or_never()?.ok()
    }
}
