//! Where a call runs: first on its caller's thread, and then, if it takes longer, on the sandbox's.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use futures::future::BoxFuture;
use serde_json::Value;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::Semaphore;
use tokio::time::Sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::control::{Control, Tether};
use crate::standby::Standby;
use crate::ticker::{TICK, Ticker};
use crate::{Failure, os};

pub(crate) type Outcome = Result<Value, Failure>;

pub(crate) struct Scheduler {
    /// One permit for each of the pool's slots for calls.
    pub slots: Semaphore,
    pub standby: Arc<Standby>,
    runtime: OnceLock<Result<Runtime, String>>,
    calls_on_runtime: AtomicUsize,
}

/// A call, as the scheduler sees it.
pub(crate) struct Job {
    /// Owns the store, so dropping it ends the call.
    pub future: BoxFuture<'static, Outcome>,
    pub control: Arc<Control>,
    pub ticker: Arc<Ticker>,
    /// Whether the function's latest call outlasted its first poll. Taken by this call's first poll.
    pub slow: Option<Arc<AtomicBool>>,
}

impl Job {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Outcome> {
        self.control.check()?;
        let _ticking = self.ticker.enter();
        let polled = catch_unwind(AssertUnwindSafe(|| self.future.as_mut().poll(context)))
            .map_err(|_| Failure::Unavailable("the host panicked during the call".into()))?;
        if let Some(slow) = self.slow.take() {
            slow.store(polled.is_pending(), Relaxed);
        }
        polled
    }
}

impl Scheduler {
    pub(crate) fn new(slots: u16) -> Self {
        Self {
            slots: Semaphore::new(slots.into()),
            standby: Standby::new(),
            runtime: OnceLock::new(),
            calls_on_runtime: AtomicUsize::new(0),
        }
    }

    /// The sandbox's own runtime, which holds every timer and socket of a call.
    pub(crate) fn runtime(&self) -> Result<&Handle, String> {
        let started = self.runtime.get_or_init(|| {
            Builder::new_multi_thread()
                .thread_name("belay-guest")
                .on_thread_start(os::lower_thread_priority)
                // A poll can take a whole tick, so look for timers, I/O and new calls after each one.
                .event_interval(1)
                .global_queue_interval(2)
                .enable_all()
                .build()
                .map_err(|error| format!("cannot start the sandbox's threads: {error}"))
        });
        started.as_ref().map(Runtime::handle).map_err(Clone::clone)
    }

    pub(crate) async fn run(&self, mut job: Job) -> Outcome {
        // A crowd of slow calls would each hold the caller's thread before moving on.
        let is_slow = job.slow.as_ref().is_some_and(|slow| slow.load(Relaxed));
        if !(is_slow && self.calls_on_runtime.load(Relaxed) > 0)
            && let Poll::Ready(outcome) = job.poll(&mut Context::from_waker(Waker::noop()))
        {
            return outcome;
        }
        Box::pin(self.run_on_runtime(job)).await
    }

    async fn run_on_runtime(&self, job: Job) -> Outcome {
        let runtime = self.runtime().map_err(Failure::Unavailable)?;
        let _counted = Counted::new(&self.calls_on_runtime);
        let control = Arc::clone(&job.control);
        let job = Tether::new(job);
        let moved = job.handle();
        let task =
            AbortOnDropHandle::new(runtime.spawn(poll_fn(
                move |context| match &mut *moved.hold() {
                    Some(job) => job.poll(context),
                    None => Poll::Ready(Err(Failure::Cancelled)),
                },
            )));
        // A call that is waiting, or queued behind others, is dropped here without getting its
        // turn. One that is on a CPU leaves it at the next tick.
        let interrupted = async {
            let failure = control.interrupted(timer(runtime, control.deadline)).await;
            while job.is_held() {
                timer(runtime, Instant::now() + TICK).await;
            }
            failure
        };
        tokio::select! {
            biased;
            joined = task => joined.map_err(|error| Failure::Unavailable(error.to_string()))?,
            failure = interrupted => Err(failure),
        }
    }
}

/// A timer on `runtime`, whichever thread awaits it.
pub(crate) fn timer(runtime: &Handle, deadline: Instant) -> Sleep {
    let _inside = runtime.enter();
    tokio::time::sleep_until(deadline.into())
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.standby.close();
        // A plain drop waits for the threads, which is not allowed inside another runtime.
        if let Some(Ok(runtime)) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
