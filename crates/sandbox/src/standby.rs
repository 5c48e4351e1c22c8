//! Work moved out of a call's way: its instance is dropped after the reply has left, and the next
//! one is made before it is asked for.
//!
//! An instance is made early only where that has been seen to be quick and to call no import. What
//! such code does depends on the plugin's bytes alone, and nothing outside can tell when it ran.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread;

use futures::FutureExt;
use parking_lot::{Condvar, Mutex};
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::yield_now;
use wasmtime::Store;
use wasmtime::component::{ComponentExportIndex, Func, Instance};

use crate::call::MIB;
use crate::store::{Seat, new_store};
use crate::{Limits, Prepared};

/// The pool has these beyond the slots for calls, so that no call waits for one that stands by.
pub(crate) const STANDBY_SLOTS: u32 = 32;

/// A large store counts as a slot for each of this many bytes, which bounds the memory that waits.
const BYTES_A_SLOT: u64 = 4 * MIB;

/// This many stores to renew are worth waking another thread for.
const CROWD: usize = 8;

/// A store that no call occupies.
struct Vacant {
    prepared: Arc<Prepared>,
    /// The function that the call before ran, which the next is likely to run too.
    export: ComponentExportIndex,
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
    fresh: Mutex<Vec<(Instance, Func, Vacant)>>,
    slots: Arc<Semaphore>,
    has_thread: OnceLock<bool>,
    /// Held by the task that waits for its runtime to be idle.
    waiting: Arc<tokio::sync::Mutex<()>>,
}

impl Standby {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            used: Mutex::default(),
            has_work: Condvar::new(),
            fresh: Mutex::default(),
            slots: Arc::new(Semaphore::new(STANDBY_SLOTS as usize)),
            has_thread: OnceLock::new(),
            waiting: Arc::default(),
        })
    }

    /// Ends the thread.
    pub(crate) fn close(&self) {
        self.used.lock().is_closed = true;
        self.has_work.notify_one();
    }

    /// A function of a fresh instance, if one is ready. From here on its store takes the caller's
    /// slots.
    pub(crate) fn take(
        &self,
        prepared: &Arc<Prepared>,
        wanted: ComponentExportIndex,
        limits: &Limits,
    ) -> Option<(Store<Seat>, Func)> {
        let mut fresh = self.fresh.lock();
        let place = fresh.iter().rposition(|(.., it)| {
            Arc::ptr_eq(&it.prepared, prepared) && it.store.data().is_bound_by(limits)
        })?;
        let (instance, likely, Vacant { mut store, export, .. }) = fresh.remove(place);
        drop(fresh);
        let function =
            if export == wanted { likely } else { instance.get_func(&mut store, wanted)? };
        Some((store, function))
    }

    /// Takes a store whose call is over. With no room, it is dropped here.
    pub(crate) fn leave(
        self: &Arc<Self>,
        prepared: Arc<Prepared>,
        export: ComponentExportIndex,
        mut store: Store<Seat>,
    ) {
        store.data_mut().vacate();
        let by_size = store.data().memory_used().div_ceil(BYTES_A_SLOT);
        let count = u32::try_from(by_size).unwrap_or(u32::MAX).max(prepared.slots);
        let Some(slots) = self.room_for(count) else { return };
        let mut used = self.used.lock();
        used.stores.push(Vacant { prepared, export, store, slots });
        let is_little = count == 1 && used.stores.len() < CROWD;
        drop(used);
        match Handle::try_current() {
            Ok(runtime) if is_little => self.renew_when_idle(&runtime),
            _ => self.renew_on_thread(),
        }
    }

    /// The next call then finds its instance in its own processor's cache.
    fn renew_when_idle(self: &Arc<Self>, runtime: &Handle) {
        let Ok(waiting) = Arc::clone(&self.waiting).try_lock_owned() else { return };
        let standby = Arc::clone(self);
        runtime.spawn(async move {
            // This returns once the tasks that are ready have run.
            yield_now().await;
            drop(waiting);
            while standby.renew_one() {
                yield_now().await;
            }
        });
    }

    fn renew_on_thread(self: &Arc<Self>) {
        let start = || {
            let (standby, thread) = (Arc::clone(self), thread::Builder::new());
            thread.name("belay-standby".into()).spawn(move || standby.work()).is_ok()
        };
        if *self.has_thread.get_or_init(start) {
            self.has_work.notify_one();
        } else {
            self.renew_one();
        }
    }

    /// Instances that nothing has asked for make way, one for each call.
    fn room_for(&self, count: u32) -> Option<OwnedSemaphorePermit> {
        let acquire = || Arc::clone(&self.slots).try_acquire_many_owned(count).ok();
        acquire().or_else(|| {
            let oldest = self.fresh.lock().extract_if(.., |_| count <= STANDBY_SLOTS).next();
            drop(oldest);
            acquire()
        })
    }

    fn work(&self) {
        let is_wanted = || {
            let mut used = self.used.lock();
            self.has_work.wait_while(&mut used, |it| it.stores.is_empty() && !it.is_closed);
            !used.is_closed
        };
        while is_wanted() {
            self.renew_one();
        }
    }

    /// Says whether more are left.
    fn renew_one(&self) -> bool {
        let Some(Vacant { prepared, export, store, slots }) = self.used.lock().stores.pop() else {
            return false;
        };
        let limits = store.data().limits();
        drop(store);
        if prepared.can_start_early.load(Relaxed) {
            let mut vacant =
                Vacant { store: new_store(&prepared, limits), prepared, export, slots };
            if let Some((instance, function)) = vacant.instantiate() {
                self.fresh.lock().push((instance, function, vacant));
            }
        }
        !self.used.lock().stores.is_empty()
    }
}

impl Vacant {
    /// Gives up unless it is done within one poll.
    fn instantiate(&mut self) -> Option<(Instance, Func)> {
        let _ticking = self.prepared.ticker.enter();
        let instance =
            self.prepared.instance.instantiate_async(&mut self.store).now_or_never()?.ok()?;
        Some((instance, instance.get_func(&mut self.store, self.export)?))
    }
}
