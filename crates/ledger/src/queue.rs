//! Work that shares transactions.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::error::{LedgerError, Result};
use crate::ledger::{NAP, PATIENCE, SPIN};
use crate::{Book, Lanes, Ledger};

/// The most jobs that share one transaction.
const BATCH_LIMIT: usize = 1024;

type Reply = Box<dyn FnOnce(Result<()>) + Send>;
type Work = Box<dyn FnOnce(&mut Book<'_>) -> Result<Reply> + Send>;

/// Work that waits to share the next transaction.
struct Job {
    ticket: u64,
    lanes: Lanes,
    work: Work,
}

#[derive(Default)]
pub(crate) struct Queue {
    jobs: Mutex<Vec<Job>>,
    tickets: AtomicU64,
    /// Held by the one task that waits on a fleet's database for the whole queue.
    turn: tokio::sync::Mutex<()>,
    /// Why the last shared transaction failed, for the jobs that it dropped.
    failure: Mutex<Option<LedgerError>>,
}

impl Queue {
    fn failure(&self) -> LedgerError {
        self.failure.lock().clone().unwrap_or(LedgerError::Busy)
    }
}

/// Lets the tasks that are ready run first, without the system call of `yield_now`.
async fn let_others_queue() {
    let mut yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Ledger {
    /// Runs `work` in a transaction that it shares with whatever other work is ready. While the
    /// ledger is locked it waits without blocking, until `give_up` or the ledger's patience ends.
    ///
    /// Work whose future is dropped may still run, so drive it to its end.
    pub async fn submit_in<T: Send + 'static>(
        self: &Arc<Self>,
        lanes: Lanes,
        give_up: impl Fn() -> bool,
        work: impl FnOnce(&mut Book<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, mut receiver) = oneshot::channel();
        let work: Work = Box::new(move |book| {
            let value = work(book)?;
            Ok(Box::new(move |committed: Result<()>| drop(sender.send(committed.map(|()| value)))))
        });
        let ticket = self.queue.tickets.fetch_add(1, Ordering::Relaxed);
        self.queue.jobs.lock().push(Job { ticket, lanes, work });
        let_others_queue().await;
        if let Ok(outcome) = receiver.try_recv() {
            return outcome;
        }
        let mut waiting_since = None;
        while let Some(ran) = self.run_queue_with(ticket).await {
            let Err(error) = ran else { continue };
            let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
            if !matches!(error, LedgerError::Busy)
                || waited > PATIENCE
                || (waited > SPIN && give_up())
            {
                if self.queue.jobs.lock().extract_if(.., |job| job.ticket == ticket).count() > 0 {
                    return Err(error);
                }
            } else if waited < SPIN {
                std::thread::yield_now();
            } else {
                tokio::time::sleep(NAP).await;
            }
        }
        receiver.await.unwrap_or_else(|_| Err(self.queue.failure()))
    }

    /// Runs the queue, unless some other task has taken this job from it.
    async fn run_queue_with(self: &Arc<Self>, ticket: u64) -> Option<Result<()>> {
        let is_queued = || self.queue.jobs.lock().iter().any(|job| job.ticket == ticket);
        if self.fleet().is_none() {
            return is_queued().then(|| self.run_queue());
        }
        // A round trip is long enough to hand to another thread, and more work queues meanwhile.
        let _turn = self.queue.turn.lock().await;
        let ledger = is_queued().then(|| self.clone())?;
        let ran = tokio::task::spawn_blocking(move || ledger.run_queue()).await;
        Some(ran.unwrap_or_else(|error| Err(LedgerError::Database(error.to_string()))))
    }

    /// Runs the queued work in one transaction. If any of it fails, all of it does.
    fn run_queue(&self) -> Result<()> {
        let (mut jobs, mut replies) = (Vec::new().into_iter(), Vec::new());
        let held = std::cell::RefCell::new(Lanes::default());
        let wanted = || {
            let queue = self.queue.jobs.lock();
            let mut lanes = queue.iter().filter(|_| self.fleet().is_some()).map(|job| &job.lanes);
            *held.borrow_mut() = lanes
                .next()
                .map(|first| lanes.fold(first.clone(), Lanes::join))
                .unwrap_or_default();
            Some(held.borrow().clone())
        };
        let committed =
            self.transact(
                wanted,
                |_| false,
                |book| {
                    // Work that came while the locks were awaited joins in, if they cover it.
                    let covered = |job: &mut Job| held.borrow().cover(&job.lanes);
                    jobs = self
                        .queue
                        .jobs
                        .lock()
                        .extract_if(.., covered)
                        .take(BATCH_LIMIT)
                        .collect::<Vec<_>>()
                        .into_iter();
                    jobs.try_for_each(|job| {
                        replies.push((job.work)(book).inspect_err(|error| {
                            *self.queue.failure.lock() = Some(error.clone())
                        })?);
                        Ok(())
                    })
                },
            );
        for reply in replies {
            reply(committed.clone());
        }
        committed
    }
}
