//! Work moved out of a call's way: its instance is dropped after the reply has left, and the next
//! one is made before it is asked for.
//!
//! An instance is made early only where that is known to call no import. What such code does depends
//! on the plugin's bytes alone, and nothing outside can tell when it ran.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use wasmtime::Store;
use wasmtime::component::Instance;

use crate::store::{Seat, new_store};
use crate::{Limits, Prepared};

/// The pool has these beyond the slots for calls, so that no call waits for one that stands by.
pub(crate) const STANDBY_SLOTS: u32 = 2;

/// An instance that no call has run in.
pub(crate) struct Fresh {
    prepared: Arc<Prepared>,
    pub store: Store<Seat>,
    pub instance: Instance,
}

impl Fresh {
    /// Gives up unless it is done within one poll.
    fn make(prepared: Arc<Prepared>, limits: Limits) -> Option<Self> {
        let mut store = new_store(&prepared, limits);
        let ticking = prepared.ticker.enter();
        let instance = prepared.instance.instantiate_async(&mut store).now_or_never()?.ok()?;
        drop(ticking);
        Some(Self { prepared, store, instance })
    }

    fn suits(&self, prepared: &Arc<Prepared>, limits: &Limits) -> bool {
        Arc::ptr_eq(&self.prepared, prepared) && self.store.data().is_bound_by(limits)
    }
}

#[derive(Default)]
struct Resting {
    /// Without its `Instance`, so nothing can run in it again.
    used: Option<(Arc<Prepared>, Store<Seat>)>,
    fresh: Option<Fresh>,
}

/// No call waits for this: one that finds it busy does its own work.
#[derive(Default)]
pub(crate) struct Standby {
    resting: Mutex<Resting>,
    /// Held by the task that is about to renew.
    duty: Arc<tokio::sync::Mutex<()>>,
}

impl Standby {
    pub(crate) fn take(&self, prepared: &Arc<Prepared>, limits: &Limits) -> Option<Fresh> {
        let mut resting = self.resting.try_lock()?;
        let (used, fresh) =
            (resting.used.take(), resting.fresh.take_if(|fresh| fresh.suits(prepared, limits)));
        drop(resting);
        // Its slot is warm, and so the best one for this call.
        drop(used);
        fresh
    }

    /// Takes a store whose call is over.
    pub(crate) fn leave(self: &Arc<Self>, prepared: Arc<Prepared>, mut store: Store<Seat>) {
        store.data_mut().vacate();
        let (1, Ok(runtime), Some(mut resting)) =
            (prepared.slots, Handle::try_current(), self.resting.try_lock())
        else {
            return;
        };
        resting.used = Some((prepared, store));
        drop(resting);
        if let Ok(duty) = Arc::clone(&self.duty).try_lock_owned() {
            let standby = Arc::clone(self);
            runtime.spawn(async move {
                // This returns once the tasks that are ready have run.
                tokio::task::yield_now().await;
                drop(duty);
                standby.renew();
            });
        }
    }

    fn renew(&self) {
        let mut resting = self.resting.lock();
        let Some((prepared, store)) = resting.used.take() else { return };
        let limits = store.data().limits();
        drop(store);
        resting.fresh.take_if(|fresh| !fresh.suits(&prepared, &limits));
        if resting.fresh.is_none() && prepared.starts_alone.load(Relaxed) {
            resting.fresh = Fresh::make(prepared, limits);
        }
    }
}
